"""Additive masks: which tensors may hold -inf or a number like it, and how a grid comes to hold them."""

import numpy as np
import onnx_ir as ir

from quantize.graph.dataflow import adjusts_scores, clamp_bounds, data_positions, softmax_scores
from quantize.graph.quantizer import is_quantizer
from rewrites.builder import Builder
from rewrites.layers import LINEAR_OPS, is_parameter, weights_of
from rewrites.topology import downstream, value_flow
from rewrites.values import Array, array_of, attribute, input_of, is_float, is_op, name_of

# A mask of this depth leaves a Softmax no weight, and 16 bits still resolve the scores beside it to 1/60.
MASK_DEPTH = 1000.0
# BERT's masks are the shallowest in use.
_SHALLOWEST_MASK = 1e4
# This key of node metadata marks the nodes whose outputs may go down to -MASK_DEPTH.
_BOUNDED = "onnx_qat.bounded_mask"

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


def unbounded_values(graph: ir.Graph) -> set[ir.Value]:
    """The masks, and the tensors that they were applied to, whose ranges no grid can hold."""
    names = mask_inputs(graph)
    sources = [x for x in graph.inputs if x.name in names]
    for node in graph:
        if is_op(node, "ConstantOfShape"):
            filler = attribute(node, "value")
            sources += node.outputs if filler is not None and _is_deep(filler.numpy()) else []
        elif is_op(node, *_PASSING_OPS) and not is_op(node, "Clip") and not weights_of(node):
            sources += [x for x in node.inputs if x and is_parameter(x) and _is_deep(array_of(x))]

    def hands_on(node: ir.Node) -> bool:
        return is_op(node, *_PASSING_OPS) and _BOUNDED not in node.metadata_props

    return downstream(value_flow(graph, hands_on), sources)


def _is_deep(array: Array) -> bool:
    return bool(np.abs(array).max() >= _SHALLOWEST_MASK)


def bound_masks(op: Builder) -> None:
    """Limit each mask to MASK_DEPTH where it meets the scores of a Softmax. Sort the graph afterwards."""
    graph = op.graph
    products = (node.outputs[0] for node in graph if is_op(node, *LINEAR_OPS))
    flow = value_flow(graph, adjusts_scores)
    scores = softmax_scores(graph) & downstream(flow, products)
    masks, bounded = unbounded_values(graph) - scores, {}
    for node in [node for node in graph if is_op(node, "Add", "Sub", "Where") and node.outputs[0] in scores]:
        for index in data_positions(node) if all(map(_is_hidden, downstream(flow, node.outputs))) else ():
            if (mask := input_of(node, index)) in masks:
                if mask not in bounded:
                    bounded[mask] = _bounded(op, mask)
                node.replace_input_with(index, bounded[mask])
                node.metadata_props[_BOUNDED] = "1"


def _is_hidden(scores: ir.Value) -> bool:
    """Whether nothing but a Softmax would show how deep a mask in these scores is."""
    readers = scores.consumers()
    return not scores.is_graph_output() and all(
        adjusts_scores(each) or is_op(each, "Softmax", "Shape") for each in readers
    )


def _bounded(op: Builder, mask: ir.Value) -> ir.Value:
    if is_parameter(mask):
        return op.initializer(f"{mask.name}/bounded", array_of(mask).clip(-MASK_DEPTH, MASK_DEPTH))
    with op.scope(name_of(mask)):
        clip = op.node("Clip", mask, -MASK_DEPTH, MASK_DEPTH)
    clip.metadata_props[_BOUNDED] = "1"
    return clip.outputs[0]


def masked_values(graph: ir.Graph) -> set[ir.Value]:
    """The bounded masks and the scores that they were applied to. Calibration may never see them mask anything."""
    marked = [node.outputs[0] for node in graph if _BOUNDED in node.metadata_props]
    if not marked:
        return set()
    return downstream(value_flow(graph, lambda node: adjusts_scores(node) or is_quantizer(node)), marked)
