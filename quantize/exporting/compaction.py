"""Removes from an export what no runtime needs. On a small model, that is more than the weights."""

from collections.abc import Container

import onnx_ir as ir

from quantize.graph.qdq import is_qdq_op, level_type
from rewrites.builder import Names
from rewrites.editing import prune
from rewrites.layers import WEIGHTED_OPS
from rewrites.values import array_of, constant_of, optional_input

_SHORT_OPS = {"QuantizeLinear": "q", "DequantizeLinear": "dq"}
# PyTorch notes the source lines of each node, which may be half of a file.
_EXPORTERS_NOTES = ("pkg.torch.", "pkg.onnxscript.", "namespace")


def compact(model: ir.Model, given_names: Container[str]) -> None:
    """The nodes and tensors in `given_names`, the layers, and the weights with their scales keep their names."""
    _drop_zero_points_of_biases(model.graph)
    _shorten_names(model.graph, given_names)
    for node in model.graph.all_nodes():
        for notes in (node.metadata_props, *(x.metadata_props for x in (*node.inputs, *node.outputs) if x)):
            for key in [key for key in notes if key.startswith(_EXPORTERS_NOTES)]:
                del notes[key]
        for value in (y for y in node.outputs if not y.is_graph_output()):
            value.shape = None
            # A runtime cannot infer the types of every operator of another domain.
            value.type = value.type if node.domain else None


def _drop_zero_points_of_biases(graph: ir.Graph) -> None:
    """They are always 0. Those of weights stay, as onnxruntime's option for wide sums needs one for each weight."""
    for node in graph.all_nodes():
        if is_qdq_op(node, "DequantizeLinear") and level_type(node) == ir.DataType.INT32:
            zero_point = constant_of(optional_input(node, 2))
            if zero_point is not None and not zero_point.any():
                node.resize_inputs(2)
    prune(graph)


def _shorten_names(graph: ir.Graph, given: Container[str]) -> None:
    names = Names(graph)

    def shorten(named: ir.Node | ir.Value, stem: str) -> None:
        is_interface = isinstance(named, ir.Value) and named.is_graph_output() and named.graph is graph
        if named.name and named.name not in given and not is_interface:
            named.name = names.fresh(stem)

    for node in graph.all_nodes():
        if node.op_type not in WEIGHTED_OPS:
            shorten(node, _SHORT_OPS.get(node.op_type, node.op_type.lower()))
        for y in node.outputs:
            shorten(y, "t")
    for value in list(graph.initializers.values()):
        is_zero_point = all(is_qdq_op(node, *_SHORT_OPS) and index == 2 for node, index in value.uses())
        if is_zero_point or array_of(value).size == 1:
            shorten(value, "c")
