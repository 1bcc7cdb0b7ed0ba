"""A bias has no quantizer: standard ops round it to the scale of the layer's input times that of its weight."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from quantize.graph.quantizer import Quantizer
from quantize.operators.grid import WIDE_BITS
from rewrites.autodiff import mark_straight_through
from rewrites.builder import Builder
from rewrites.values import input_of, producer_of

_MARK = "onnx_qat.rounded_bias"
# Half of int32 for the bias leaves the other half for the sum of products.
LARGEST_BIAS_LEVEL = 2.0**30
_SMALLEST_SCALE = 2.0**-100


@dataclass(frozen=True)
class RoundedBias:
    """rounded = Round(bias / scale) * scale"""

    bias: ir.Value
    scale: ir.Value
    rounded: ir.Value


def round_bias(
    op: Builder, bias: ir.Value, x: Quantizer, weight: Quantizer, may_widen: bool = False
) -> ir.Value:
    """Round the bias, and give the weight's range a floor that keeps the bias's integers within int32."""
    size = op.Abs(bias) if weight.axis is not None else op.reduce("ReduceMax", op.Abs(bias))
    largest_level = LARGEST_BIAS_LEVEL / (1 << (WIDE_BITS - x.grid.num_bits) if may_widen else 1)
    least_range = op.Mul(
        op.Max(size, _SMALLEST_SCALE * LARGEST_BIAS_LEVEL), weight.grid.levels[1] / largest_level
    )
    # This step's input scale may depend on the weight, if an earlier layer shares it. The stored scale does not.
    floor = op.Div(least_range, x.scale(op, stored=True))
    weight.set_floor(floor if weight.floor is None else op.Max(weight.floor, floor))
    return round_to_scale(op, bias, op.Mul(x.scale(op), weight.scale(op)))


def round_to_scale(op: Builder, bias: ir.Value, scale: ir.Value) -> ir.Value:
    rounding = op.node("Round", op.Div(bias, scale))
    mark_straight_through(rounding)
    product = op.node("Mul", rounding.outputs[0], scale)
    product.metadata_props[_MARK] = "1"
    return product.outputs[0]


def rounded_biases(graph: ir.Graph) -> Iterator[RoundedBias]:
    for node in graph:
        if _MARK in node.metadata_props:
            division = producer_of(input_of(producer_of(input_of(node, 0)), 0))
            yield RoundedBias(input_of(division, 0), input_of(node, 1), node.outputs[0])
