"""Runs one native kernel on NumPy arrays, and converts arguments to such arrays."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from quantize.runtime.cpu.backend import CpuBackend
from rewrites.builder import DOMAIN
from rewrites.errors import QuantizeError, one_line
from rewrites.signatures import SIGNATURES, complete_attributes
from rewrites.values import Array, name_of

# The cache is small because each kernel holds a session, with its threads.
_MOST_KEPT = 32
_OPSET = 18
# The kernels run smaller inputs on one thread, so starting a thread pool for them would be wasted.
_SMALLEST_SHARED = 65_536


class _Kernel:
    """A session of one node, for inputs of any shape."""

    def __init__(
        self, op_type: str, dtypes: Sequence[np.dtype[Any]], attributes: list[ir.Attr], threads: int
    ) -> None:
        signature = SIGNATURES[op_type]
        self._names = list(signature.inputs)
        inputs = [
            ir.val(name, _onnx_type(name, dtype)) for name, dtype in zip(self._names, dtypes, strict=True)
        ]
        node = ir.Node(DOMAIN, op_type, inputs, attributes, name=op_type)
        node.resize_outputs(len(signature.outputs(node)))
        for index, value in enumerate(node.outputs):
            value.name = f"output_{index}"
        graph = ir.Graph(inputs, node.outputs, nodes=[node], opset_imports={"": _OPSET}, name=op_type)
        self._outputs = [name_of(value) for value in graph.outputs]
        self._program = CpuBackend(threads).open(ir.Model(graph, ir_version=10))

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        results = self._program.run(dict(zip(self._names, arrays, strict=True)))
        return [results[name] for name in self._outputs]


def run_kernel(op_type: str, arrays: Sequence[Array], **attributes: Any) -> list[Array]:
    """Run the operator and return all its outputs. Attributes that are None take their defaults."""
    settled = tuple((each.name, each.value) for each in complete_attributes(SIGNATURES[op_type], attributes))
    dtypes = tuple(array.dtype for array in arrays)
    threads = 1 if arrays[0].size < _SMALLEST_SHARED else 0
    return _kernel(op_type, dtypes, settled, threads, os.environ.get("ONNX_QAT_ISA")).run(arrays)


@functools.lru_cache(_MOST_KEPT)
def _kernel(
    op_type: str,
    dtypes: tuple[np.dtype[Any], ...],
    attributes: tuple[tuple[str, Any], ...],
    threads: int,
    _isa: str | None,
) -> _Kernel:
    """The cached kernel. `_isa` is part of the key, as a session keeps the instruction set that it opened with."""
    return _Kernel(op_type, dtypes, complete_attributes(SIGNATURES[op_type], dict(attributes)), threads)


def _onnx_type(name: str, dtype: np.dtype[Any]) -> ir.DataType:
    try:
        return ir.DataType.from_numpy(dtype)
    except TypeError:
        raise QuantizeError(f"'{name}' holds {dtype}, which ONNX does not have; cast it") from None


def _is_numpy(given: object) -> bool:
    return hasattr(given, "__array__")


def _real_array(name: str, given: ArrayLike) -> Array:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError) as error:
        raise QuantizeError(f"'{name}' is not an array ({one_line(error)}); pass real numbers") from None
    if array.dtype.kind not in "iuf" and array.dtype != ml_dtypes.bfloat16:
        raise QuantizeError(f"'{name}' holds {array.dtype}; pass real numbers")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _cast(name: str, array: Array, dtype: DTypeLike) -> Array:
    with np.errstate(all="ignore"):
        result = array.astype(dtype, copy=False)
    if result is not array and result.dtype.kind in "iu" and not np.array_equal(result, array):
        raise QuantizeError(f"'{name}' holds numbers that {result.dtype} cannot; use another type")
    return result


def as_array(name: str, given: ArrayLike, literals: DTypeLike | None = None) -> Array:
    """Convert to an array. Arrays keep their type; Python numbers take `literals`, or else float32 or int32."""
    array = _real_array(name, given)
    if _is_numpy(given):
        return array
    if literals is None:
        literals = np.float32 if array.dtype.kind == "f" else np.int32
    return _cast(name, array, literals)


def tensors_of_one_type(literals: DTypeLike | None, **given: ArrayLike) -> list[Array]:
    """Convert to arrays. Python numbers take the type of the first NumPy array among the arguments."""
    first = next((name for name, each in given.items() if _is_numpy(each)), next(iter(given)))
    dtype = as_array(first, given[first], literals).dtype
    return [as_array(name, each, dtype) for name, each in given.items()]


def as_type(dtype: DTypeLike, **given: ArrayLike) -> list[Array]:
    return [_cast(name, _real_array(name, each), dtype) for name, each in given.items()]


def as_float32(**given: ArrayLike) -> list[Array]:
    return as_type(np.float32, **given)


def as_index_type(given: DTypeLike | None) -> np.dtype[Any]:
    """NumPy's int32 or int64, for a NumPy type, its name or a TensorFlow type. None is int64."""
    name = getattr(given, "__name__", None) or getattr(given, "name", given)
    if given is not None and (not isinstance(name, str) or name not in ("int32", "int64")):
        raise QuantizeError(f"Targmax is {given!r}; pass numpy.int64 or numpy.int32")
    return np.dtype(np.int32 if name == "int32" else np.int64)
