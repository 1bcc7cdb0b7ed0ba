"""Signatures, bodies and gradient rules of QuantizeAndDequantizeV4 and QuantizeAndDequantizeV4Grad.

kernels/core/scaled_grid.h has the same arithmetic in C++.
"""

import numpy as np
import onnx_ir as ir

from quantize.operators.channels import Channels
from quantize.operators.op_types import SCALED, SCALED_GRAD
from rewrites.autodiff import GradientBuilder, gradient
from rewrites.autodiff.engine import Gradients
from rewrites.bodies import body
from rewrites.builder import DOMAIN, Builder
from rewrites.errors import QuantizeError
from rewrites.guards import is_finite, narrowed, require_shape, widened
from rewrites.signatures import FLOATS, SIGNATURES, OperatorSignature, like_inputs
from rewrites.values import attribute, input_of


def _channels(node: ir.Node, x: ir.Value) -> Channels:
    axis = attribute(node, "axis")
    if axis < -1:
        raise QuantizeError(f"axis is {axis}; pass -1 for one range, or an axis counted from 0")
    return Channels(x, None if axis == -1 else axis)


def _levels(node: ir.Node) -> tuple[int, int]:
    bits, signed = attribute(node, "num_bits"), attribute(node, "signed_input")
    most_bits = 61 if signed else 62
    if not 1 <= bits <= most_bits:
        raise QuantizeError(f"num_bits is {bits}; pass a whole number from 1 to {most_bits}")
    if not signed:
        return 0, 2**bits - 1
    if bits == 1 and attribute(node, "narrow_range"):
        raise QuantizeError("num_bits is 1, which leaves a signed narrow range one level; pass 2 or more")
    return -(2 ** (bits - 1)) + bool(attribute(node, "narrow_range")), 2 ** (bits - 1) - 1


def _check_forward(node: ir.Node) -> None:
    _levels(node)
    _channels(node, input_of(node, 0))
    if (mode := attribute(node, "round_mode")) not in ("HALF_TO_EVEN", "HALF_UP"):
        raise QuantizeError(f"round_mode is {mode!r}; pass 'HALF_TO_EVEN' or 'HALF_UP'")


_INPUTS = {"input": FLOATS, "input_min": FLOATS, "input_max": FLOATS}
_ATTRIBUTES = {
    "signed_input": 1,
    "num_bits": 8,
    "range_given": 0,
    "round_mode": "HALF_TO_EVEN",
    "narrow_range": 0,
    "axis": -1,
}
SIGNATURES[SCALED] = OperatorSignature(_INPUTS, like_inputs(0), _ATTRIBUTES, _check_forward)
SIGNATURES[SCALED_GRAD] = OperatorSignature(
    {"gradients": FLOATS, **_INPUTS},
    like_inputs(1, 2, 3),
    {"axis": -1},
    lambda node: _channels(node, input_of(node, 1)),
)


def _select(op: Builder, condition: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    """Like Where, but keeps the sign of a zero, which onnxruntime's loses. The result has the condition's shape."""
    options = [op.Unsqueeze(op.Expand(each, op.Shape(condition)), [0]) for each in (otherwise, then)]
    choices = op.Unsqueeze(op.Cast(condition, to=ir.DataType.INT32), [0])
    return op.Squeeze(op.GatherElements(op.Concat(*options, axis=0), choices), [0])


def _given_range(op: Builder, node: ir.Node, channels: Channels) -> list[ir.Value]:
    """The range in the node's last two inputs, widened and with its shape checked."""
    return [channels.checked(op, widened(op, input_of(node, index))) for index in (-2, -1)]


def _measured_range(op: Builder, node: ir.Node, channels: Channels) -> list[ir.Value]:
    x = channels.x
    x = op.require(is_finite(op, x), x, "the input is not finite")
    if not attribute(node, "signed_input"):
        complaint = "the input is negative in places, so it needs signed_input or range_given"
        x = op.require(op.GreaterOrEqual(x, 0.0), x, complaint)
    ends = channels.gather(op, "ReduceMin", x), channels.gather(op, "ReduceMax", x)
    # An empty x has no extremes, and any usable range serves it.
    empty = op.Expand(op.Equal(op.Size(x), 0), op.Shape(ends[0]))
    return [
        _select(op, empty, op.constant(unit, like=x), end) for unit, end in zip((-1, 1), ends, strict=True)
    ]


def _fit_scale(op: Builder, node: ir.Node, low: ir.Value, high: ir.Value) -> list[ir.Value]:
    """The scale, its inverse, and the range after one of its ends has moved to fit them."""
    low = op.require(op.And(is_finite(op, low), is_finite(op, high)), low, "the range is not finite")
    low = op.require(op.LessOrEqual(low, high), low, "the range has its min above its max")
    first, last = (op.constant(np.int64(level), like=low) for level in _levels(node))
    largest = op.constant((low.dtype or ir.DataType.FLOAT).max, like=first)
    from_low = _select(op, op.Greater(op.Mul(first, low), 0.0), op.Div(first, low), largest)
    from_high = _select(op, op.Greater(op.Mul(last, high), 0.0), op.Div(last, high), largest)
    low_decides = op.Less(from_low, from_high)
    inverse = _select(op, low_decides, from_low, from_high)
    scale = _select(op, low_decides, op.Div(low, first), op.Div(high, last))
    usable = op.And(is_finite(op, scale), is_finite(op, inverse))
    scale = op.require(usable, scale, "the range gives no finite scale")
    moved_low, moved_high = op.Mul(first, scale), op.Mul(last, scale)
    return [
        scale,
        inverse,
        _select(op, low_decides, low, moved_low),
        _select(op, low_decides, moved_high, high),
    ]


@body(SCALED)
def forward_body(op: Builder, node: ir.Node) -> list[ir.Value]:
    x, given = widened(op, input_of(node, 0)), attribute(node, "range_given")
    channels = _channels(node, x)
    ends = _given_range(op, node, channels) if given else _measured_range(op, node, channels)
    scale, inverse, low, high = (channels.broadcast(op, each) for each in _fit_scale(op, node, *ends))
    if given:
        x = _select(op, op.Greater(x, high), high, x)
        x = _select(op, op.Less(x, low), low, x)
    steps = op.Mul(x, inverse)
    rounded = op.Floor(op.Add(steps, 0.5)) if attribute(node, "round_mode") == "HALF_UP" else op.Round(steps)
    return [narrowed(op, op.Mul(rounded, scale), like=input_of(node, 0))]


@body(SCALED_GRAD)
def gradient_body(op: Builder, node: ir.Node) -> list[ir.Value]:
    dy, x = (widened(op, input_of(node, index)) for index in (0, 1))
    channels = _channels(node, x)
    low, high = (channels.broadcast(op, end) for end in _given_range(op, node, channels))
    mask = op.Cast(op.And(op.LessOrEqual(low, x), op.LessOrEqual(x, high)), to=x.dtype or ir.DataType.FLOAT)
    dx = op.Mul(require_shape(op, dy, op.Shape(x), "the gradient"), mask)
    zeros = op.Expand(op.constant(0.0, like=x), channels.range_shape(op))
    return [narrowed(op, each, like=input_of(node, 1)) for each in (dx, zeros, zeros)]


def _masked(op: Builder, node: ir.Node, dy: ir.Value) -> ir.Value:
    operands = [input_of(node, index) for index in (-3, -2, -1)]
    return op.custom(SCALED_GRAD, dy, *operands, like=operands, axis=attribute(node, "axis")).outputs[0]


@gradient(SCALED, domain=DOMAIN)
def forward_rule(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """dx = dy inside the range, whose ends get nothing. A measured range holds all of x."""
    return [_masked(op, node, dy) if attribute(node, "range_given") else op.Identity(dy)]


@gradient(SCALED_GRAD, domain=DOMAIN)
def gradient_rule(op: GradientBuilder, node: ir.Node, ddx: ir.Value | None, *_: ir.Value | None) -> Gradients:
    """dx is dy times a mask that counts as constant, and the other outputs are zero."""
    return [None if ddx is None else _masked(op, node, ddx)]
