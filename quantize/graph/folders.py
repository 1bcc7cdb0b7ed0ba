"""Finds the ONNX files of a model folder, as Optimum and onnxruntime-genai write it."""

import contextlib
import json
import os
from pathlib import Path

from rewrites.errors import QuantizeError, quoted

# Optimum gives the parts of an encoder-decoder these names.
ENCODER, FIRST_STEP = "encoder_model.onnx", "decoder_model.onnx"
MERGED, LATER_STEPS = "decoder_model_merged.onnx", "decoder_with_past_model.onnx"
# Later files need the samples or the calibration of earlier ones.
_KNOWN = ("model.onnx", ENCODER, FIRST_STEP, MERGED, LATER_STEPS)


def is_folder(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)  # noqa: PTH112 - it never raises


def models_in(folder: Path) -> list[Path]:
    """Return the files that a runtime loads from the folder. Other ONNX files beside them are variants."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        name = json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"]["filename"]
        if (folder / name).is_file() and ".." not in Path(name).parts and not Path(name).is_absolute():
            return [folder / name]
    for place in (folder, folder / "onnx"):
        found = sorted(path for path in place.glob("*.onnx") if path.is_file() and path.name[0] != ".")
        if known := [place / name for name in _KNOWN if place / name in found]:
            return known
        if found:
            return [_only_one(found, folder)]
    raise QuantizeError(f"'{folder}' is a folder without an ONNX file; export the model to ONNX first")


def model_file(path: Path) -> Path:
    """Return the path itself, or the only model of the folder that it names."""
    return _only_one(models_in(path), path) if is_folder(path) else path


def _only_one(models: list[Path], folder: Path) -> Path:
    if len(models) > 1:
        raise QuantizeError(f"'{folder}' holds {quoted([each.name for each in models])}; name one of them")
    return models[0]
