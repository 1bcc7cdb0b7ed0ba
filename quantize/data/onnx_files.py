"""The test_data_set_* folders that come with ONNX's model zoo and its tests."""

import re
from collections.abc import Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from quantize.data.keys import Arrays
from quantize.data.python_objects import memory_arrays
from quantize.data.signature import Signature
from rewrites.errors import QuantizeError, one_line
from rewrites.values import Array


def is_input_file(path: Path) -> bool:
    return re.fullmatch(r"input_\d+\.pb", path.name) is not None


def tensor_arrays(folder: Path, files: Sequence[Path], signature: Signature) -> Arrays:
    """A tensor that is named after an input feeds it. The others feed the remaining inputs in order."""
    arrays, unnamed = {}, []
    for name, array in map(_load, files):
        if name in signature.accepted_names and name not in arrays:
            arrays[name] = array
        else:
            unnamed.append(array)
    unfed = [name for name in signature.names if name not in arrays]
    if unfed and len(unfed) != len(unnamed):
        raise QuantizeError(
            f"'{folder}' has {len(files)} input_N.pb files; give one for each of the model's inputs "
            f"({', '.join(signature.names)})"
        )
    return memory_arrays(arrays | dict(zip(unfed, unnamed, strict=False)), signature, f"'{folder}'")


def _load(path: Path) -> tuple[str, Array]:
    try:
        tensor = onnx.load_tensor(path)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("it keeps its values in another file")
        return tensor.name, onnx.numpy_helper.to_array(tensor)
    except (OSError, DecodeError, KeyError, TypeError, ValueError) as error:
        raise QuantizeError(
            f"'{path}' is truncated, corrupt or not an ONNX tensor ({one_line(error)}); "
            "write it again with onnx.save_tensor"
        ) from error
