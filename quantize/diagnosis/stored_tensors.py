"""How a quantized file rounds its activations, and the constants that it stores."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from quantize.graph.qdq import QdqParameters
from rewrites.errors import QuantizeError, describe
from rewrites.values import Array, attribute, constant_of, constant_tensor, input_of, is_op, optional_input

_REARRANGING_OPS = ("Identity", "Cast", "Transpose", "Reshape")
_ROUNDING_OPS = ("QuantizeLinear", "DequantizeLinear", "Clip")
# A row of zeros must not be divided by 0.
SMALLEST_ROW = 1e-30


def bits_for(first: float, last: float, dtype: ir.DataType) -> int:
    """The width that these levels need, which may be less than that of the type that stores them."""
    if dtype.is_floating_point():
        return dtype.bitwidth
    count = 2 * max(-first, last) if dtype.is_signed() else last + 1
    return math.ceil(math.log2(max(count, 4)))


@dataclass(frozen=True, eq=False)
class ActivationRounding:
    """How a file rounds an activation. Without parameters, DynamicQuantizeLinear fits them to each batch."""

    parameters: QdqParameters | None = None
    # The lowest and the highest level in use.
    first: float = 0
    last: float = 255
    # The factor of a preceding Mul that only the quantized model has.
    factor: Array | None = None
    # What the file has added to each channel after that factor. Only a layer's rescaled result has it.
    shift: Array | None = None
    # Whether each row is first divided by its largest magnitude.
    per_row: bool = False

    @classmethod
    def of(cls, quantize: ir.Node) -> Self | None:
        """Read a QuantizeLinear node. None if its parameters are computed at run time, or are per block."""
        found = QdqParameters.of(quantize, floats_of)
        if found is None or found.scale.ndim > 1 or found.block_size or not (found.scale > 0).all():
            return None
        first, last = map(float, found.levels)
        return cls(found, first, last)

    @property
    def dtype(self) -> ir.DataType:
        return ir.DataType.UINT8 if self.parameters is None else self.parameters.dtype

    @property
    def bits(self) -> int:
        return bits_for(self.first, self.last, self.dtype)

    @property
    def is_dynamic(self) -> bool:
        return self.parameters is None or self.per_row

    @property
    def per_tensor(self) -> QdqParameters | None:
        """The parameters, if they are static and per tensor."""
        return (
            None
            if self.parameters is None or self.per_row or self.parameters.axis is not None
            else self.parameters
        )

    @property
    def key(self) -> tuple[object, ...]:
        """A key that is equal for two roundings with the same parameters, whichever levels they use."""
        return () if self.parameters is None else self.parameters.key

    def between_levels(self, first: float, last: float) -> Self:
        return replace(self, first=max(self.first, first), last=min(self.last, last))

    def between(self, low: float, high: float) -> Self:
        """Return a copy that is limited to the levels that a Clip with these bounds leaves."""
        if (found := self.per_tensor) is None:
            return self
        first, last = (np.rint(bound / float(found.scale)) + float(found.zero_point) for bound in (low, high))
        return self.between_levels(float(first), float(last))


@dataclass(frozen=True)
class StoredTensor:
    """A constant: `(levels - zero) * scale`, or just `levels`. All three have one shape, mostly by broadcasting."""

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

    def nearest(self, exact: Array) -> Self:
        """Round these numbers to the nearest of the levels in use. Without an integer grid, nothing changes."""
        if self.scale is None or self.zero is None or not self.dtype.is_integer():
            return self
        levels = np.clip(
            np.rint(exact / self.scale) + self.zero, int(self.levels.min()), int(self.levels.max())
        )
        return replace(self, levels=levels.astype(self.levels.dtype))

    def rearranged(self, move: Callable[[Array], Array]) -> Self:
        scale, zero = (None if each is None else move(each) for each in (self.scale, self.zero))
        return replace(self, levels=move(self.levels), scale=scale, zero=zero)

    @property
    def dtype(self) -> ir.DataType:
        return ir.DataType.from_numpy(self.levels.dtype)


def sources_of(value: ir.Value | None) -> list[ir.Value]:
    """Return the values from this one back to the constant that it is made from. Empty if it is not constant."""
    chain = []
    while value is not None:
        chain.append(value)
        if constant_tensor(value) is not None:
            return chain
        node = value.producer()
        if node is None or not is_op(node, *_REARRANGING_OPS, *_ROUNDING_OPS):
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
            parameters = _parameters_of(node)
            scale, zero = parameters.against(shape)
            with np.errstate(all="ignore"):
                levels = stored.values() / scale
                levels = levels if parameters.dtype.is_floating_point() else np.rint(levels) + zero
                return StoredTensor(np.clip(levels, *parameters.levels).astype(parameters.dtype.numpy()))
        case "DequantizeLinear":
            parameters = _parameters_of(node)
            scale, zero = (np.broadcast_to(each, shape) for each in parameters.against(shape))
            return StoredTensor(stored.levels, scale, zero, per_tensor=parameters.axis is None)
    return stored


def _parameters_of(node: ir.Node) -> QdqParameters:
    if (parameters := QdqParameters.of(node, floats_of)) is None:
        raise QuantizeError(
            f"the scale and the zero point of {describe(node)} differ in size; repair the file"
        )
    return parameters
