"""The fake-quantization core in standard operators, as kernels/core/fake_quant.cc has it in C++.

A range that comes from a node's inputs must have been through `Channels.checked`.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantize.operators.channels import Channels
from quantize.operators.grid import SMALLEST_NORMAL, Grid, clamp
from rewrites.builder import Builder
from rewrites.errors import QuantizeError
from rewrites.guards import is_finite, require_shape
from rewrites.values import attribute


def fixed_range(op: Builder, node: ir.Node) -> list[ir.Value]:
    """The attributes `min` and `max`."""
    return [op.constant(float(attribute(node, end))) for end in ("min", "max")]


def check_fixed_range(node: ir.Node, grid: Grid) -> None:
    low, high = attribute(node, "min"), attribute(node, "max")
    grid.check_range(low, high, "the range")
    if not np.float32(low) < np.float32(high):
        raise QuantizeError(f"the range is [{low}, {high}], which has no width; move the ends apart")


def usable_range(op: Builder, grid: Grid, low: ir.Value, high: ir.Value) -> ir.Value:
    """Return `low`, with a check that fails the run if the range gives no usable scale."""
    scale = grid.measured_scale(op, low, high)
    usable = op.And(is_finite(op, scale), op.LessOrEqual(low, high))
    if grid.rounding == "tensorflow":
        ordinary = op.And(
            op.GreaterOrEqual(scale, SMALLEST_NORMAL), op.LessOrEqual(scale, 1 / SMALLEST_NORMAL)
        )
        usable = op.And(usable, op.Or(ordinary, op.And(op.Equal(low, 0.0), op.Equal(high, 0.0))))
    return op.require(usable, low, "the range is not finite, is reversed or has no width")


def fake_quantize(
    op: Builder, grid: Grid, channels: Channels, low: ir.Value, high: ir.Value, multiply: bool
) -> ir.Value:
    low = usable_range(op, grid, low, high)
    y: ir.Value = grid.fake_quantize(
        op, channels.x, channels.broadcast(op, low), channels.broadcast(op, high), multiply
    )
    return y


def slopes(
    op: Builder, grid: Grid, channels: Channels, low: ir.Value, high: ir.Value
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The straight-through estimates of dy/dx, dy/dmin and dy/dmax at each element."""
    low = usable_range(op, grid, low, high)
    rule = _tensorflow_slopes if grid.rounding == "tensorflow" else _learned_step_slopes
    return rule(op, grid, channels.x, channels.broadcast(op, low), channels.broadcast(op, high))


def fake_quantize_gradient(
    op: Builder, grid: Grid, channels: Channels, dy: ir.Value, low: ir.Value, high: ir.Value
) -> list[ir.Value]:
    """The gradients dx, dmin and dmax."""
    dy = require_shape(op, dy, op.Shape(channels.x), "the gradient")
    of_x, *of_ends = slopes(op, grid, channels, low, high)
    sums = [channels.gather(op, "ReduceSum", op.Mul(dy, slope)) for slope in of_ends]
    # The kernels' sums start from +0, so they never end at -0. onnxruntime would drop an addition of 0.
    sums = [op.Where(op.Equal(total, 0.0), 0.0, total) for total in sums]
    return [op.Mul(dy, of_x), *(_unless_empty(op, grid, low, high, total) for total in sums)]


def transposed_range_gradient(
    op: Builder,
    grid: Grid,
    channels: Channels,
    low: ir.Value,
    high: ir.Value,
    ddends: Sequence[ir.Value | None],
) -> list[ir.Value]:
    """The terms that the gradients of dmin and dmax add to the gradient of dy."""
    if all(ddend is None for ddend in ddends):
        return []
    return [
        op.Mul(channels.broadcast(op, _unless_empty(op, grid, low, high, ddend)), slope)
        for ddend, slope in zip(ddends, slopes(op, grid, channels, low, high)[1:], strict=False)
        if ddend is not None
    ]


def _unless_empty(op: Builder, grid: Grid, low: ir.Value, high: ir.Value, per_channel: ir.Value) -> ir.Value:
    """Zero the gradient of each channel whose range has no width."""
    return op.Where(op.Less(grid.measured_scale(op, low, high), SMALLEST_NORMAL), 0.0, per_channel)


def _mask(op: Builder, condition: ir.Value) -> ir.Value:
    return op.Cast(condition, to=ir.DataType.FLOAT)


def _tensorflow_slopes(
    op: Builder, grid: Grid, x: ir.Value, low: ir.Value, high: ir.Value
) -> tuple[ir.Value, ir.Value, ir.Value]:
    nudged = grid.nudged(op, low, high)
    inside = op.Or(op.Equal(x, clamp(op, x, nudged.low, nudged.high)), nudged.is_empty)
    below, above = (op.And(out, op.Not(inside)) for out in (op.Less(x, nudged.low), op.Less(nudged.high, x)))
    return _mask(op, inside), _mask(op, below), _mask(op, above)


def _learned_step_slopes(
    op: Builder, grid: Grid, x: ir.Value, low: ir.Value, high: ir.Value
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The slopes of y = (q - z) * s, where every rounding, that of z included, counts as the identity."""
    scale = grid.scale(op, low, high)
    steps = op.Div(x, scale)
    rounded = grid.nearest(op, steps)
    clamped = clamp(op, rounded, *grid.step_bounds(op, low, scale))
    inside = op.Equal(rounded, clamped)
    of_scale = op.Sub(clamped, op.Where(inside, steps, 0.0))
    if grid.signed:
        # The end that is farther from 0 sets the scale. Equal ends share the gradient, and so stay equal.
        share_of_low = op.Mul(op.Add(op.Sign(op.Sub(op.Abs(low), op.Abs(high))), 1.0), 0.5)
        of_magnitude = op.Div(of_scale, float(grid.levels[1]))
        of_low = op.Mul(of_magnitude, op.Mul(op.Sign(low), share_of_low))
        return (
            _mask(op, inside),
            of_low,
            op.Mul(of_magnitude, op.Mul(op.Sign(high), op.Sub(1.0, share_of_low))),
        )
    zero_point = op.Round(grid.unrounded_zero_point(op, low, scale))
    zero_point_moves = op.Equal(zero_point, grid.zero_point(op, low, scale))
    of_shift = _mask(op, op.And(op.Not(inside), zero_point_moves))
    of_width = op.Div(op.Sub(of_scale, op.Mul(of_shift, op.Div(low, scale))), float(grid.steps))
    return _mask(op, inside), op.Sub(of_shift, of_width), of_width
