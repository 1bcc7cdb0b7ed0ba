"""Normalizations with a sum or a lookup built in. Those that subtract the mean need opset 17."""

import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.fused.registry import definition, inputs_of, known_rank, plus, size_of
from rewrites.values import attribute, input_of, optional_input

_EPSILON = 1e-12


def _root_mean_square(op: Builder, x: ir.Value, axes: list[int], epsilon: float) -> ir.Value:
    return op.Sqrt(op.Add(op.reduce("ReduceMean", op.Pow(x, 2.0), axes, keepdims=True), epsilon))


def _sum_with_skip(op: Builder, node: ir.Node, bias: ir.Value | None) -> ir.Value:
    """The bias comes first, so that it stands next to the layer that it belongs to."""
    return op.Add(plus(op, input_of(node, 0), bias), input_of(node, 1))


@definition("SimplifiedLayerNormalization", domain="")
def simplified_normalization(op: Builder, node: ir.Node) -> list[ir.Value]:
    x, axis = input_of(node, 0), attribute(node, "axis", -1)
    axes = list(range(axis if axis < 0 else axis - known_rank(x), 0))
    root = _root_mean_square(op, x, axes, attribute(node, "epsilon", 1e-5))
    return [op.Mul(op.Div(x, root), input_of(node, 1)), op.Reciprocal(root)]


@definition("SkipSimplifiedLayerNormalization")
def skip_simplified_normalization(op: Builder, node: ir.Node) -> list[ir.Value | None]:
    total = _sum_with_skip(op, node, optional_input(node, 3))
    root = _root_mean_square(op, total, [-1], attribute(node, "epsilon", _EPSILON))
    return [op.Mul(op.Div(total, root), input_of(node, 2)), None, None, total]


@definition("SkipLayerNormalization")
def skip_normalization(op: Builder, node: ir.Node) -> list[ir.Value | None]:
    *_, scale, shift, bias = inputs_of(node, 5)
    total, epsilon = _sum_with_skip(op, node, bias), attribute(node, "epsilon", _EPSILON)
    return [op.LayerNormalization(total, scale, shift, epsilon=epsilon), None, None, total]


@definition("EmbedLayerNormalization")
def embed_normalization(op: Builder, node: ir.Node) -> list[ir.Value]:
    tokens = input_of(node, 0)
    _, segments, words, places, kinds, scale, shift, mask, positions = inputs_of(node, 9)
    if positions is None:
        positions = op.Range(0, size_of(op, tokens, 1), 1)
    total = op.Add(op.Gather(words, tokens), op.Gather(places, positions))
    if segments is not None:
        total = op.Add(total, op.Gather(kinds, segments))
    y = op.LayerNormalization(total, scale, shift, epsilon=attribute(node, "epsilon", _EPSILON))
    # The second output counts each sample's real tokens, and is 0 without a mask.
    real = op.Mul(tokens, 0) if mask is None else op.Cast(op.Equal(mask, 1), to=ir.DataType.INT32)
    return [y, op.reduce("ReduceSum", real, [1]), total]
