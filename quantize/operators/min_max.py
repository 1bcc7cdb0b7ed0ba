"""Signatures, bodies and gradient rules of FakeQuantWithMinMaxArgs, ...Vars, ...VarsPerChannel and their gradients."""

from collections.abc import Sequence

import onnx_ir as ir

from quantize.operators.channels import Channels
from quantize.operators.fake_quant import (
    check_fixed_range,
    fake_quantize,
    fake_quantize_gradient,
    fixed_range,
    transposed_range_gradient,
)
from quantize.operators.grid import Grid
from quantize.operators.op_types import MIN_MAX_ARGS, MIN_MAX_OPS, MIN_MAX_PER_CHANNEL, MIN_MAX_VARS
from rewrites.autodiff import GradientBuilder, gradient
from rewrites.autodiff.engine import Gradients
from rewrites.bodies import body
from rewrites.builder import DOMAIN, Builder
from rewrites.signatures import FLOAT32, SIGNATURES, OperatorSignature, like_inputs
from rewrites.values import attribute, input_of

GRADIENTS = tuple(f"{forward}Gradient" for forward in MIN_MAX_OPS)


def _family(node: ir.Node) -> str:
    return node.op_type.removesuffix("Gradient")


def _operands(node: ir.Node) -> list[ir.Value]:
    """The input x, followed by min and max unless they are attributes."""
    first = 1 if node.op_type in GRADIENTS else 0
    return [input_of(node, index) for index in range(first, len(node.inputs))]


def _grid(node: ir.Node) -> Grid:
    return Grid(attribute(node, "num_bits"), bool(attribute(node, "narrow_range")))


def _channels(node: ir.Node) -> Channels:
    return Channels(_operands(node)[0], -1 if _family(node) == MIN_MAX_PER_CHANNEL else None)


def _range(op: Builder, node: ir.Node) -> list[ir.Value]:
    return [_channels(node).checked(op, end) for end in _operands(node)[1:]] or fixed_range(op, node)


def _check(node: ir.Node) -> None:
    grid = _grid(node)
    _channels(node)
    if _family(node) == MIN_MAX_ARGS:
        check_fixed_range(node, grid)


def _declare(forward: str) -> None:
    attributes: dict[str, float] = {"num_bits": 8, "narrow_range": 0}
    inputs = {"inputs": FLOAT32}
    if forward == MIN_MAX_ARGS:
        attributes |= {"min": -6.0, "max": 6.0}
    else:
        inputs |= {"min": FLOAT32, "max": FLOAT32}
    SIGNATURES[forward] = OperatorSignature(inputs, like_inputs(0), attributes, _check)
    SIGNATURES[f"{forward}Gradient"] = OperatorSignature(
        {"gradients": FLOAT32, **inputs},
        like_inputs(*range(1, len(inputs) + 1)),
        attributes,
        _check,
        optional_outputs=len(inputs) - 1,
    )


for _forward in MIN_MAX_OPS:
    _declare(_forward)


@body(*MIN_MAX_OPS)
def forward_body(op: Builder, node: ir.Node) -> list[ir.Value]:
    low, high = _range(op, node)
    return [fake_quantize(op, _grid(node), _channels(node), low, high, multiply=node.op_type != MIN_MAX_VARS)]


@body(*GRADIENTS)
def gradient_body(op: Builder, node: ir.Node) -> list[ir.Value]:
    return fake_quantize_gradient(op, _grid(node), _channels(node), input_of(node, 0), *_range(op, node))


def _emit_gradient(op: Builder, node: ir.Node, dy: ir.Value, of_range: bool) -> Sequence[ir.Value]:
    operands, attributes = _operands(node), {each.name: each.value for each in node.attributes.values()}
    like = operands if of_range else operands[:1]
    return op.custom(f"{_family(node)}Gradient", dy, *operands, like=like, **attributes).outputs


@gradient(*MIN_MAX_OPS, domain=DOMAIN)
def forward_rule(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """dy goes to x inside the nudged range, to min below it and to max above it."""
    return _emit_gradient(op, node, dy, of_range=any(map(op.needs, node.inputs[1:])))


@gradient(*GRADIENTS, domain=DOMAIN)
def gradient_rule(
    op: GradientBuilder, node: ir.Node, ddx: ir.Value | None, *ddends: ir.Value | None
) -> Gradients:
    """Each output is linear in dy, with masks that count as constant."""
    terms = [] if ddx is None else [*_emit_gradient(op, node, ddx, of_range=False)]
    low, high = _range(op, node)
    return [op.Sum(*terms, *transposed_range_gradient(op, _grid(node), _channels(node), low, high, ddends))]
