"""The whole process of `onnx-qat quantize` against that of onnxruntime's `quantize_static`, and on a deep graph."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from benchmarks.our_step import read_inputs
from benchmarks.steps import Workload
from benchmarks.turns import milliseconds, ratio, take_turns
from rewrites.builder import Builder

_SAMPLES = 128
_LAYERS, _WIDTH = 2000, 16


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


def deep_chains() -> None:
    """Their layers are so small that the time goes to handling the graph."""
    print(f"\nQuantizing a chain of {_LAYERS} layers of width {_WIDTH}, CPU time")
    for name, spread in (("ends close to float", 0.0001), ("ends far, and is diagnosed", 0.002)):
        print(f"  {name:32}{_seconds_for_chain(spread):8.0f} s")


def _seconds_for_chain(spread: float) -> float:
    """Each layer passes its input on, but for noise of this spread, most of which the rounding loses."""
    rng, x = np.random.default_rng(0), ir.val("x", ir.DataType.FLOAT, ["N", _WIDTH])
    op = Builder(ir.Graph([x], [], nodes=[], opset_imports={"": 17}, name="chain"))
    for _ in range(_LAYERS):
        weight = np.eye(_WIDTH) + spread * rng.normal(size=(_WIDTH, _WIDTH))
        bias = spread * rng.normal(size=_WIDTH)
        x = op.Relu(
            op.Gemm(x, op.initializer("w", np.float32(weight)), op.initializer("b", np.float32(bias)))
        )
    op.graph.outputs.append(x)
    with tempfile.TemporaryDirectory() as folder:
        model, data, output = (Path(folder, name) for name in ("model.onnx", "x.npy", "quantized.onnx"))
        ir.save(ir.Model(op.graph, ir_version=8), model)
        np.save(data, np.float32(rng.normal(size=(64, _WIDTH))))
        return _cpu_seconds(
            ["quantize", "quantize", model, "--data", data, "-o", output, "--min-agreement", 0]
        )
