"""The one definition of scale, zero point and rounding. docs/operators.md states it in formulas.

The arithmetic is written against `op`: a graph builder, to get nodes, or `NUMPY`, to get numbers.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self, get_args

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from rewrites.errors import QuantizeError
from rewrites.values import attribute

RoundingMode = Literal["tensorflow", "onnx", "float8e4m3fn"]
# An ir.Value for a builder, and a float32 array for NUMPY.
Tensor = Any

SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
# Small, so that a bias beside all-zero weights is still rounded finely.
SCALE_OF_EMPTY_RANGE = float(np.finfo(np.float32).eps)
_LARGEST_FLOAT8 = 448
WIDE_BITS = 16


class Ops(Protocol):
    def __getattr__(self, op_type: str) -> Callable[..., Tensor]: ...


class _NumpyOps:
    """Each operator here has a NumPy function that rounds as it does."""

    _RENAMED: ClassVar = {"Sub": "subtract", "Mul": "multiply", "Div": "divide", "Round": "rint"}
    _RENAMED |= {"Min": "minimum", "Max": "maximum"}

    def __getattr__(self, op_type: str) -> Callable[..., Tensor]:
        function: Callable[..., Tensor] = getattr(np, self._RENAMED.get(op_type, op_type.lower()))
        return function


NUMPY = _NumpyOps()


def clamp(op: Ops, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return op.Max(op.Min(x, high), low)


class Nudged(NamedTuple):
    """TensorFlow's range after it was shifted so that 0 is exactly representable."""

    low: Tensor
    high: Tensor
    is_empty: Tensor


@dataclass(frozen=True)
class Grid:
    """A grid is the set of levels that a quantizer rounds to: their bit width, their sign and the rounding mode.

    It holds no scale or zero point. Its methods compute those from a range, and map numbers to levels.
    """

    num_bits: int = 8
    narrow_range: bool = False
    symmetric: bool = False
    rounding: RoundingMode = "tensorflow"

    def __post_init__(self) -> None:
        if not isinstance(self.num_bits, Integral) or not 2 <= self.num_bits <= 16:
            raise QuantizeError(f"num_bits is {self.num_bits!r}; pass a whole number from 2 to 16")
        if self.rounding not in get_args(RoundingMode):
            raise QuantizeError(f"rounding is {self.rounding!r}; pass 'tensorflow', 'onnx' or 'float8e4m3fn'")
        if self.is_float8 and not (self.num_bits == 8 and self.narrow_range and self.symmetric):
            raise QuantizeError(
                "float8 has 8 bits and is balanced; pass num_bits=8, narrow_range and symmetric"
            )

    @classmethod
    def of(cls, node: ir.Node) -> Self:
        narrow_range, symmetric = (bool(attribute(node, name)) for name in ("narrow_range", "symmetric"))
        return cls(attribute(node, "num_bits"), narrow_range, symmetric, attribute(node, "rounding"))

    def attributes(self) -> dict[str, Any]:
        return {key: value if isinstance(value, str) else int(value) for key, value in asdict(self).items()}

    @property
    def is_float8(self) -> bool:
        return self.rounding == "float8e4m3fn"

    @property
    def signed(self) -> bool:
        """Whether the levels lie around a zero point of 0. TensorFlow's never do."""
        return self.symmetric and self.rounding != "tensorflow"

    @property
    def levels(self) -> tuple[int, int]:
        if self.is_float8:
            return -_LARGEST_FLOAT8, _LARGEST_FLOAT8
        first = -(1 << (self.num_bits - 1)) if self.signed else 0
        return first + bool(self.narrow_range), first + (1 << self.num_bits) - 1

    @property
    def steps(self) -> int:
        return self.levels[1] - self.levels[0]

    def nearest(self, op: Ops, steps: Tensor) -> Tensor:
        """The nearest level, ties to even, as if the grid had no ends."""
        if not self.is_float8:
            return op.Round(steps)
        # Veltkamp's splitting keeps the leading 4 of float32's 24 bits. Far beyond the ends it would overflow.
        steps = clamp(op, steps, -2.0 * _LARGEST_FLOAT8, 2.0 * _LARGEST_FLOAT8)
        magnified = op.Mul(steps, 2.0**20 + 1)
        normal = op.Sub(magnified, op.Sub(magnified, steps))
        return op.Where(
            op.Less(op.Abs(steps), 2.0**-6), op.Div(op.Round(op.Mul(steps, 512.0)), 512.0), normal
        )

    def covering(self, op: Ops, least: Tensor, greatest: Tensor) -> tuple[Tensor, Tensor]:
        """The range that a quantizer in training takes for data with these extremes."""
        low, high = op.Min(least, 0.0), op.Max(greatest, 0.0)
        if not self.symmetric:
            return low, high
        max_over_min = -1.0 if self.narrow_range else -(2**self.num_bits - 2) / 2**self.num_bits
        return op.Min(low, op.Div(high, max_over_min)), op.Max(high, op.Mul(low, max_over_min))

    def measured_scale(self, op: Ops, low: Tensor, high: Tensor) -> Tensor:
        if self.signed:
            return op.Div(op.Max(op.Abs(low), op.Abs(high)), float(self.levels[1]))
        return op.Div(op.Sub(high, low), float(self.steps))

    def scale(self, op: Ops, low: Tensor, high: Tensor) -> Tensor:
        measured = self.measured_scale(op, low, high)
        return op.Where(op.Less(measured, SMALLEST_NORMAL), SCALE_OF_EMPTY_RANGE, measured)

    def unrounded_zero_point(self, op: Ops, low: Tensor, scale: Tensor) -> Tensor:
        return op.Sub(float(self.levels[0]), op.Div(low, scale))

    def zero_point(self, op: Ops, low: Tensor, scale: Tensor) -> Tensor:
        if self.signed:
            return op.Mul(scale, 0.0)
        exact = clamp(op, self.unrounded_zero_point(op, low, scale), *map(float, self.levels))
        if self.rounding == "onnx":
            return op.Round(exact)
        below = op.Floor(exact)
        return op.Where(op.Less(op.Sub(exact, below), 0.5), below, op.Add(below, 1.0))

    def step_bounds(self, op: Ops, low: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The first and the last level, counted from the zero point."""
        zero_point = self.zero_point(op, low, scale)
        return op.Sub(float(self.levels[0]), zero_point), op.Sub(float(self.levels[1]), zero_point)

    def nudged(self, op: Ops, low: Tensor, high: Tensor) -> Nudged:
        scale = self.scale(op, low, high)
        first, last = self.step_bounds(op, low, scale)
        return Nudged(op.Mul(first, scale), op.Mul(last, scale), op.Equal(low, high))

    def count_steps(self, op: Ops, x: Tensor, low: Tensor, high: Tensor, multiply: bool) -> Tensor:
        """x's level minus the zero point. `multiply` uses the inverse scale, as some of TensorFlow's kernels do."""
        scale = self.scale(op, low, high)
        if self.rounding != "tensorflow":
            zero_point = self.zero_point(op, low, scale)
            level = clamp(
                op, op.Add(self.nearest(op, op.Div(x, scale)), zero_point), *map(float, self.levels)
            )
            return op.Sub(level, zero_point)
        nudged = self.nudged(op, low, high)
        inverse = op.Div(float(self.steps), op.Where(nudged.is_empty, 1.0, op.Sub(high, low)))
        zero_point = op.Floor(op.Sub(0.5, op.Mul(nudged.low, inverse)))
        distance = op.Sub(clamp(op, x, nudged.low, nudged.high), nudged.low)
        steps = op.Mul(distance, inverse) if multiply else op.Div(distance, scale)
        return op.Where(nudged.is_empty, 0.0, op.Floor(op.Add(op.Sub(steps, zero_point), 0.5)))

    def fake_quantize(self, op: Ops, x: Tensor, low: Tensor, high: Tensor, multiply: bool = False) -> Tensor:
        """Quantize and dequantize x. The range must broadcast against x."""
        return op.Mul(self.count_steps(op, x, low, high, multiply), self.scale(op, low, high))

    def check_range(self, low: npt.ArrayLike, high: npt.ArrayLike, label: str) -> None:
        """Refuse a range, or one for each channel, that the kernels would refuse."""
        with np.errstate(all="ignore"):
            lows, highs = (np.ravel(end).astype(np.float32) for end in (low, high))
            scales = self.measured_scale(NUMPY, lows, highs)
        unordered = ~(np.isfinite(scales) & (lows <= highs))
        collapsed = (
            (scales < SMALLEST_NORMAL) & ((lows != 0) | (highs != 0)) & (self.rounding == "tensorflow")
        )
        for faulty, complaint in (
            (unordered, "; pass finite ends, the lower one first"),
            (collapsed, ", which has no width; move the ends apart"),
        ):
            if faulty.any():
                first = faulty.argmax()
                raise QuantizeError(f"{label} is [{lows[first]:g}, {highs[first]:g}]{complaint}")


FLOAT8 = Grid(8, narrow_range=True, symmetric=True, rounding="float8e4m3fn")
