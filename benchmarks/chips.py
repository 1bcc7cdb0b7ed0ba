"""Measures a model's export on the HTP's simulator, and builds its engines in TensorRT-RTX.

    python -m benchmarks.chips FOLDER [--samples 500] [--activation-bits 16]

FOLDER is one that a recipe under models/ made. It needs the extras [qnn] and [tensorrt].
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import quantize
from benchmarks.accuracy.runtimes import onnxruntime
from quantize.pipeline.runtimes.worker import htp_session


def on_simulator(folder: Path, path: Path, count: int) -> str:
    test = np.load(folder / "test.npz")
    arrays = {name: test[name][:count] for name in test if name != "labels"}
    samples = [
        {name: x[i : i + 1] for name, x in arrays.items()} for i in range(min(map(len, arrays.values())))
    ]
    session = htp_session(path, {name: x.shape for name, x in samples[0].items()})
    runs = onnxruntime(folder / "model.onnx", 0), lambda feeds: session.run(None, feeds)[0]
    wanted, got = (np.concatenate([run(feeds) for feeds in samples]) for run in runs)
    agreement = np.mean(wanted.argmax(-1) == got.argmax(-1))
    sqnr_db = 10 * np.log10(np.square(wanted).sum() / np.square(wanted - got).sum())
    return f"{agreement:.1%} agreement and {sqnr_db:.1f} dB on {len(samples)} samples"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=500)
    parser.add_argument("--activation-bits", type=int)
    given = parser.parse_args()
    files = given.folder / "model.onnx", given.folder / "calibration.npz"
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "small.onnx")
        quantize.quantize_model(*files, target="qnn", activation_bits=given.activation_bits, output=path)
        print("HTP:", on_simulator(given.folder, path, given.samples))
    # The export builds the engine, and raises if it cannot.
    import tensorrt_rtx_bindings  # noqa: F401

    for float8 in (False, True):
        quantize.quantize_model(*files, target="tensorrt", float8=float8)
        print("TensorRT-RTX: built in", "float8" if float8 else "int8")


if __name__ == "__main__":
    main()
