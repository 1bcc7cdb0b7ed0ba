"""Scores a file in a default session, with none of onnx-qat's code."""

import functools
from pathlib import Path

import numpy as np

from benchmarks.accuracy.runtimes import Runtime, latency_ratio, onnxruntime

BATCH = 16


def batches(data: Path, size: int = BATCH) -> list[dict[str, np.ndarray]]:
    arrays = {name: array for name, array in np.load(data).items() if name != "labels"}
    count = len(next(iter(arrays.values())))
    return [{name: array[i : i + size] for name, array in arrays.items()} for i in range(0, count, size)]


def outputs(model: Path, data: Path, runtime: Runtime = onnxruntime) -> np.ndarray:
    """Scores by class, or for a sentence encoder the sum over the real tokens."""
    run, results = runtime(model, 0), []
    for batch in batches(data):
        y = run(batch)
        results.append(y if y.ndim == 2 else (y * batch["attention_mask"][..., None]).sum(axis=1))
    return np.concatenate(results)


float_outputs = functools.cache(outputs)


def score(folder: Path, quantized: Path, data: Path, runtime: Runtime) -> dict[str, float]:
    wanted, got = float_outputs(folder / "model.onnx", data), outputs(quantized, data, runtime)
    figures = {
        "MB": quantized.stat().st_size / 1e6,
        "size": quantized.stat().st_size / (folder / "model.onnx").stat().st_size,
        "dB": 10 * np.log10(wanted.var() / np.mean((got - wanted) ** 2)),
    }
    with np.load(data) as arrays:
        if "labels" in arrays:
            figures["agreement"] = 100 * np.mean(got.argmax(1) == wanted.argmax(1))
            p, q = (z - np.logaddexp.reduce(z, axis=1, keepdims=True) for z in (wanted, got))
            figures["KL"] = np.mean((np.exp(p) * (p - q)).sum(axis=1))
            figures["accuracy"] = 100 * np.mean(got.argmax(1) == arrays["labels"])
            figures["float accuracy"] = 100 * np.mean(wanted.argmax(1) == arrays["labels"])
        else:
            lengths = np.linalg.norm(wanted, axis=1) * np.linalg.norm(got, axis=1)
            figures["cosine"] = np.mean((wanted * got).sum(axis=1) / lengths)
    return {name: float(figure) for name, figure in figures.items()}


def latency(folder: Path, quantized: Path, runtime: Runtime) -> float:
    """Against the float model, on one sample. The Fashion net is so small that it takes 64."""
    feeds = batches(folder / "calibration.npz", 64 if folder.name == "fashion" else 1)[0]
    return latency_ratio(runtime, folder / "model.onnx", quantized, feeds)
