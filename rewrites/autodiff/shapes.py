"""Shape arithmetic for rules: constants where inference knows the answer, and graph nodes elsewhere."""

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.values import copy_type

Dimension = int | ir.SymbolicDim


def known_dims(x: ir.Value, start: int = 0, end: int | None = None) -> list[int] | None:
    """`x.shape[start:end]`, if none of these dimensions is free."""
    if x.shape is None:
        return None
    part = x.shape.dims[start:end]
    known = [dim for dim in part if isinstance(dim, int)]
    return known if len(known) == len(part) else None


def dims(op: Builder, x: ir.Value, start: int = 0, end: int | None = None) -> ir.Value:
    """`x.shape[start:end]` as a vector. onnxruntime would not fold it while any other dimension is free."""
    known = known_dims(x, start, end)
    return op.Shape(x, start=start, end=end) if known is None else op.constant(np.array(known, np.int64))


def dim(op: Builder, x: ir.Value, axis: int) -> ir.Value:
    """One dimension, as a vector of length one."""
    return dims(op, x, axis, axis + 1 or None)


def dims_after(op: Builder, x: ir.Value, axis: int) -> ir.Value:
    return op.constant([]) if axis == -1 else dims(op, x, axis + 1)


def filled(op: Builder, vector: ir.Value, value: int) -> ir.Value:
    """An int64 vector of the same length that holds only this value."""
    return op.Expand(op.constant(value), op.shape(vector))


def reshape_like(op: Builder, value: ir.Value, like: ir.Value) -> ir.Value:
    sizes = [] if like.shape is None else [d if isinstance(d, int) else -1 for d in like.shape]
    if sizes.count(-1) == 1 and 0 not in sizes:
        result = op.Reshape(value, sizes)
    else:
        result = op.Reshape(value, op.shape(like), allowzero=True)
    copy_type(result, like)
    return result


def expand_like(op: Builder, value: ir.Value, like: ir.Value) -> ir.Value:
    result = op.Expand(value, op.shape(like))
    copy_type(result, like)
    return result


def sum_to_shape(op: Builder, value: ir.Value, like: ir.Value) -> ir.Value:
    """Sum over the axes along which `like` was broadcast to the shape of `value`."""
    if like.shape is not None and len(like.shape) == 0 and value.shape is None:
        return op.reduce("ReduceSum", value)
    if value.shape is None or like.shape is None:
        return _sum_at_run_time(op, value, like)
    added = len(value.shape) - len(like.shape)
    pairs = list(zip(value.shape.dims[added:], like.shape.dims, strict=True))
    if not all(isinstance(small, int) or provably_equal(large, small) for large, small in pairs):
        return _sum_at_run_time(op, value, like)
    stretched = [added + axis for axis, (large, small) in enumerate(pairs) if small == 1 and large != 1]
    total = op.reduce("ReduceSum", value, [*range(added), *stretched], keepdims=bool(stretched))
    return op.Squeeze(total, list(range(added))) if added and stretched else total


def provably_equal(a: Dimension, b: Dimension) -> bool:
    return a == b and (isinstance(a, int) or bool(a.value))


def _sum_at_run_time(op: Builder, value: ir.Value, like: ir.Value) -> ir.Value:
    large, small = op.shape(value), op.shape(like)
    added = op.Expand(op.constant(1), op.Sub(op.shape(large), op.shape(small)))
    stretched = op.Not(op.Equal(op.Concat(added, small, axis=0), large))
    axes = op.Squeeze(op.NonZero(stretched), [0])
    return reshape_like(op, op.ReduceSum(value, axes, keepdims=True, noop_with_empty_axes=True), like)


def identity_matrix(op: Builder, size: ir.Value, like: ir.Value) -> ir.Value:
    """An identity matrix. `size` is a vector of length one, and `like` gives the element type."""
    counting = op.Range(0, op.Squeeze(size, [0]), 1)
    return op.cast(op.Equal(op.Unsqueeze(counting, [1]), counting), like=like)


def positions_in(op: Builder, x: ir.Value) -> ir.Value:
    """A tensor shaped like x that numbers its elements in row-major order."""
    return op.Reshape(op.Range(0, op.Size(x), 1), op.shape(x), allowzero=True)


def add_at(op: Builder, terms: ir.Value, positions: ir.Value, like: ir.Value) -> ir.Value:
    """Zeros shaped as `like`, to which each term is added at its row-major position."""
    zeros = op.Expand(op.constant(0.0, like=terms), op.ReduceProd(op.shape(like), keepdims=True))
    return reshape_like(
        op, scatter_add(op, zeros, op.Reshape(positions, [-1]), op.Reshape(terms, [-1])), like
    )


def scatter_add(op: Builder, target: ir.Value, indices: ir.Value, terms: ir.Value, axis: int = 0) -> ir.Value:
    """ScatterElements, which adds in order, so that repeated indices give the same sum in every run."""
    total = op.ScatterElements(widened(op, target), indices, widened(op, terms), axis=axis, reduction="add")
    return total if target.dtype is None else op.cast(total, like=target)


def widened(op: Builder, x: ir.Value) -> ir.Value:
    """x in at least 32 bits. onnxruntime scatters no sums in float16, and squares overflow it."""
    return x if x.dtype is None or x.dtype.itemsize >= 4 else op.Cast(x, to=ir.DataType.FLOAT)
