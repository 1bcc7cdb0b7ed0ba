"""Compute in float32, which the quantizers and the integer kernels take. The interface keeps its types."""

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.editing import hand_over_output
from rewrites.layers import LINEAR_OPS, RECURRENT_OPS
from rewrites.values import array_of, assign, input_of, is_float, is_op

_FLOAT = ir.DataType.FLOAT
# These keys of metadata mark a graph whose layers had float16 weights, and its nodes that computed in float32 even so.
WAS_FLOAT16, WAS_FLOAT32 = "onnx_qat.was_float16", "onnx_qat.was_float32"


def widen_floats(model: ir.Model) -> None:
    graph = model.graph
    replaced = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
    # Unless a layer has double weights, a double is there for its precision and is kept.
    if any(is_op(node, *LINEAR_OPS) and input_of(node, 1).dtype == ir.DataType.DOUBLE for node in graph):
        replaced.add(ir.DataType.DOUBLE)
    _mark_half_precision(graph)
    outputs = {value: value.dtype for value in graph.outputs if value.dtype in replaced}
    for value in graph.initializers.values():
        if value.dtype in replaced and not value.is_graph_input():
            assign(value, array_of(value).astype(np.float32))
    for node in graph.all_nodes():
        _widen_attributes(node, replaced)
    inner = [value for node in graph.all_nodes() for value in node.outputs]
    for value in (*inner, *(value for body in graph.subgraphs() for value in body.inputs)):
        if value.dtype in replaced:
            value.type = ir.TensorType(_FLOAT)
    _cast_at_interface(graph, replaced, outputs)


def _mark_half_precision(graph: ir.Graph) -> None:
    layers = (node for node in graph.all_nodes() if is_op(node, *LINEAR_OPS, *RECURRENT_OPS))
    if any(input_of(node, 1).dtype == ir.DataType.FLOAT16 for node in layers):
        graph.metadata_props[WAS_FLOAT16] = "1"
        for node in graph:
            floats = list(filter(is_float, node.outputs)) or [x for x in node.inputs[:1] if x is not None]
            if floats and floats[0].dtype == _FLOAT:
                node.metadata_props[WAS_FLOAT32] = "1"


def _widen_attributes(node: ir.Node, replaced: set[ir.DataType]) -> None:
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in replaced:
            node.attributes[name] = ir.AttrTensor(name, ir.tensor(attribute.value.numpy().astype(np.float32)))
        elif name in ("to", "dtype", "output_dtype") and attribute.value in replaced:
            node.attributes[name] = ir.AttrInt64(name, _FLOAT)


def _cast_at_interface(
    graph: ir.Graph, replaced: set[ir.DataType], outputs: dict[ir.Value, ir.DataType]
) -> None:
    inputs = [value for value in graph.inputs if value.dtype in replaced]
    if not inputs and not outputs:
        return
    op = Builder(graph, "float32")
    for value in inputs:
        readers = tuple(value.uses())
        widened = op.Cast(value, to=_FLOAT)
        for reader, index in readers:
            reader.replace_input_with(index, widened)
    for value, dtype in outputs.items():
        if not value.is_graph_input():
            narrowed = op.Cast(value, to=dtype)
            hand_over_output(op, value, narrowed)
            narrowed.dtype = dtype
    graph.sort()
