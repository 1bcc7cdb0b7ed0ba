"""Writes weights that have a scale for each block. They get no Cast, as runtimes match this exact pattern."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from quantize.exporting.fusion_barriers import keep_blocks_fused
from quantize.exporting.integers import Pairs
from quantize.graph.blocks import Blocks
from quantize.graph.quantizer import Quantizer
from rewrites.editing import replace_uses, replace_value
from rewrites.products import transposes_matrix
from rewrites.values import Array, array_of, attribute, input_of, is_op


def write_blocks(pairs: Pairs, quantizer: Quantizer, blocks: Blocks) -> None:
    op, arrays = pairs.op, _arrays(pairs, quantizer, blocks)
    products, lookups = (
        _products(blocks),
        [node for node in blocks.joined.consumers() if is_op(node, "Gather")],
    )
    # onnxruntime has a kernel for blocks only where a product reads them as [inputs, channels].
    is_turned = blocks.channel_axis == 0 and bool(products)
    if is_turned:
        arrays = {key: np.ascontiguousarray(array.T) for key, array in arrays.items()}
    operands = [op.initializer(f"{blocks.weight.name}/{key}", array) for key, array in arrays.items()]
    axis = 0 if is_turned else 1 - blocks.channel_axis
    restored = op.DequantizeLinear(*operands, axis=axis, block_size=blocks.size)
    for lookup in lookups if blocks.channel_axis == 0 else ():
        if lookup.inputs[0] is blocks.joined and attribute(lookup, "axis", 0) == 0:
            _write_lookup(pairs, lookup, operands, blocks, is_turned)
    for product in products:
        product.attributes.pop("transB", None)
        own = restored
        if product.graph is not op.graph:
            # onnxruntime fuses only initializers of the same body, which it makes by folding these nodes.
            with op.beside(product) as inner:
                copies = (inner.Transpose(each, perm=[0, 1]) for each in operands)
                own = inner.DequantizeLinear(*copies, axis=axis, block_size=blocks.size)
        product.replace_input_with(1, own)
        if pairs.target.conventions.needs_fusion_barriers:
            keep_blocks_fused(op, product)
    for node in filter(transposes_matrix, blocks.joined.consumers()):
        if node.graph is not None and not (node.outputs[0].uses() or node.outputs[0].is_graph_output()):
            node.graph.remove(node, safe=True)
    replace_uses(tuple(blocks.joined.uses()), op.Transpose(restored, perm=[1, 0]) if is_turned else restored)


def _arrays(pairs: Pairs, quantizer: Quantizer, blocks: Blocks) -> dict[str, Array]:
    """Return the operands of DequantizeLinear, with their axes in the weight's order."""
    parameters = pairs.parameters[quantizer]
    levels = parameters.stored(blocks.rows(array_of(blocks.weight)), packed=False)
    scale, zero_point = parameters.scale, parameters.zero_point
    bits, half = parameters.grid.num_bits, 1 << (parameters.grid.num_bits - 1)
    is_centred = bits < 8 and not quantizer.imported and np.isin(zero_point, (half - 1, half)).all()
    if is_centred and pairs.target.conventions.takes_negative_scales:
        # A negative scale mirrors the levels, and kernels are faster without zero points.
        signs = np.where(zero_point == half, 1, -1).astype(np.int8)
        levels = (levels.astype(np.int8) - zero_point.astype(np.int8)[:, None]) * signs[:, None]
        scale, zero_point = scale * signs, np.zeros_like(signs)
    levels = blocks.matrix(levels)
    if bits <= 4:
        levels = levels.astype(ml_dtypes.int4 if levels.dtype == np.int8 else ml_dtypes.uint4)
    arrays = {levels.dtype.name: levels, "scale": blocks.table(scale)}
    # For any other type, onnxruntime may put a zero point of its own in the place of a missing one.
    if zero_point.any() or levels.dtype != ml_dtypes.int4:
        arrays["zero_point"] = blocks.table(zero_point).astype(levels.dtype)
    return arrays


def _products(blocks: Blocks) -> list[ir.Node]:
    """Return the products whose second operand is the weight, directly or transposed, with blocks along its inputs."""
    found = []
    transposes = [node for node in blocks.joined.consumers() if transposes_matrix(node)]
    for value in (blocks.joined, *(node.outputs[0] for node in transposes)):
        for node, index in value.uses():
            is_transposed = bool(attribute(node, "transB")) != (value is not blocks.joined)
            if is_op(node, "Gemm", "MatMul") and index == 1 and is_transposed == (blocks.channel_axis == 0):
                found.append(node)
    return found


def _write_lookup(
    pairs: Pairs, lookup: ir.Node, operands: list[ir.Value], blocks: Blocks, is_turned: bool
) -> None:
    """Dequantize the rows that are looked up. onnxruntime widens and turns the table once, when it loads the file."""
    op, indices = pairs.op, input_of(lookup, 1)
    byte = ir.DataType.INT8 if (operands[0].dtype or ir.DataType.INT8).is_signed() else ir.DataType.UINT8
    tables = [x if x.dtype in (byte, ir.DataType.FLOAT) else op.Cast(x, to=byte) for x in operands]
    tables = [op.Transpose(x, perm=[1, 0]) if is_turned else x for x in tables]
    owners = op.initializer(
        f"{blocks.weight.name}/block", np.arange(blocks.inputs, dtype=np.int32) // blocks.size
    )
    with op.beside(lookup) as inner:
        levels, scale, *zero_points = (inner.Gather(table, indices) for table in tables)
        steps = inner.Cast(levels, to=ir.DataType.FLOAT)
        for zero_point in zero_points:
            steps = inner.Sub(
                steps, inner.Gather(inner.Cast(zero_point, to=ir.DataType.FLOAT), owners, axis=-1)
            )
        replace_value(inner, lookup.outputs[0], inner.Mul(steps, inner.Gather(scale, owners, axis=-1)))
    assert lookup.graph is not None
    lookup.graph.remove(lookup, safe=True)
