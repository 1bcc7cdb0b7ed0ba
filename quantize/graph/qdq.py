"""The parameters of QuantizeLinear and DequantizeLinear nodes, whichever tool wrote them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import ml_dtypes
import numpy as np
import onnx_ir as ir

from rewrites.values import Array, attribute, constant_of, constant_tensor, input_of, optional_input

ONNXRUNTIME_DOMAIN = "com.microsoft"
BYTES = (ir.DataType.UINT8, ir.DataType.INT8)


def is_qdq_op(node: ir.Node, *op_types: str) -> bool:
    """Below opset 21, onnxruntime's own domain has the two operators for 4 and 16 bits."""
    return node.op_type in op_types and node.domain in ("", ONNXRUNTIME_DOMAIN)


def level_type(node: ir.Node) -> ir.DataType:
    """The type of the levels that a QuantizeLinear writes or a DequantizeLinear reads."""
    typed = optional_input(node, 2)
    if typed is None and node.op_type == "DequantizeLinear":
        typed = input_of(node, 0)
    if typed is None:
        return ir.DataType(attribute(node, "output_dtype") or ir.DataType.UINT8)
    tensor = constant_tensor(typed)
    return (typed.dtype if tensor is None else tensor.dtype) or ir.DataType.UINT8


def float_format(dtype: ir.DataType) -> tuple[float, float, float]:
    """The type's largest number, its smallest normal number, and its machine epsilon."""
    about = ml_dtypes.finfo(dtype.numpy())  # type: ignore[no-untyped-call]
    return float(about.max), float(about.smallest_normal), float(about.eps)


@dataclass(frozen=True, eq=False)
class QdqParameters:
    dtype: ir.DataType
    # Both are scalars, vectors along `axis`, or tables with an entry for each block along it.
    scale: Array
    zero_point: Array
    axis: int | None = None
    block_size: int | None = None

    @classmethod
    def of(cls, node: ir.Node, read: Callable[[ir.Value | None], Array | None] = constant_of) -> Self | None:
        """The node's parameters. None unless `read` finds a scale and a zero point that fit each other."""
        given = optional_input(node, 2)
        scale, zero_point = read(optional_input(node, 1)), np.zeros(()) if given is None else read(given)
        if scale is None or zero_point is None or zero_point.size not in (1, scale.size):
            return None
        zero_point = zero_point.astype(np.float32)
        if scale.size == 1:
            return cls(level_type(node), scale.reshape(()), zero_point.reshape(()))
        shape = scale.shape if zero_point.size > 1 else ()
        zero_point = np.broadcast_to(zero_point.reshape(shape), scale.shape)
        axis, block_size = attribute(node, "axis", 1), attribute(node, "block_size") or None
        return cls(level_type(node), scale, zero_point, axis, block_size)

    @property
    def key(self) -> tuple[object, ...]:
        """A hashable value that is equal for equal parameters."""
        return self.dtype, self.scale.tobytes(), self.zero_point.tobytes(), self.axis, self.block_size

    @property
    def levels(self) -> tuple[int, int]:
        """The lowest and the highest level that the type holds."""
        if self.dtype.is_floating_point():
            largest = int(float_format(self.dtype)[0])
            return -largest, largest
        return int(self.dtype.min), int(self.dtype.max)

    def against(self, shape: Sequence[int]) -> tuple[Array, Array]:
        """The scale and the zero point, shaped to broadcast against a tensor."""
        if self.axis is None:
            return self.scale, self.zero_point
        if self.block_size is not None:
            block = np.arange(shape[self.axis]) // self.block_size
            return self.scale.take(block, self.axis), self.zero_point.take(block, self.axis)
        along = (-1, *[1] * (len(shape) - 1 - self.axis % len(shape)))
        return self.scale.reshape(along), self.zero_point.reshape(along)

    def dequantized(self, levels: Array) -> Array:
        scale, zero_point = self.against(levels.shape)
        return np.asarray((levels.astype(np.float32) - zero_point) * scale)
