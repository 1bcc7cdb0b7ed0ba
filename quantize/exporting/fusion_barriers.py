"""Fusion barriers: nodes that change no value, but keep a runtime from a fusion that is slower or wrong."""

import numpy as np
import onnx_ir as ir

from quantize.graph.dataflow import must_not_fuse, only_moves_values, origin_of
from quantize.graph.qdq import BYTES, level_type
from rewrites.builder import Builder
from rewrites.editing import hand_over_output, replace_uses
from rewrites.layers import LINEAR_OPS
from rewrites.topology import downstream, only_reader, value_flow
from rewrites.values import attribute, constant_of, input_of, is_op, rank_of

_LOWEST = float(np.finfo(np.float32).min)
_NORMALIZING_OPS = ("Sub", "Div", "Mul")


def should_stay_float(node: ir.Node) -> bool:
    return must_not_fuse(node) or (is_op(node, *LINEAR_OPS) and constant_of(node.inputs[1]) is not None)


def keep_float(op: Builder, node: ir.Node) -> None:
    """Put a barrier before a float node, which onnxruntime would otherwise quantize between DQ and Q."""
    x = input_of(node, 0)
    if is_op(origin_of(x), "DequantizeLinear"):
        with op.scope(f"{node.name}/keep_float"):
            node.replace_input_with(0, op.Sum(x))


def products_at_risk(graph: ir.Graph) -> set[ir.Node]:
    """Return each Gemm, and each MatMul that onnxruntime could turn into one. Call while the shapes are known."""
    all_static = all(x.shape is not None and x.shape.is_static() for x in graph.inputs)

    def becomes_gemm(x: ir.Value) -> bool:
        return all_static or rank_of(x) == 2 or (x.shape is not None and x.shape.is_static())

    return {
        node
        for node in graph
        if is_op(node, "Gemm") or (is_op(node, "MatMul") and becomes_gemm(input_of(node, 0)))
    }


def keep_integer(op: Builder, product: ir.Node) -> None:
    """Put a barrier after a product with a float result. MatMul + Add and Gemm + Relu would fuse to a float Gemm."""
    y = product.outputs[0]
    reader = only_reader(y)
    if reader is None or not is_op(input_of(product, 1).producer(), "DequantizeLinear"):
        return
    result = reader.outputs[0]
    on_bytes = all(_comes_from_bytes(input_of(product, index)) for index in (0, 1))
    if is_op(product, "Gemm"):
        fuses = is_op(reader, "Relu", "Clip") and not result.is_graph_output()
    else:
        # Before a QuantizeLinear, onnxruntime rounds a constant addend itself and has an integer Gemm.
        has_bias = any(constant_of(x) is not None for x in reader.inputs)
        is_rounded = on_bytes and has_bias and is_op(only_reader(result), "QuantizeLinear")
        fuses = is_op(reader, "Add") and not is_rounded
    if fuses:
        uses = tuple(y.uses())
        with op.scope(f"{product.name}/keep_integer"):
            replace_uses(uses, op.Sum(y))


def keep_blocks_fused(op: Builder, product: ir.Node) -> None:
    """Put a barrier before a Relu or Clip. Otherwise onnxruntime dequantizes the whole weight in every run."""
    y = product.outputs[0]
    if is_op(only_reader(y), "Relu", "Clip"):
        uses = tuple(y.uses())
        with op.beside(product) as inner:
            replace_uses(uses, inner.Sum(y))


def _comes_from_bytes(x: ir.Value) -> bool:
    node = x.producer()
    return node is not None and is_op(node, "DequantizeLinear") and level_type(node) in BYTES


def isolate_reductions(op: Builder) -> None:
    """OpenVINO 2026.5 gives wrong results if it moves a layer's scales past a Reduce, or fuses what follows into it.

    It does neither across a Max. Normalizations keep their patterns, which it has kernels for.
    """
    graph = op.graph
    flow = value_flow(graph, _adjusts_one_value)
    for node in [node for node in graph if node.op_type.startswith("Reduce") and not node.domain]:
        x, y = input_of(node, 0), node.outputs[0]
        readers = (reader for value in downstream(flow, [y]) for reader in value.consumers())
        normalizes = any(is_op(each, *_NORMALIZING_OPS) and not _adjusts_one_value(each) for each in readers)
        if x.dtype == ir.DataType.FLOAT and not (normalizes and attribute(node, "keepdims", 1)):
            with op.scope(f"{node.name}/isolate"):
                lowest, uses = op.constant(_LOWEST), tuple(y.uses())
                node.replace_input_with(0, op.Max(x, lowest))
                replace_uses(uses, result := op.Max(y, lowest))
                if y.is_graph_output():
                    hand_over_output(op, y, result)


def isolate_gru_weights(op: Builder) -> None:
    """TensorRT-RTX 1.7 builds no engine if a GRU reads a DequantizeLinear of int8 directly."""
    for node in [node for node in op.graph.all_nodes() if is_op(node, "GRU")]:
        for index in (1, 2):
            if _comes_from_bytes(weight := input_of(node, index)):
                with op.beside(node) as inner:
                    node.replace_input_with(index, inner.Max(weight, _LOWEST))


def _adjusts_one_value(node: ir.Node) -> bool:
    computed = [x for x in node.inputs if x is not None and constant_of(x) is None]
    elementwise = is_op(node, *_NORMALIZING_OPS, "Add", "Sqrt", "Reciprocal", "Pow", "Clip", "Max")
    return only_moves_values(node) or (elementwise and len(computed) == 1)
