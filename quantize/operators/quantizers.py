"""Bodies and gradient rules of FixedQuantize, LastValueQuantize, MovingAvgQuantize and FakeQuantizeGrad."""

from collections.abc import Sequence

import onnx_ir as ir

from quantize.operators.channels import Channels
from quantize.operators.fake_quant import (
    fake_quantize,
    fake_quantize_gradient,
    fixed_range,
    transposed_range_gradient,
)
from quantize.operators.grid import Grid
from quantize.operators.op_types import FIXED, LAST_VALUE, MOVING_AVG, QUANTIZER_GRAD, VARIABLE_QUANTIZERS
from rewrites.autodiff import GradientBuilder, gradient
from rewrites.autodiff.engine import Gradients
from rewrites.bodies import body
from rewrites.builder import DOMAIN, Builder
from rewrites.guards import is_finite, require_shape
from rewrites.values import attribute, input_of, optional_input

# These are input positions of the two quantizers with variables. Each variable's output has the same position.
MIN, MAX, IS_TRAINING, FLOOR = 1, 2, 3, 4
MIN_BIASED, MIN_STEP, MAX_BIASED, MAX_STEP = 4, 5, 6, 7
# The position of the scale among their outputs.
SCALE = 3


def may_train(node: ir.Node) -> bool:
    return bool(attribute(node, "is_training")) or optional_input(node, IS_TRAINING) is not None


@body(FIXED)
def fixed_quantize(op: Builder, node: ir.Node) -> list[ir.Value]:
    low, high = fixed_range(op, node)
    return [fake_quantize(op, Grid.of(node), Channels(input_of(node, 0), None), low, high, multiply=True)]


@body(LAST_VALUE)
def last_value_quantize(op: Builder, node: ir.Node) -> list[ir.Value]:
    channels = Channels.of(node, input_of(node, 0))
    ends = [channels.checked(op, input_of(node, end)) for end in (MIN, MAX)]
    low, high = _in_training(op, node, _observe(op, node), ends) if may_train(node) else ends
    if (floor := optional_input(node, FLOOR)) is not None:
        floor = op.require(is_finite(op, floor), channels.checked(op, floor), "the floor is not finite")
        low, high = op.Min(low, op.Neg(floor)), op.Max(high, floor)
    return _apply_range(op, node, low, high)


@body(MOVING_AVG)
def moving_avg_quantize(op: Builder, node: ir.Node) -> list[ir.Value]:
    channels = Channels.of(node, input_of(node, 0))
    state = [
        require_shape(op, value, op.constant([]), "the step")
        if index in (MIN_STEP, MAX_STEP)
        else channels.checked(op, value)
        for index, value in enumerate(node.inputs)
        if value is not None and index not in (0, IS_TRAINING)
    ]
    if may_train(node):
        least, greatest = _observe(op, node)
        low, *hidden_low = _average(op, node, least, *state[2:4])
        high, *hidden_high = _average(op, node, greatest, *state[4:])
        state = _in_training(op, node, [low, high, *hidden_low, *hidden_high], state)
    return [*_apply_range(op, node, *state[:2]), *state[2:]]


def _observe(op: Builder, node: ir.Node) -> list[ir.Value]:
    x = input_of(node, 0)
    channels = Channels.of(node, x)
    # ReduceMin may skip a NaN; a sum never does.
    acceptable = is_finite(op, op.reduce("ReduceSum", op.Sub(x, x)))
    if (mode := optional_input(node, IS_TRAINING)) is not None:
        acceptable = op.Or(acceptable, op.Not(mode))
    least = op.require(acceptable, channels.gather(op, "ReduceMin", x), "the input is not finite")
    # Otherwise nothing might read the stored range, and its shape would go unchecked.
    for end in (MIN, MAX):
        least = require_shape(op, least, op.Shape(input_of(node, end)), "the range")
    return list(Grid.of(node).covering(op, least, channels.gather(op, "ReduceMax", x)))


def _average(
    op: Builder, node: ir.Node, observed: ir.Value, biased: ir.Value, step: ir.Value
) -> list[ir.Value]:
    """The debiased average, and the hidden state after this step."""
    step = op.Add(step, 1.0)
    weight = op.constant(float(attribute(node, "ema_weight")))
    biased = op.Sub(biased, op.Mul(op.Sub(biased, observed), weight))
    power = op.Pow(*(op.Cast(v, to=ir.DataType.DOUBLE) for v in (op.Sub(1.0, weight), step)))
    return [op.Div(biased, op.Sub(1.0, op.Cast(power, to=ir.DataType.FLOAT))), biased, step]


def _in_training(op: Builder, node: ir.Node, new: list[ir.Value], old: list[ir.Value]) -> list[ir.Value]:
    mode = optional_input(node, IS_TRAINING)
    if mode is None:
        return new
    mode = require_shape(op, mode, op.constant([]), "is_training")
    return [op.Where(mode, *pair) for pair in zip(new, old, strict=True)]


def _apply_range(op: Builder, node: ir.Node, low: ir.Value, high: ir.Value) -> list[ir.Value]:
    grid, channels = Grid.of(node), Channels.of(node, input_of(node, 0))
    y = fake_quantize(op, grid, channels, low, high, multiply=channels.axis is not None)
    return [y, low, high, grid.scale(op, low, high)]


@body(QUANTIZER_GRAD)
def fake_quantize_grad(op: Builder, node: ir.Node) -> list[ir.Value]:
    dy, channels = input_of(node, 0), Channels.of(node, input_of(node, 1))
    low, high = (channels.checked(op, input_of(node, index)) for index in (2, 3))
    return fake_quantize_gradient(op, Grid.of(node), channels, dy, low, high)


def _emit_gradient(op: Builder, node: ir.Node, inputs: list[ir.Value], of_range: bool) -> Sequence[ir.Value]:
    """Emit a FakeQuantizeGrad of `inputs`, which are dy, x, min and max, with the grid and granularity of `node`."""
    return op.custom(
        QUANTIZER_GRAD,
        *inputs,
        like=inputs[1:] if of_range else inputs[1:2],
        per_channel=attribute(node, "per_channel", 0),
        axis=attribute(node, "axis", -1),
        **Grid.of(node).attributes(),
    ).outputs


@gradient(FIXED, domain=DOMAIN)
def fixed_quantize_rule(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """dx = dy wherever x was not clamped."""
    return _emit_gradient(op, node, [dy, input_of(node, 0), *fixed_range(op, node)], of_range=False)


@gradient(*VARIABLE_QUANTIZERS, domain=DOMAIN)
def variable_quantize_rule(op: GradientBuilder, node: ir.Node, dy: ir.Value | None, *_: object) -> Gradients:
    """dx = dy wherever x was not clamped. Only a stored range that was used as it is has a gradient."""
    if dy is None:
        return []
    stored, used = node.inputs[MIN : MAX + 1], node.outputs[MIN : MAX + 1]
    mode = optional_input(node, IS_TRAINING)
    of_range = any(map(op.needs, stored)) and (mode is not None or not may_train(node))
    dx, *dends = _emit_gradient(op, node, [dy, input_of(node, 0), *used], of_range)
    if mode is not None:
        dends = [op.Where(mode, 0.0, dend) for dend in dends]
    if node.op_type == LAST_VALUE and optional_input(node, FLOOR) is not None:
        dends = [op.Where(op.Equal(a, b), dend, 0.0) for a, b, dend in zip(stored, used, dends, strict=False)]
    return [dx, *dends]


@gradient(QUANTIZER_GRAD, domain=DOMAIN)
def fake_quantize_grad_rule(
    op: GradientBuilder, node: ir.Node, ddx: ir.Value | None, *ddends: ir.Value | None
) -> Gradients:
    """Each output is linear in dy, with slopes that count as constant."""
    x, low, high = (input_of(node, index) for index in (1, 2, 3))
    terms = [] if ddx is None else [*_emit_gradient(op, node, [ddx, x, low, high], of_range=False)]
    terms += transposed_range_gradient(op, Grid.of(node), Channels.of(node, x), low, high, ddends)
    return [op.Sum(*terms)]
