"""Spells what an older onnxruntime lacks in operators that it has. The numbers stay the same."""

import numpy as np
import onnx_ir as ir

from quantize.graph.qdq import ONNXRUNTIME_DOMAIN, level_type
from quantize.targets.releases import BLOCKS_RELEASE, NIBBLE_CAST_RELEASE, WIDE_TYPES_RELEASE
from rewrites.builder import Builder
from rewrites.editing import prune, replace_node
from rewrites.layers import BIAS
from rewrites.passes.nibbles import NIBBLE_TYPES, as_bytes, pack_pairs
from rewrites.values import Array, array_of, attribute, input_of, is_op, optional_input


def fit_to_release(model: ir.Model, release: int) -> None:
    op = Builder(model.graph)
    if release < BLOCKS_RELEASE:
        for node in list(model.graph.all_nodes()):
            if is_op(node, "DequantizeLinear") and attribute(node, "block_size"):
                _replace_blocks(op, node)
    if release < NIBBLE_CAST_RELEASE:
        _replace_nibble_casts(op)
    for node in model.graph.all_nodes() if release < WIDE_TYPES_RELEASE else ():
        if is_op(node, "QuantizeLinear", "DequantizeLinear") and level_type(node).bitwidth == 16:
            node.domain = ONNXRUNTIME_DOMAIN
            model.opset_imports[ONNXRUNTIME_DOMAIN] = 1
    for graph in (*model.graph.subgraphs(), model.graph):
        prune(graph)
    model.graph.sort()


def _replace_nibble_casts(op: Builder) -> None:
    for stored in [x for x in op.graph.initializers.values() if x.dtype in NIBBLE_TYPES]:
        if casts := [node for node in stored.consumers() if is_op(node, "Cast")]:
            with op.scope(stored.name or ""):
                widened = as_bytes(op, stored)
            for cast in casts:
                cast.replace_input_with(0, widened)
                if attribute(cast, "to") == widened.dtype:
                    cast.outputs[0].replace_all_uses_with(widened)


def _stored(value: ir.Value) -> ir.Value:
    """A body reads the operands of its blocks through a Transpose that moves nothing."""
    copy = value.producer()
    return value if copy is None else input_of(copy, 0)


def _replace_blocks(op: Builder, dequantize: ir.Node) -> None:
    """Products of 4 bits become MatMulNBits. For any other reader, the weight turns into floats at load."""
    operands = [_stored(x) for x in dequantize.inputs if x is not None]
    axis, size = attribute(dequantize, "axis"), attribute(dequantize, "block_size")
    if operands[0].dtype in NIBBLE_TYPES and axis == 0:
        for node, index in tuple(dequantize.outputs[0].uses()):
            if is_op(node, "Gemm", "MatMul") and index == 1 and _has_defaults(node):
                with op.beside(node) as inner:
                    _replace_product(op, inner, node, operands, size)
    with op.scope(operands[0].name or ""):
        levels, scale, *zero_points = (op.Cast(x, to=ir.DataType.FLOAT) for x in operands)
        owners = op.constant(np.arange(array_of(operands[0]).shape[axis], dtype=np.int32) // size)
        for zero_point in zero_points:
            levels = op.Sub(levels, op.Gather(zero_point, owners, axis=axis))
        replace_node(op, dequantize, [op.Mul(levels, op.Gather(scale, owners, axis=axis))])


def _has_defaults(product: ir.Node) -> bool:
    defaults = {"transA": 0, "transB": 0, "alpha": 1.0, "beta": 1.0}
    return all(attribute(product, name, default) == default for name, default in defaults.items())


def _replace_product(
    op: Builder, inner: Builder, product: ir.Node, operands: list[ir.Value], size: int
) -> None:
    """MatMulNBits holds each column in whole blocks of unsigned levels, whose zero point is 8 unless it is given."""
    levels, scale, *zero_points = map(array_of, operands)
    (rows, columns), offset = levels.shape, 8 * (operands[0].dtype == ir.DataType.INT4)

    def packed(array: Array, multiple: int) -> Array:
        codes = (array.astype(np.int8).T + offset).astype(np.uint8)
        return pack_pairs(np.pad(codes, [(0, 0), (0, -len(array) % multiple)]))

    arrays = [packed(levels, size).reshape(columns, -1, size // 2), scale.T.ravel()]
    arrays += [packed(each, 2).ravel() for each in zero_points]
    # onnxruntime prepares only the initializers of the graph that holds the node.
    stored = [inner.initializer(f"{operands[0].name}/blocks", array) for array in arrays]
    op.graph.opset_imports[ONNXRUNTIME_DOMAIN] = 1
    sizes = {"K": rows, "N": columns, "bits": 4, "block_size": size}
    fused = inner.foreign(ONNXRUNTIME_DOMAIN, "MatMulNBits", product.inputs[0], *stored, outputs=1, **sizes)
    y, bias = fused.outputs[0], optional_input(product, BIAS)
    y.type = ir.TensorType(ir.DataType.FLOAT)
    replace_node(inner, product, [y if bias is None else inner.Add(y, bias)])
    fused.name = product.name
