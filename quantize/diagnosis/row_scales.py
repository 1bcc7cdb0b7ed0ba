"""Spells the dynamic quantizers of `graph.dynamic` in a form that the matching can follow."""

import onnx_ir as ir

from rewrites.topology import only_reader
from rewrites.values import attribute, constant_of, input_of, is_op

# The operator that stands for the division of each row by its largest magnitude. It is never run.
SCALE_ROWS = "ScaleRows"


def mark_row_scales(graph: ir.Graph) -> None:
    """Replace each division by `SCALE_ROWS`, and drop the products that undo it."""
    for node in [node for node in graph if _divides_by_largest(node)]:
        largest = input_of(node, 1)
        node.op_type = SCALE_ROWS
        node.resize_inputs(1)
        for product in [each for each in largest.consumers() if is_op(each, "Mul")]:
            unscaled, result = input_of(product, 0), product.outputs[0]
            if product.inputs[1] is largest and only_reader(unscaled) is product:
                # The file's tensor of this name is the one to compare with the float model's.
                unscaled.name = result.name
                result.replace_all_uses_with(unscaled, replace_graph_outputs=True)


def _divides_by_largest(node: ir.Node) -> bool:
    if not is_op(node, "Div"):
        return False
    value, nodes = input_of(node, 1), []
    for op_type in ("Max", "ReduceMax", "Abs"):
        if (writer := value.producer()) is None or not is_op(writer, op_type):
            return False
        nodes.append(writer)
        value = input_of(writer, 0)
    reduction = nodes[1]
    axes = constant_of(reduction.inputs[1]) if len(reduction.inputs) > 1 else attribute(reduction, "axes")
    return value is node.inputs[0] and axes is not None and list(axes) == [-1]
