"""The eval graph: a training graph that updates nothing, and computes what its export will."""

from typing import Protocol

import numpy as np
import onnx_ir as ir

from quantize.graph.dataflow import after_clamps, quantizer_behind
from quantize.graph.modes import leave_training
from quantize.graph.quantizer import Quantizer, is_quantizer, quantizers_in
from quantize.graph.record import editing_record
from quantize.graph.weight_ranges import refresh_weight_ranges
from quantize.operators.grid import NUMPY, WIDE_BITS
from rewrites.layers import LINEAR_OPS
from rewrites.topology import only_reader
from rewrites.values import input_of, is_op


class ScaleLimits(Protocol):
    """What a target demands of the scales."""

    @property
    def narrowest_range(self) -> float: ...

    @property
    def multiplier_bits(self) -> int | None: ...


def make_eval_graph(model: ir.Model, target: ScaleLimits) -> None:
    """Turn a training graph into its eval graph, in place."""
    graph = model.graph
    refresh_weight_ranges(model)
    _widen_ranges(graph, target.narrowest_range)
    with editing_record(graph) as record:
        record.originals.clear()
    leave_training(graph)
    if target.multiplier_bits is not None:
        _round_multipliers(graph, target.multiplier_bits)


def _widen_ranges(graph: ir.Graph, narrowest: float) -> None:
    for quantizer in quantizers_in(graph) if narrowest else ():
        low, high = quantizer.stored_range()
        # The margin keeps the range wide enough after its scale is rounded to float32.
        width = np.float32(narrowest * 1.001)
        if quantizer.is_fixed or not quantizer.has_seen_data:
            continue
        narrow = high - low < width
        if narrow.any():
            ends = (-width / 2, width / 2) if quantizer.grid.signed else (low, low + width)
            quantizer.set_range(np.where(narrow, ends[0], low), np.where(narrow, ends[1], high))


def _round_multipliers(graph: ir.Graph, bits: int) -> None:
    """Move the weights' scales so that each multiplier, input scale * weight scale / output scale, has these bits.

    The HTP keeps no more, and applies the multiplier to the output's zero point too. With 16-bit activations each
    channel would be off by up to 16 steps, which a transformer's largest channel makes ruinous for the others.
    """
    for layer in (node for node in graph if is_op(node, *LINEAR_OPS)):
        x, weight = (quantizer_behind(input_of(layer, index)) for index in (0, 1))
        reader = only_reader(after_clamps(layer.outputs[0]))
        if x is None or weight is None or reader is None or not is_quantizer(reader):
            continue
        y, is_own = Quantizer(reader), weight.is_weight and not (weight.is_fixed or weight.imported)
        if (
            not is_own
            or WIDE_BITS not in (x.grid.num_bits, y.grid.num_bits)
            or (x.axis, y.axis) != (None, None)
        ):
            continue
        of_x, of_weight, of_y = (each.grid.scale(NUMPY, *each.stored_range()) for each in (x, weight, y))
        mantissa, _ = np.frexp(np.float64(of_x) * of_weight / of_y)
        factor = np.rint(mantissa * 2**bits) / 2**bits / mantissa
        weight.set_range(*(end * factor for end in weight.stored_range()))
