"""Finds the compiled kernels."""

import functools
import importlib.metadata
import importlib.resources
import os
from pathlib import Path

from rewrites.errors import QuantizeError

_FILE_NAME = "onnx_qat_kernels.dll" if os.name == "nt" else "onnx_qat_kernels.so"


@functools.cache
def library_path() -> Path:
    if override := os.environ.get("ONNX_QAT_KERNELS"):
        candidates = [Path(override).resolve()]
    else:
        # A checkout on the import path hides the installed package, which is where the build puts the library.
        installed = importlib.metadata.distributions(name="onnx-qat")
        candidates = [Path(str(importlib.resources.files("quantize") / _FILE_NAME))]
        candidates += [Path(str(each.locate_file(f"quantize/{_FILE_NAME}"))) for each in installed]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise QuantizeError(f"the compiled kernels are not at '{candidates[0]}'; install onnx-qat with pip")
