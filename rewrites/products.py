"""What rewrites of matrix products have in common."""

import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.editing import hand_over_output, replace_uses
from rewrites.layers import BIAS
from rewrites.values import attribute, is_op, optional_input


def transposes_matrix(node: ir.Node) -> bool:
    """Whether the node, which reads a matrix, swaps its axes."""
    return is_op(node, "Transpose") and list(attribute(node, "perm", [1, 0])) == [1, 0]


def scale_product(op: Builder, layer: ir.Node, scales: ir.Value) -> None:
    """a @ b + c becomes (a @ b) * scales + c, under the same name. Sort the graph afterwards."""
    y, bias, beta = layer.outputs[0], optional_input(layer, BIAS), attribute(layer, "beta", 1.0)
    uses, result = tuple(y.uses()), op.Mul(y, scales)
    if bias is not None:
        layer.resize_inputs(BIAS)
        layer.attributes.pop("beta", None)
        result = op.Add(result, bias if beta == 1 else op.Mul(bias, beta))
    replace_uses(uses, result)
    if y.is_graph_output():
        hand_over_output(op, y, result)
    else:
        result.name, y.name = y.name, op.names.fresh(f"{y.name}/before")
