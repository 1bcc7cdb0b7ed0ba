"""The grids that a file states in QuantizeLinear's terms, and the constants that lie on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import ml_dtypes
import numpy as np
import onnx_ir as ir

from rewrites.values import Array, attribute, constant_of, constant_tensor, input_of, is_op, optional_input

_REARRANGING_OPS = ("Identity", "Cast", "Transpose", "Reshape")
_GRID_OPS = ("QuantizeLinear", "DequantizeLinear", "Clip")


def bits_for(first: float, last: float, dtype: ir.DataType) -> int:
    """The width that these levels need, which may be less than that of the type that stores them."""
    if dtype.is_floating_point():
        return dtype.bitwidth
    count = 2 * max(-first, last) if dtype.is_signed() else last + 1
    return math.ceil(math.log2(max(count, 4)))


def float_format(dtype: ir.DataType) -> tuple[float, float, float]:
    """The largest number, the smallest normal one, and the gap after 1."""
    about = ml_dtypes.finfo(dtype.numpy())  # type: ignore[no-untyped-call]
    return float(about.max), float(about.smallest_normal), float(about.eps)


def _limits(dtype: ir.DataType) -> tuple[float, float]:
    if dtype.is_floating_point():
        largest = float_format(dtype)[0]
        return -largest, largest
    return float(dtype.min), float(dtype.max)


def _level_type(quantize: ir.Node) -> ir.DataType:
    zero = constant_tensor(optional_input(quantize, 2))
    return (
        ir.DataType(attribute(quantize, "output_dtype") or ir.DataType.UINT8) if zero is None else zero.dtype
    )


@dataclass(frozen=True, eq=False)
class ActivationRounding:
    """An activation's grid. The default is that of DynamicQuantizeLinear, which fits it to each batch."""

    scale: Array | None = None
    zero: Array | None = None
    axis: int = 1
    dtype: ir.DataType = ir.DataType.UINT8
    first: float = 0
    last: float = 255
    # What a Mul that the float model lacks did to the tensor beforehand.
    factor: Array | None = None

    @classmethod
    def of(cls, quantize: ir.Node) -> Self | None:
        """None if the grid is computed at run time, or has blocks."""
        scale, zero = (floats_of(optional_input(quantize, index)) for index in (1, 2))
        if scale is None or scale.ndim > 1 or attribute(quantize, "block_size") or not (scale > 0).all():
            return None
        zero, dtype = np.zeros_like(scale) if zero is None else zero, _level_type(quantize)
        return cls(scale.squeeze(), zero.squeeze(), attribute(quantize, "axis", 1), dtype, *_limits(dtype))

    @property
    def bits(self) -> int:
        return bits_for(self.first, self.last, self.dtype)

    @property
    def steps(self) -> tuple[object, ...]:
        """Equal for two grids that have the same levels, as far as both reach."""
        return self.dtype, *(None if each is None else each.tobytes() for each in (self.scale, self.zero))

    def between_levels(self, first: float, last: float) -> Self:
        return replace(self, first=max(self.first, first), last=min(self.last, last))

    def between(self, low: float, high: float) -> Self:
        """The part of the grid that a Clip with these bounds leaves."""
        if self.scale is None or self.zero is None or self.scale.ndim:
            return self
        first, last = (np.rint(bound / float(self.scale)) + float(self.zero) for bound in (low, high))
        return self.between_levels(float(first), float(last))

    def for_rank(self, rank: int) -> tuple[Array, Array]:
        """The scale and the zero point of a static grid, shaped to broadcast."""
        assert self.scale is not None
        assert self.zero is not None
        return _spread(self.scale, self.axis, rank), _spread(self.zero, self.axis, rank)


def _spread(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape(()) if vector.size == 1 else vector.reshape(-1, *[1] * (rank - 1 - axis % rank))


@dataclass(frozen=True)
class StoredTensor:
    """A constant: `(levels - zero) * scale`, or just `levels`. The three have one shape, mostly as views."""

    levels: Array
    scale: Array | None = None
    zero: Array | None = None
    per_tensor: bool = False

    def values(self) -> Array:
        if self.scale is None or self.zero is None:
            return np.asarray(self.levels, np.float32)
        values = self.levels.astype(np.float32)
        values -= self.zero
        values *= self.scale
        return values

    def rearranged(self, move: Callable[[Array], Array]) -> Self:
        scale, zero = (None if each is None else move(each) for each in (self.scale, self.zero))
        return replace(self, levels=move(self.levels), scale=scale, zero=zero)

    @property
    def dtype(self) -> ir.DataType:
        return ir.DataType.from_numpy(self.levels.dtype)


def sources_of(value: ir.Value | None) -> list[ir.Value]:
    """The values from this one back to the constant that it is made from. Empty if it is no constant."""
    chain = []
    while value is not None:
        chain.append(value)
        if constant_tensor(value) is not None:
            return chain
        node = value.producer()
        if node is None or not is_op(node, *_REARRANGING_OPS, *_GRID_OPS):
            break
        if not all(each is None or sources_of(each) for each in node.inputs[1:]):
            break
        value = node.inputs[0]
    return []


def stored_of(value: ir.Value) -> StoredTensor:
    """Evaluate a value that has `sources_of`."""
    *steps, source = sources_of(value)
    array = constant_of(source)
    assert array is not None
    stored = StoredTensor(array)
    for step in reversed(steps):
        node = step.producer()
        assert node is not None
        stored = _apply(node, stored)
    return stored


def floats_of(value: ir.Value | None) -> Array | None:
    return stored_of(value).values() if value is not None and sources_of(value) else None


def _apply(node: ir.Node, stored: StoredTensor) -> StoredTensor:
    shape = stored.levels.shape
    match node.op_type:
        case "Transpose":
            return stored.rearranged(lambda array: array.transpose(attribute(node, "perm")))
        case "Reshape":
            sizes = [size or shape[i] for i, size in enumerate(stored_of(input_of(node, 1)).levels.tolist())]
            return stored.rearranged(lambda array: array.reshape(sizes))
        case "Clip":
            low, high = (floats_of(optional_input(node, index)) for index in (1, 2))
            clipped = np.clip(stored.values(), -np.inf if low is None else low, high)
            return StoredTensor(clipped.astype(stored.levels.dtype) if stored.scale is None else clipped)
        case "QuantizeLinear":
            (scale, zero), dtype = _grid_for(node, shape), _level_type(node)
            with np.errstate(all="ignore"):
                levels = stored.values() / scale
                levels = levels if dtype.is_floating_point() else np.rint(levels) + zero
                return StoredTensor(np.clip(levels, *_limits(dtype)).astype(dtype.numpy()))
        case "DequantizeLinear":
            return StoredTensor(
                stored.levels, *_grid_for(node, shape), stored_of(input_of(node, 1)).levels.size == 1
            )
    return stored


def _grid_for(node: ir.Node, shape: tuple[int, ...]) -> tuple[Array, Array]:
    axis, block = attribute(node, "axis", 1), attribute(node, "block_size", 0)

    def expanded(given: Array | None) -> Array:
        given = np.zeros((), np.float32) if given is None else given
        if block and given.size > 1:
            return np.asarray(given.take(np.arange(shape[axis]) // block, axis))
        return np.broadcast_to(_spread(given, axis, len(shape)), shape)

    return expanded(floats_of(node.inputs[1])), expanded(floats_of(optional_input(node, 2)))
