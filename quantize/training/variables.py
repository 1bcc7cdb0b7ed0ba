"""The graph that training differentiates, and the learning rate of each of its variables."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantize.data import Batch
from quantize.graph.merged import first_step_of
from quantize.graph.modes import freeze_ranges, has_training_only_parts
from quantize.graph.quantizer import Quantizer, quantizers_in
from quantize.graph.record import Record, editing_record
from quantize.graph.weight_ranges import refresh_weight_ranges
from quantize.operators.grid import NUMPY
from quantize.optim.gains import add_gain, over_weight, scalable_weights, with_gains_applied
from quantize.optim.units import Unit, units_of
from quantize.runtime.backend import Backend
from rewrites.builder import Builder
from rewrites.values import Array, array_of, assign, name_of


@dataclass(frozen=True)
class Trainable:
    model: ir.Model
    units: dict[str, Unit]


def trainable_copy(
    model: ir.Model, frozen: Collection[str], probes: Sequence[Batch], backend: Backend, follows_float: bool
) -> Trainable:
    """Return a copy that computes the same, in which gains take the place of the weights' learned ranges."""
    copy = first_step_of(model).clone()
    units = {name: unit for name, unit in units_of(copy, probes, backend).items() if name not in frozen}
    op, corrected = Builder(copy.graph, "gain"), Record.of(copy.graph).originals
    if corrected and follows_float and not has_training_only_parts(copy.graph):
        # A moving average would shrink these ranges to those of a usual batch, and clip what calibration kept.
        activations = (q for q in quantizers_in(copy.graph) if not q.is_weight and q.is_observed)
        freeze_ranges(copy.graph, [q for q in activations if q.grid.rounding != "tensorflow"])
    for quantizer in list(scalable_weights(copy.graph)):
        if quantizer.source.name in corrected:
            _centre(quantizer)
        low, high = map(name_of, quantizer.range_variables)
        if low in units:
            del units[low], units[high]
            units[name_of(add_gain(op, quantizer))] = Unit("gain", np.ones(()))
    copy.graph.sort()
    return Trainable(copy, units)


def _centre(quantizer: Quantizer) -> None:
    """Put each weight on its level, so that it takes a steady gradient to change that, and not just noise.

    The levels that calibration chose cancel each other's errors. One random change adds a whole step of error.
    """
    low, high = (over_weight(quantizer, end) for end in quantizer.stored_range())
    assign(quantizer.source, quantizer.grid.fake_quantize(NUMPY, array_of(quantizer.source), low, high))


def write_state(model: ir.Model, state: dict[str, Array]) -> None:
    """Write the variables into the graph, which keeps the original float values for the teacher."""
    graph, op = model.graph, Builder(model.graph)
    with editing_record(graph) as record:
        ranges = {name_of(v) for quantizer in quantizers_in(graph) for v in quantizer.variables.values()}
        for name, array in with_gains_applied(model, state).items():
            if name not in ranges and array.dtype.kind == "f":
                record.keep_original(op, graph.initializers[name])
            assign(graph.initializers[name], array)
    refresh_weight_ranges(model)
