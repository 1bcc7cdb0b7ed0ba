"""The whole process of `onnx-qat quantize` against that of onnxruntime's `quantize_static`."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.our_step import read_inputs
from benchmarks.steps import Workload
from benchmarks.turns import milliseconds, ratio, take_turns

_SAMPLES = 128


def _cpu_seconds(arguments: list[object]) -> float:
    before = os.times()
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, capture_output=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def against_quantize_static(work: Workload, rounds: int) -> None:
    """Both take every core: `quantize_static` has no setting for threads."""
    with tempfile.TemporaryDirectory() as folder:
        data, output = Path(folder, "data.npz"), Path(folder, "quantized.onnx")
        np.savez(data, **read_inputs(work.data, _SAMPLES))
        commands = {
            "onnx-qat": ["quantize", "quantize", work.model, "--data", data, "-o", output],
            "quantize_static": ["benchmarks.static_peer", work.model, data, _SAMPLES, output],
        }
        timers = {name: partial(_cpu_seconds, each) for name, each in commands.items()}
        seconds = take_turns(timers, rounds)
    print(f"\nQuantizing {work.name} on {_SAMPLES} samples, CPU time of the whole process")
    for name, each in seconds.items():
        print(f"  {name:32}{milliseconds(each):>10}")
    print(f"  ours over theirs: {ratio(seconds['onnx-qat'], seconds['quantize_static'])}")
