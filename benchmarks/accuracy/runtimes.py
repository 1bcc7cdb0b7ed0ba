"""Runs a file in a default session of its runtime, and times it against another."""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime as ort

Feeds = dict[str, np.ndarray]
Run = Callable[[Feeds], np.ndarray]
# Opens a file for so many threads, where 0 means all.
Runtime = Callable[[Path, int], Run]

_TURNS, _RUNS_IN_A_TURN = 15, 4


def onnxruntime(model: Path, threads: int) -> Run:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(model, options)
    return lambda feeds: session.run(None, feeds)[0]


def openvino(model: Path, threads: int) -> Run:
    # Without its telemetry package, OpenVINO reports nothing.
    sys.modules["openvino_telemetry"] = None
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(model, "CPU", settings)
    return lambda feeds: compiled(feeds)[0]


def latency_ratio(runtime: Runtime, reference: Path, model: Path, feeds: Feeds) -> float:
    """On one thread. The two take turns, and each turn counts with its fastest run."""

    def fastest(run: Run) -> float:
        seconds = []
        for _ in range(_RUNS_IN_A_TURN):
            start = time.perf_counter()
            run(feeds)
            seconds.append(time.perf_counter() - start)
        return min(seconds)

    ours, theirs = runtime(model, 1), runtime(reference, 1)
    return statistics.median(fastest(ours) / fastest(theirs) for _ in range(_TURNS))
