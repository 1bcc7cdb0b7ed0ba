"""Tell an input that has a default from a weight that the exporter happened to list as an input."""

import onnx_ir as ir

from rewrites.layers import parameters_of
from rewrites.values import is_op, rank_of

# From this version on, an initializer need not be an input.
_LOWEST_IR_VERSION = 4


def drop_constant_inputs(model: ir.Model) -> None:
    """Remove the layers' parameters from the inputs, and all other initializers too if every one is listed."""
    graph = model.graph
    model.ir_version = max(model.ir_version, _LOWEST_IR_VERSION)
    inputs = list(graph.inputs)
    listed = {value for value in inputs if value.is_initializer()}
    if not listed:
        return
    graph.inputs.clear()
    # Some exporters list every initializer, and old ones had to.
    if len(listed) == len(graph.initializers) and any((rank_of(value) or 0) > 1 for value in listed):
        constants = listed
    else:
        norms = (node for node in graph.all_nodes() if is_op(node, "BatchNormalization"))
        constants = listed.intersection(
            [*parameters_of(graph), *(x for node in norms for x in node.inputs[1:])]
        )
    graph.inputs.extend(value for value in inputs if value not in constants)
