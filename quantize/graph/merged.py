"""A merged decoder holds its first step and its later ones in the branches of an If, on the same weights."""

import onnx_ir as ir

from quantize.graph.record import Record
from quantize.graph.roles import Roles
from rewrites.builder import Builder
from rewrites.editing import prune, replace_node
from rewrites.values import attribute, input_of, is_op


def first_step_of(model: ir.Model) -> ir.Model:
    """Return a copy with the layers of the first step in its main graph. Any other model is returned as it is."""
    tokens = Roles.of(model.graph).tokens
    if tokens is None or tokens.branch is None:
        return model
    model = model.clone()
    graph = model.graph
    for switch in [node for node in graph if is_op(node, "If") and input_of(node, 0).name == tokens.branch]:
        body = attribute(switch, "else_branch")
        nodes, results = list(body), list(body.outputs)
        body.outputs.clear()
        body.remove(nodes)
        graph.insert_before(switch, nodes)
        for node in attribute(switch, "then_branch").all_nodes():
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)
        replace_node(Builder(graph), switch, results)
    prune(graph, keep=Record.of(graph).stored_names())
    graph.sort()
    return model
