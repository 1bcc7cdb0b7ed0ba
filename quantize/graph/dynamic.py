"""Dynamic quantization: each row of a matrix product's input gets its own scale at run time.

    largest = max(|x|) along the last axis
    y = FixedQuantize(x / largest) * largest

A scale for each row keeps one large token from costing the others precision, and keeps a sample's result
independent of its batch. The export moves the last Mul behind the product, whose kernel then reads integers.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from quantize.graph.dataflow import readers_of_weight
from quantize.graph.quantizer import add_fixed_quantizer, quantizers_in
from quantize.operators.grid import NUMPY, Grid
from rewrites.autodiff import stop_gradient
from rewrites.builder import Builder
from rewrites.values import Array, attribute, input_of, is_op, producer_of

# Node metadata of the last Mul.
_MARK = "onnx_qat.row_scale"
# A row of zeros must not be divided by 0.
_SMALLEST_SCALE = 2.0**-60


def _unit_range(grid: Grid) -> tuple[float, float]:
    """Return a range that holds -1, 0 and 1 exactly."""
    half = 1 << (grid.num_bits - 1)
    return -1.0 if grid.signed else -half / (half - 1), 1.0


def add_dynamic_quantizer(op: Builder, x: ir.Value, grid: Grid, name: str) -> ir.Value:
    """Return x with each row quantized to its own largest magnitude."""
    with op.scope(name):
        largest = op.Max(op.reduce("ReduceMax", op.Abs(x), [-1], keepdims=True), _SMALLEST_SCALE)
        # Its gradient would be only the rounding's noise, which takes many passes over x to find.
        stop_gradient(producer_of(largest))
        quantizer = add_fixed_quantizer(op, op.Div(x, largest), grid, *_unit_range(grid), name)
        product = op.node("Mul", quantizer.y, largest)
    product.metadata_props[_MARK] = "1"
    return product.outputs[0]


def round_inputs_of_blocks(op: Builder) -> None:
    """Round the input of each product with blocks as MatMulNBits does: to 8 bits, with a scale for each block."""
    rounded: dict[tuple[ir.Value, int], ir.Value] = {}
    for blocks in [blocks for quantizer in quantizers_in(op.graph) if (blocks := quantizer.blocks)]:
        for node in readers_of_weight(blocks.joined):
            is_product = is_op(node, "Gemm", "MatMul") and not attribute(node, "transA")
            if not is_product or node.graph is not op.graph or blocks.inputs % blocks.size:
                continue
            if (key := (input_of(node, 0), blocks.size)) not in rounded:
                rows = op.Reshape(key[0], [-1, blocks.size])
                rows = add_dynamic_quantizer(
                    op, rows, Grid(8, True, True, "onnx"), f"{node.name}/block_quant"
                )
                rounded[key] = op.Reshape(rows, op.Shape(key[0]))
            node.replace_input_with(0, rounded[key])
    op.graph.sort()


def quantize_rows(x: Array, grid: Grid) -> Array:
    """Compute in NumPy what `add_dynamic_quantizer` adds to a graph."""
    largest = np.maximum(np.abs(x).max(axis=-1, keepdims=True, initial=0), np.float32(_SMALLEST_SCALE))
    low, high = map(np.float32, _unit_range(grid))
    rounded: Array = grid.fake_quantize(NUMPY, x / largest, low, high) * largest
    return rounded


def row_scalings(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield the last Mul of each dynamic quantizer. It reads the quantizer's output and the rows' scales."""
    return (node for node in graph if _MARK in node.metadata_props)
