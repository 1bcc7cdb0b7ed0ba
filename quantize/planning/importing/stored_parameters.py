"""Converts a QDQ model's scale and zero point to a grid and a range that reproduce them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from quantize.graph.qdq import QdqParameters
from quantize.graph.quantizer import Imported
from quantize.operators.grid import FLOAT8, NUMPY, SMALLEST_NORMAL, Grid
from rewrites.values import Array, attribute, input_of

_TYPES = ("INT4", "UINT4", "INT8", "UINT8", "INT16", "UINT16", "INT32", "FLOAT8E4M3FN")


@dataclass(frozen=True, eq=False)
class StoredParameters(QdqParameters):
    # The first and the last level, where a Clip on the integers leaves just those of a narrower grid.
    clamp: tuple[int, int] | None = None

    @classmethod
    def importable(cls, node: ir.Node) -> Self | None:
        """The node's parameters. None unless they are constant and our quantizers can reproduce them."""
        found = cls.of(node)
        if found is None or found.dtype.name not in _TYPES or not attribute(node, "saturate", 1):
            return None
        scale, x = found.scale, input_of(node, 0)
        if scale.dtype != np.float32 or not ((scale >= SMALLEST_NORMAL) & (scale < 2.0**100)).all():
            return None
        if found.axis is None:
            return found
        if x.shape is None or not -len(x.shape) <= found.axis < len(x.shape):
            return None
        if found.block_size is None:
            fits = scale.shape == (x.shape[found.axis],)
        else:
            fits = len(x.shape) == 2 and x.is_initializer()
        return replace(found, axis=found.axis % len(x.shape)) if fits else None

    def clamped(self, first: int, last: int) -> Self | None:
        """The parameters for only these levels. None unless one of our grids has as many, and can hold zero."""
        bits = (last - first).bit_length()
        fills_grid = bits >= 2 and last - first >= (1 << bits) - 2 and self.dtype.is_integer()
        holds_zero = first <= self.zero_point.min() and self.zero_point.max() <= last
        return replace(self, clamp=(first, last)) if fills_grid and holds_zero else None

    def grid(self, used: tuple[int, int]) -> Grid:
        """The grid with the same levels. The `used` levels show if the tool kept to fewer bits than the type has."""
        if self.dtype.is_floating_point():
            return FLOAT8
        if self.clamp is not None:
            first, last = self.clamp
            bits = (last - first).bit_length()
            symmetric = last == (1 << (bits - 1)) - 1 and first < 0 and not self.zero_point.any()
            return Grid(bits, last - first < (1 << bits) - 1, symmetric, "onnx")
        if self.dtype.is_signed() and not self.zero_point.any():
            bits = max(max(used[1], -used[0] - 1).bit_length() + 1, 2)
            if not max(used[1], -used[0]) >= (1 << (bits - 1)) - 1 > 0:
                bits = self.dtype.bitwidth
            return Grid(bits, used[0] > -(1 << (bits - 1)), True, "onnx")
        bits = max(used[1].bit_length(), 2)
        is_narrower = not self.dtype.is_signed() and self.zero_point.max() <= used[1] == (1 << bits) - 1
        return Grid(bits if is_narrower else self.dtype.bitwidth, rounding="onnx")

    def range_on(self, grid: Grid) -> tuple[Array, Array, Imported]:
        """The range of each channel, or of each block in the order of `Blocks.rows`, and what it cannot reproduce."""
        scale, zero_point = (
            (each.T if self.block_size and self.axis == 0 else each).ravel()
            for each in (self.scale, self.zero_point)
        )
        first = (self.clamp or self.levels)[0]
        offset = 0 if grid.signed else first - grid.levels[0]
        span = scale * np.float32(grid.levels[1] if grid.signed else grid.steps)
        low = (first - zero_point) * scale
        best_low, best_high = (-span, span) if grid.signed else (low, low + span)
        # The product and the later division each round, so a neighbouring span may be the one that gives the scale.
        for neighbour in (np.nextafter(span, np.float32(0)), np.nextafter(span, np.float32(np.inf))):
            ends = (-neighbour, neighbour) if grid.signed else (low, low + neighbour)
            exact = grid.scale(NUMPY, *ends) == scale
            best_low, best_high = np.where(exact, ends[0], best_low), np.where(exact, ends[1], best_high)
        missed = np.flatnonzero(grid.scale(NUMPY, best_low, best_high) != scale)
        return best_low, best_high, Imported(offset, [(int(each), float(scale[each])) for each in missed])
