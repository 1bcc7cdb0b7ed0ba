"""Moves the row scales of dynamic quantizers behind their matrix products, which then read integers."""

import onnx_ir as ir

from quantize.graph.dynamic import row_scalings
from rewrites.builder import Builder
from rewrites.editing import hand_over_output, prune, replace_uses
from rewrites.layers import BIAS
from rewrites.values import attribute, input_of, optional_input


def move_row_scales(op: Builder) -> None:
    """(q * scales) @ w + b becomes (q @ w) * scales + b."""
    scalings = list(row_scalings(op.graph))
    for scaling in scalings:
        for layer in tuple(scaling.outputs[0].consumers()):
            layer.replace_input_with(0, scaling.inputs[0])
            with op.scope(f"{layer.name}/row_scale"):
                _scale_result(op, layer, input_of(scaling, 1))
    if scalings:
        prune(op.graph)
        op.graph.sort()


def _scale_result(op: Builder, layer: ir.Node, scales: ir.Value) -> None:
    y, bias, beta = layer.outputs[0], optional_input(layer, BIAS), attribute(layer, "beta", 1.0)
    uses, result = tuple(y.uses()), op.Mul(y, scales)
    if bias is not None:
        layer.resize_inputs(BIAS)
        layer.attributes.pop("beta", None)
        result = op.Add(result, bias if beta == 1 else op.Mul(bias, beta))
    replace_uses(uses, result)
    if y.is_graph_output():
        hand_over_output(op, y, result)
