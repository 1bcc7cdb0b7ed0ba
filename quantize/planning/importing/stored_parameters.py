"""The grid of a QuantizeLinear or DequantizeLinear node, and the range that gives it again."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from quantize.graph.quantizer import Imported
from quantize.operators.grid import FLOAT8, NUMPY, SMALLEST_NORMAL, Grid
from rewrites.values import Array, attribute, constant_of, input_of, optional_input

_TYPES = ("INT4", "UINT4", "INT8", "UINT8", "INT16", "UINT16", "INT32", "FLOAT8E4M3FN")


@dataclass(frozen=True, eq=False)
class StoredParameters:
    dtype: ir.DataType
    # Both are scalars, vectors along `axis`, or tables with an entry for each block along it.
    scale: Array
    zero_point: Array
    axis: int | None
    block_size: int | None

    @classmethod
    def of(cls, node: ir.Node) -> Self | None:
        """None unless the grid is constant, and one that our quantizers can follow."""
        x, given = input_of(node, 0), optional_input(node, 2)
        dtype = ir.DataType.UINT8 if given is None else given.dtype
        if given is None and (node.op_type == "DequantizeLinear" or attribute(node, "output_dtype")):
            dtype = (
                x.dtype
                if node.op_type == "DequantizeLinear"
                else ir.DataType(attribute(node, "output_dtype"))
            )
        scale, zero_point = constant_of(node.inputs[1]), np.zeros(()) if given is None else constant_of(given)
        if dtype is None or dtype.name not in _TYPES or scale is None or zero_point is None:
            return None
        usable = scale.dtype == np.float32 and ((scale >= SMALLEST_NORMAL) & (scale < 2.0**100)).all()
        if not usable or zero_point.size not in (1, scale.size) or not attribute(node, "saturate", 1):
            return None
        if scale.size == 1:
            return cls(dtype, scale.reshape(()), zero_point.astype(np.float32).reshape(()), None, None)
        axis, block_size = attribute(node, "axis", 1), attribute(node, "block_size") or None
        rank = 0 if x.shape is None else len(x.shape)
        if x.shape is None or not -rank <= axis < rank:
            return None
        if not ((rank == 2 and x.is_initializer()) if block_size else scale.shape == (x.shape[axis],)):
            return None
        return cls(
            dtype, scale, np.resize(zero_point.astype(np.float32), scale.shape), axis % rank, block_size
        )

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for equal grids."""
        return self.dtype, self.scale.tobytes(), self.zero_point.tobytes(), self.axis, self.block_size

    @property
    def levels(self) -> tuple[int, int]:
        return FLOAT8.levels if self.dtype.is_floating_point() else (int(self.dtype.min), int(self.dtype.max))

    def dequantized(self, levels: Array) -> Array:
        scale, zero_point = self.scale, self.zero_point
        if self.axis is not None and self.block_size is not None:
            block = np.arange(levels.shape[self.axis]) // self.block_size
            scale, zero_point = (table.take(block, self.axis) for table in (scale, zero_point))
        elif self.axis is not None:
            shape = (-1, *[1] * (levels.ndim - 1 - self.axis))
            scale, zero_point = scale.reshape(shape), zero_point.reshape(shape)
        return np.asarray((levels.astype(np.float32) - zero_point) * scale)

    def grid(self, used: tuple[int, int]) -> Grid:
        """Ours with the same levels. A tool that kept to fewer bits than the type has shows that in the `used` ones."""
        if self.dtype.is_floating_point():
            return FLOAT8
        if self.dtype.is_signed() and not self.zero_point.any():
            bits = max(max(used[1], -used[0] - 1).bit_length() + 1, 2)
            bits = bits if max(used[1], -used[0]) >= (1 << (bits - 1)) - 1 > 0 else self.dtype.bitwidth
            return Grid(bits, used[0] > -(1 << (bits - 1)), True, "onnx")
        bits = max(used[1].bit_length(), 2)
        is_narrower = not self.dtype.is_signed() and self.zero_point.max() <= used[1] == (1 << bits) - 1
        return Grid(bits if is_narrower else self.dtype.bitwidth, rounding="onnx")

    def range_on(self, grid: Grid) -> tuple[Array, Array, Imported]:
        """The two ends for each channel, or for each block in the order of `Blocks.rows`."""
        scale, zero_point = (
            (each.T if self.block_size and self.axis == 0 else each).ravel()
            for each in (self.scale, self.zero_point)
        )
        offset = 0 if grid.signed else self.levels[0]
        span = scale * np.float32(grid.levels[1] if grid.signed else grid.steps)
        low = (offset - zero_point) * scale
        best_low, best_high = (-span, span) if grid.signed else (low, low + span)
        # The product and the later division each round, so a neighbouring span may be the one that comes back.
        for neighbour in (np.nextafter(span, np.float32(0)), np.nextafter(span, np.float32(np.inf))):
            ends = (-neighbour, neighbour) if grid.signed else (low, low + neighbour)
            exact = grid.scale(NUMPY, *ends) == scale
            best_low, best_high = np.where(exact, ends[0], best_low), np.where(exact, ends[1], best_high)
        missed = np.flatnonzero(grid.scale(NUMPY, best_low, best_high) != scale)
        return best_low, best_high, Imported(offset, [(int(each), float(scale[each])) for each in missed])
