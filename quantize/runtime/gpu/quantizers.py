"""The quantizers in fewer nodes than their function bodies have, as a gradient reuses the forward pass's steps."""

from collections.abc import Sequence

import onnx_ir as ir

from quantize.operators.channels import Channels
from quantize.operators.grid import SMALLEST_NORMAL, Grid, clamp
from quantize.operators.op_types import LAST_VALUE, QUANTIZER_GRAD, VARIABLE_QUANTIZERS
from quantize.operators.quantizers import FLOOR, MAX, MIN, SCALE, may_train
from rewrites.bodies import expand
from rewrites.builder import Builder
from rewrites.values import input_of, optional_input

_Key = tuple[ir.Value, ir.Value, ir.Value]


class QuantizerWriter:
    def __init__(self, op: Builder) -> None:
        self._op = op
        # For each input and range, the steps before and after the clamp. The gradient compares the two.
        self._steps: dict[_Key, tuple[ir.Value, ir.Value]] = {}

    def write(self, node: ir.Node) -> Sequence[ir.Value] | None:
        """Emit any node of our domain."""
        results = expand(self._op, node)
        if results is None or node.op_type not in (*VARIABLE_QUANTIZERS, QUANTIZER_GRAD):
            return results
        if Grid.of(node).rounding != "onnx":
            return results
        return (
            self._gradient(node, results) if node.op_type == QUANTIZER_GRAD else self._forward(node, results)
        )

    def _forward(self, node: ir.Node, results: Sequence[ir.Value]) -> list[ir.Value]:
        op, grid, x = self._op, Grid.of(node), input_of(node, 0)
        if len(results) <= MAX:
            return list(results)
        channels, (low, high) = Channels.of(node, x), results[MIN : MAX + 1]
        scale = self._scale(node, grid, low, high)
        step = channels.broadcast(op, scale)
        bounds = (
            map(float, grid.levels)
            if grid.signed
            else grid.step_bounds(op, channels.broadcast(op, low), step)
        )
        rounded = grid.nearest(op, op.Div(x, step))
        clamped = clamp(op, rounded, *bounds)
        self._steps[x, low, high] = rounded, clamped
        return [op.Mul(clamped, step), low, high, scale, *results[SCALE + 1 :]][: len(results)]

    def _scale(self, node: ir.Node, grid: Grid, low: ir.Value, high: ir.Value) -> ir.Value:
        op = self._op
        floor = optional_input(node, FLOOR) if node.op_type == LAST_VALUE and not may_train(node) else None
        if floor is None or not grid.signed:
            scale: ir.Value = grid.scale(op, low, high)
            return scale
        # The stored range is mostly a constant, so this leaves two nodes. A floor also keeps the scale above 0.
        size = op.Max(
            op.Abs(input_of(node, MIN)), op.Abs(input_of(node, MAX)), SMALLEST_NORMAL * grid.levels[1]
        )
        return op.Div(op.Max(size, floor), float(grid.levels[1]))

    def _gradient(self, node: ir.Node, results: Sequence[ir.Value]) -> Sequence[ir.Value]:
        op, (dy, x, low, high) = self._op, (input_of(node, index) for index in range(4))
        if (steps := self._steps.get((x, low, high))) is None:
            return results
        return [op.Where(op.Equal(*steps), dy, 0.0), *results[1:]]
