"""The eval graph: a training graph that updates nothing, and computes what its export will."""

import numpy as np
import onnx_ir as ir

from quantize.graph.modes import leave_training
from quantize.graph.quantizer import quantizers_in
from quantize.graph.record import editing_record
from quantize.graph.weight_ranges import refresh_weight_ranges


def make_eval_graph(model: ir.Model, narrowest_range: float) -> None:
    """Turn a training graph into its eval graph, in place. Ranges are widened to the target's narrowest."""
    graph = model.graph
    refresh_weight_ranges(model)
    _widen_ranges(graph, narrowest_range)
    with editing_record(graph) as record:
        record.originals.clear()
    leave_training(graph)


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
