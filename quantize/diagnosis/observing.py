"""Runs both models and looks at the tensors inside them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantize.calibration.precision.flat_tails import flat_tails
from quantize.data import Batch
from quantize.diagnosis.files import QuantizedFile
from quantize.diagnosis.histograms import LevelHistogram
from quantize.diagnosis.parts import Part
from quantize.diagnosis.rescaling import Rescaling
from quantize.diagnosis.rounding import factor_before
from quantize.diagnosis.stored_tensors import ActivationRounding, stored_of
from quantize.graph.dataflow import after_clamps
from quantize.graph.roles import Roles
from quantize.metrics.comparison import Noise, run_session
from quantize.runtime.backend import Backend
from rewrites.editing import keep_outputs
from rewrites.program import SessionSettings
from rewrites.values import Array, find_values, input_of, is_float, is_op, name_of

_FINISHING_OPS = ("QuantizeLinear", "DequantizeLinear", "Relu", "Clip")


@dataclass(frozen=True)
class _Probe:
    """The tensor of the quantized file that holds a part's result. With a `rounding`, it holds levels."""

    name: str
    rounding: ActivationRounding | None

    def values(self, array: Array) -> Array:
        parameters = None if self.rounding is None else self.rounding.parameters
        return array if parameters is None else parameters.dequantized(array)


def _probe_for(value: ir.Value | None, file: QuantizedFile) -> _Probe | None:
    """Find the result after its rounding, which may replace a Relu. Fetching an earlier tensor would undo a fusion."""
    probe, rounding = None, None
    while value is not None:
        if file.has(value):
            probe = _Probe(name_of(value), rounding)
        readers = [node for node, index in value.uses() if index == 0 and is_op(node, *_FINISHING_OPS)]
        if (
            value.is_graph_output()
            or len(readers) < len(value.uses())
            or len({n.op_type for n in readers}) != 1
        ):
            break
        if is_op(readers[0], "QuantizeLinear", "DequantizeLinear"):
            rounding = ActivationRounding.of(readers[0]) if is_op(readers[0], "QuantizeLinear") else None
        value = readers[0].outputs[0]
    return probe


class Observer:
    """Measures each part's accumulated error, and the histograms of the tensors that it quantizes."""

    def __init__(
        self, model: ir.Model, file: QuantizedFile, parts: list[Part], rescaling: Rescaling, threads: int
    ) -> None:
        self._rescaling, self._roles = rescaling, Roles.of(model.graph)
        self._noise = Noise(self._roles)
        self._ends = {
            part: after_clamps(part.end) for part in parts if part.end.dtype is None or is_float(part.end)
        }
        # A rescaled result has no levels where the function after it is flat, and loses nothing by that.
        self._tails = {
            end: flat_tails(model, end, Backend(threads=1))
            for part, end in self._ends.items()
            if part.twin_layer and part.twin_layer.restoring
        }
        self._probes = {part: probe for part in self._ends if (probe := _probe_for(part.twin_end, file))}
        self._session = file.session(
            SessionSettings(threads=threads).options(), (p.name for p in self._probes.values())
        )
        self._histograms = {part: _activation_histograms(part) for part in parts}
        rounded = (tensor for entries in self._histograms.values() for tensor, _, _ in entries)
        self._tensors = list(dict.fromkeys((*self._ends.values(), *rounded)))
        copy = model.clone()
        inner = [name_of(value) for value in self._tensors if not value.is_graph_input()]
        keep_outputs(copy.graph, find_values(copy.graph, inner))
        self._program = Backend(threads=threads).open(copy)

    def exact(self, batch: Batch) -> dict[ir.Value, Array]:
        """Return the float model's tensors for the batch."""
        found = batch.inputs | self._program.run(batch.inputs)
        return {value: found[name_of(value)] for value in self._tensors}

    def _without_tails(self, tensor: ir.Value, values: Array) -> Array:
        return np.clip(values, *self._tails[tensor]) if tensor in self._tails else values

    def observe(self, batch: Batch) -> None:
        exact = {value: self._without_tails(value, array) for value, array in self.exact(batch).items()}
        got = run_session(self._session, {probe.name for probe in self._probes.values()}, batch)
        for part, probe in self._probes.items():
            wanted, theirs = exact[self._ends[part]], probe.values(got[probe.name])
            if theirs.size == wanted.size:
                theirs = theirs.reshape(wanted.shape) / self._rescaling.of_tensor(
                    self._ends[part], wanted.shape
                )
                theirs = self._without_tails(self._ends[part], theirs)
                self._noise.add(batch, {part.name: wanted}, {part.name: theirs})
        for tensor, rounding, histogram in (
            each for entries in self._histograms.values() for each in entries
        ):
            values = exact[tensor] * factor_before(rounding, tensor, exact[tensor].shape, self._rescaling)
            if rounding.shift is not None:
                values = values + rounding.shift
            real = self._roles.real_positions(batch.inputs, values)
            histogram.add(values if real is None else values[real[..., 0]][None], rounding)

    def sqnr_db(self) -> dict[str, float | None]:
        """Return the SQNR of each part's result, by the part's name."""
        return self._noise.sqnr_db()

    def histograms(self, part: Part) -> list[LevelHistogram]:
        return [
            *_weight_histograms(part, self._rescaling),
            *(histogram for _, _, histogram in self._histograms[part]),
        ]


def _activation_histograms(part: Part) -> list[tuple[ir.Value, ActivationRounding, LevelHistogram]]:
    roundings = {
        (input_of(node, index), rounding.key): rounding
        for (node, index), chain in part.chains.items()
        for rounding in chain
    }
    return [
        (x, rounding, LevelHistogram.of_activation(name_of(x), rounding))
        for (x, _), rounding in roundings.items()
    ]


def _weight_histograms(part: Part, rescaling: Rescaling) -> Iterable[LevelHistogram]:
    if part.layer and part.twin_layer and (stored := part.twin_layer.stored()).scale is not None:
        exact = part.layer.stored().values() * rescaling.weight_factors(part.layer)
        yield LevelHistogram.of_weight(name_of(input_of(part.node, part.layer.weight_index)), stored, exact)
    for index, theirs in part.rounded_constants().items():
        ours, stored = input_of(part.node, index), stored_of(theirs)
        yield LevelHistogram.of_weight(
            name_of(ours), stored, stored_of(ours).values().reshape(stored.levels.shape)
        )
