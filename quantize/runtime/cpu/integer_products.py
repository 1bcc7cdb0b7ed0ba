"""Multiplies in integers where both operands of a product lie on grids, which is twice as fast on AVX2.

    (FixedQuantize(x) * rows) @ DequantizeLinear(levels, scale)

That is a layer with dynamic activations and frozen levels. The gradients must exist already, as integers have none.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from quantize.operators.grid import NUMPY, Grid
from quantize.operators.op_types import FIXED
from rewrites.builder import DOMAIN, Builder
from rewrites.editing import replace_value
from rewrites.layers import BIAS
from rewrites.products import transposes_matrix
from rewrites.values import Array, array_of, attribute, input_of, is_op, optional_input, rank_of

# On x86 without VNNI, larger levels could saturate the kernel's sums.
_LARGEST_LEVEL = 64


def multiply_in_integers(op: Builder, forward: Iterable[ir.Node]) -> None:
    """Let the readers of each such product read an integer one. Prune the graph afterwards."""
    modified = False
    for node in filter(_is_plain_product, forward):
        scaled, stored = _scaled_rows(input_of(node, 0)), _stored_levels(node)
        if scaled is None or stored is None:
            continue
        (quantizer, rows), (levels, weight_scale) = scaled, stored
        grid = Grid.of(quantizer)
        low, high = (np.float32(attribute(quantizer, end)) for end in ("min", "max"))
        scale = grid.scale(NUMPY, low, high)
        # The fast kernels take unsigned inputs, so the levels are counted from the lowest.
        zero_point = op.constant(np.uint8(grid.zero_point(NUMPY, low, scale) - grid.levels[0]))
        x = op.QuantizeLinear(quantizer.outputs[0], op.constant(np.float32(scale)), zero_point)
        sums = op.MatMulInteger(x, op.initializer("levels", np.ascontiguousarray(levels)), zero_point)
        factors = op.Mul(rows, op.Mul(weight_scale, float(scale)))
        replace_value(op, node.outputs[0], op.Mul(op.Cast(sums, to=ir.DataType.FLOAT), factors))
        modified = True
    if modified:
        op.graph.sort()


def _is_plain_product(node: ir.Node) -> bool:
    is_plain = not attribute(node, "transA") and attribute(node, "alpha", 1.0) == 1
    return is_op(node, "Gemm", "MatMul") and is_plain and optional_input(node, BIAS) is None


def _scaled_rows(x: ir.Value) -> tuple[ir.Node, ir.Value] | None:
    """Return the quantizer and the factors, if x is bytes times one factor for each row."""
    product = x.producer()
    if product is None or not is_op(product, "Mul") or x.dtype != ir.DataType.FLOAT:
        return None
    quantizer, rows = input_of(product, 0).producer(), input_of(product, 1)
    if quantizer is None or (quantizer.domain, quantizer.op_type) != (DOMAIN, FIXED):
        return None
    grid = Grid.of(quantizer)
    has_bytes = grid.rounding == "onnx" and grid.num_bits <= 8
    return (quantizer, rows) if has_bytes and rows.shape and rows.shape[-1] == 1 else None


def _stored_levels(product: ir.Node) -> tuple[Array, ir.Value] | None:
    """Return the weight's levels as [inputs, outputs], and their one scale."""
    node, is_transposed = input_of(product, 1).producer(), bool(attribute(product, "transB"))
    if node is not None and transposes_matrix(node):
        node, is_transposed = input_of(node, 0).producer(), not is_transposed
    if node is None or not is_op(node, "DequantizeLinear") or optional_input(node, 2) is not None:
        return None
    stored, scale = input_of(node, 0), input_of(node, 1)
    is_constant = stored.is_initializer() and not stored.is_graph_input()
    if not is_constant or stored.dtype != ir.DataType.INT8 or rank_of(stored) != 2 or rank_of(scale) != 0:
        return None
    levels = array_of(stored)
    if levels.min(initial=0) < -_LARGEST_LEVEL or levels.max(initial=0) > _LARGEST_LEVEL:
        return None
    return levels.T if is_transposed else levels, scale
