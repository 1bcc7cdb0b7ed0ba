"""The peak memory of calibrating a decoder with random weights, and one ten times as deep. It needs Linux."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from models.synthetic.decoders import Sizes, genai_decoder
from rewrites.saving import save_model

DEPTHS, WIDTH, VOCABULARY = (6, 60), 512, 8192


def peak_megabytes(*arguments: object) -> float:
    line = [sys.executable, "-m", *map(str, arguments)]
    _, status, usage = os.wait4(subprocess.Popen(line, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit(f"{' '.join(line)} failed")
    return usage.ru_maxrss * 1024 / 1e6


def measure(layers: int, folder: Path) -> str:
    model, graph, ids = folder / "model.onnx", folder / "graph.onnx", folder / "ids.npy"
    # A child starts with its parent's peak, so the model is not built here.
    peak_megabytes("benchmarks.depth", layers, model)
    np.save(ids, np.random.default_rng(0).integers(0, VOCABULARY, (20, 64)))
    blocks = "--weight-bits", 4, "--block-size", 32
    whole = peak_megabytes("quantize", "quantize", model, "--data", ids, *blocks, "-o", folder / "small.onnx")
    peak_megabytes("quantize", "prepare", model, *blocks, "--external-data", "-o", graph)
    own = peak_megabytes(
        "quantize", "calibrate", graph, "--data", ids, "--external-data", "-o", folder / "out.onnx"
    )
    return f"| {layers} | {Path(f'{model}.data').stat().st_size / 1e6:.0f} | {own:.0f} | {whole:.0f} |"


if __name__ == "__main__":
    if sys.argv[1:]:
        save_model(genai_decoder(Sizes(int(sys.argv[1]), WIDTH, 8, VOCABULARY)), Path(sys.argv[2]), True)
        sys.exit()
    print("| Layers | Float file, MB | Peak of `calibrate`, MB | Peak of `quantize`, MB |\n|---|---|---|---|")
    for layers in DEPTHS:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(layers, Path(scratch)), flush=True)
