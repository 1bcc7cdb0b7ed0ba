"""Mappings, arrays, tensors and the tuples that a DataLoader yields."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from quantize.data.conversion import stored_type
from quantize.data.keys import Arrays, matched
from quantize.data.rows import MemoryRows
from quantize.data.signature import LABELS, Signature
from rewrites.errors import QuantizeError, one_line
from rewrites.values import Array


def is_array(value: object) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "numpy")


def memory_arrays(batch: object, signature: Signature, source: str) -> Arrays:
    """A view of the user's arrays, which are not copied."""
    arrays = _by_name(batch, signature, source)

    def load(key: str) -> MemoryRows:
        try:
            return MemoryRows(as_array(arrays[key]))
        except (TypeError, ValueError) as error:
            raise QuantizeError(
                f"'{key}' in {source} cannot be read as an array ({one_line(error)}); "
                "give an array of numbers, with samples of unlike shapes in separate batches"
            ) from error

    return matched(arrays.keys(), load, signature, source)


def _by_name(batch: object, signature: Signature, source: str) -> Mapping[str, Any]:
    if isinstance(batch, Mapping):
        return batch
    if is_array(batch):
        return {signature.only_input(source, "give a mapping of input name to array").name: batch}
    if not isinstance(batch, tuple | list):
        raise QuantizeError(
            f"{source} is of type {type(batch).__name__}; give a mapping of input name to array, an array, "
            "or a tuple of inputs and then labels"
        )
    if len(batch) in (1, 2) and isinstance(batch[0], Mapping):
        return {**batch[0], **dict(zip([LABELS], batch[1:], strict=False))}
    if len(batch) == 1 and signature.reads_text:
        return {signature.needed_names[0]: batch[0]}
    names = list(dict.fromkeys([*signature.names, LABELS]))
    if not len(signature.inputs) <= len(batch) <= len(names):
        raise QuantizeError(
            f"{source} has {len(batch)} items; give the model's inputs in order "
            f"({', '.join(signature.names)}) and then any labels, or a mapping"
        )
    return dict(zip(names, batch, strict=False))


def as_array(value: Any) -> Array:
    if hasattr(value, "detach"):  # A PyTorch tensor may need a gradient, or lie on a GPU.
        value = value.detach().cpu()
        if "bfloat16" in str(value.dtype):  # It has no NumPy counterpart.
            value = value.float()
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    dtype = stored_type(array.dtype)
    return array if dtype is array.dtype else array.view(dtype)
