"""Finds the products and lookups that only encode positions, such as the angles of a rotary embedding.

Their range grows with the length of the sequence, and a small error in an angle scrambles the attention.
"""

import onnx_ir as ir

from quantize.graph.dataflow import computed_from
from quantize.graph.roles import Roles
from rewrites.layers import LINEAR_OPS, stored_behind, weights_of
from rewrites.topology import reads
from rewrites.values import array_of, is_op, required_inputs

# Up to this width, an encoder's table that is not added to the tokens holds angles, or a bias for each head.
_WIDEST_ENCODING = 128


def position_encodings(graph: ir.Graph) -> set[ir.Node]:
    roles = Roles.of(graph)
    only_places = () if roles.tokens is None else roles.tokens.without_content
    content = computed_from(graph, (x for x in required_inputs(graph) if x.name not in only_places))
    without_content = (node for node in graph.all_nodes() if content.isdisjoint(reads(node)))
    return {node for node in without_content if _is_encoding(node, roles.predicts_tokens)}


def _is_encoding(node: ir.Node, in_language_model: bool) -> bool:
    shapes = [array_of(weight.value).shape for weight in weights_of(node)]
    if is_op(node, "Gather"):
        is_embedding = any(is_op(reader, "Add") for reader in node.outputs[0].consumers())
        return bool(shapes) and (in_language_model or (shapes[0][1] <= _WIDEST_ENCODING and not is_embedding))
    has_matrix = any(sum(size > 1 for size in shape) > 1 for shape in shapes) or bool(stored_behind(node))
    return is_op(node, *LINEAR_OPS, "Einsum") and not has_matrix
