"""Which inputs may hold -inf, as an additive attention mask does."""

import onnx_ir as ir

from quantize.graph.dataflow import clamp_bounds
from rewrites.values import is_float, is_op, name_of

# These turn -inf into a number, or read no values.
_ABSORBING_OPS = ("Exp", "Max", "Shape", "Sigmoid", "Size", "Softmax", "Softplus", "Tanh")
# These hand -inf on. Any other operator is a layer, or would make NaN of it.
_PASSING_OPS = (
    *("Add", "Cast", "CastLike", "Clip", "Concat", "Div", "Expand", "Flatten", "Gather", "GatherElements"),
    *("GatherND", "Identity", "LogSoftmax", "Min", "Mul", "Pad", "ReduceMax", "ReduceMin", "Reshape"),
    *("ScatterElements", "ScatterND", "Slice", "Split", "Squeeze", "Sub", "Sum", "Tile", "Transpose"),
    *("Trilu", "Unsqueeze", "Where"),
)
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual")
# An attention operator's first inputs are its query, key and value, or its input, weight and bias.
_FIRST_MASK_OF_ATTENTION = 3


def mask_inputs(graph: ir.Graph) -> set[str]:
    """The float inputs whose -inf would vanish before it reaches a layer or a quantizer."""
    return {name_of(value) for value in graph.inputs if is_float(value) and _is_harmless(value, graph)}


def _is_harmless(start: ir.Value, graph: ir.Graph) -> bool:
    pending, seen = [start], {start}
    while pending:
        value = pending.pop()
        if value.is_graph_output() and value.graph is not graph:
            return False
        for node, index in value.uses():
            if _absorbs(node, index):
                continue
            if not is_op(node, *_PASSING_OPS):
                return False
            reached = [y for y in node.outputs if y not in seen and y.dtype != ir.DataType.BOOL]
            seen.update(reached)
            pending += reached
    return True


def _absorbs(node: ir.Node, index: int) -> bool:
    if node.op_type.endswith("Attention"):
        return index >= _FIRST_MASK_OF_ATTENTION
    bounds = clamp_bounds(node)
    return is_op(node, *_ABSORBING_OPS, *_COMPARISONS) or (bounds is not None and bounds[0] > float("-inf"))
