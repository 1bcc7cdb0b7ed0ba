"""Statistics of the float model's activations, in memory that does not grow with the samples."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantize.calibration.source import Source
from quantize.graph.modes import float_model
from quantize.graph.quantizer import DEFAULT_EMA_DECAY, Quantizer
from quantize.operators.channels import Channels
from rewrites.builder import Builder
from rewrites.errors import QuantizeError
from rewrites.values import Array, name_of, rank_of

Extremes = tuple[Array, Array]
# Maps the quantizer of an x that only Relu(x + y) reads to y. Any x below -y gives 0, so its range can end there.
Partners = Mapping[Quantizer, ir.Value]

BINS = 2048
_GUMBEL_SCALE_PER_DEVIATION = math.sqrt(6) / math.pi


class Figures(NamedTuple):
    """One batch's extremes and mean square, for a tensor or for each of its channels."""

    low: Array
    high: Array
    power: Array
    # It lies above `low` where a partner makes the lowest values irrelevant.
    relevant_low: Array


@dataclass(frozen=True)
class Survey:
    """The figures of each batch of these samples, which need not run again."""

    indices: frozenset[int] = frozenset()
    batches: Sequence[Mapping[Quantizer, Figures]] = ()


NO_SURVEY = Survey()


class RangeObserver:
    """Observes the range of one tensor, or of each of its channels."""

    def __init__(self) -> None:
        self.low, self.high = np.array(np.inf, np.float32), np.array(-np.inf, np.float32)
        self._batches, self._weight = 0, 0.0
        # These are moving averages over the batches of the two ends, of their squares, and of the mean square.
        self._averages: list[Array] = [np.zeros(())] * 5

    def update(self, low: Array, high: Array, power: Array) -> None:
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        self._batches, self._weight = self._batches + 1, self._weight * DEFAULT_EMA_DECAY + 1
        ends = low.astype(np.float64), high.astype(np.float64)
        figures = (*ends, *map(np.square, ends), power)
        share = 1 / self._weight
        self._averages = [
            old * (1 - share) + new * share for old, new in zip(self._averages, figures, strict=True)
        ]

    @property
    def power(self) -> Array:
        return self._averages[4]

    @property
    def usual_range(self) -> Extremes:
        return self._averages[0], self._averages[1]

    def expected_range(self, batches: int) -> Extremes:
        """Extrapolate the range to this many batches, assuming that their extremes follow a Gumbel distribution."""
        reach = _GUMBEL_SCALE_PER_DEVIATION * max(math.log(batches / self._batches), 0)
        means, squares = self._averages[:2], self._averages[2:4]
        below, above = (np.sqrt(np.maximum(s - np.square(m), 0)) for m, s in zip(means, squares, strict=True))
        return self.low - reach * below, self.high + reach * above


@dataclass(frozen=True)
class Histogram:
    """Equal bins from `low` to `high`. Zeros are not counted: every grid holds 0 exactly."""

    counts: Array
    low: float
    high: float

    @property
    def edges(self) -> Array:
        return np.linspace(self.low, self.high, len(self.counts) + 1, dtype=np.float32)

    @property
    def centres(self) -> Array:
        centres: Array = self.edges[:-1] / 2 + self.edges[1:] / 2
        return centres


def _probe(
    model: ir.Model, quantizers: list[Quantizer], partners: Partners
) -> tuple[ir.Model, Builder, dict[Quantizer, tuple[ir.Value, ir.Value]]]:
    """Return the float model, a builder on it, and each quantizer's input: whole, and as far as it is relevant."""
    measured = [*(q.x for q in quantizers), *partners.values()]
    probe = float_model(model, original=False, outputs=list(map(name_of, measured)))
    op, outputs = Builder(probe.graph, "measure"), list(probe.graph.outputs)
    tensors = {quantizer: (x, x) for quantizer, x in zip(quantizers, outputs, strict=False)}
    for quantizer, y in zip(partners, outputs[len(quantizers) :], strict=True):
        if quantizer in tensors:
            x = tensors[quantizer][0]
            tensors[quantizer] = x, op.Max(x, op.Neg(op.Relu(y)))
    return probe, op, tensors


class RangeProbe:
    """Measures each quantizer's input in the float model: per tensor, or per channel along the given axis."""

    def __init__(
        self,
        model: ir.Model,
        axes: Mapping[Quantizer, int | None],
        source: Source,
        partners: Partners = MappingProxyType({}),
    ) -> None:
        probe, op, tensors = _probe(model, list(axes), partners)
        figures = {q: _figures(op, *tensors[q], axis) for q, axis in axes.items()}
        self._names = {q: list(map(name_of, values)) for q, values in figures.items()}
        self._program = source.open_probe(probe, [value for values in figures.values() for value in values])

    def batches(self, source: Source, include_zero: bool = True) -> Iterator[dict[Quantizer, Figures]]:
        for results in source.measure(self._program, "Measuring ranges"):
            yield {
                quantizer: _checked(quantizer, [results[name] for name in names], include_zero)
                for quantizer, names in self._names.items()
            }


def _figures(op: Builder, x: ir.Value, relevant: ir.Value, axis: int | None) -> list[ir.Value]:
    def gather(reduction: str, elements: ir.Value) -> ir.Value:
        rank = rank_of(x) or 0
        if axis is not None and rank >= 2:
            # One node, which can also read a channels-last image.
            return op.reduce(reduction, elements, [each for each in range(rank) if each != axis % rank])
        if axis is not None and reduction == "ReduceSumSquare":
            reduction, elements = "ReduceSum", op.Mul(elements, elements)
        return Channels(x, axis).gather(op, reduction, elements)

    least = gather("ReduceMin", x)
    relevant_least = least if relevant is x else gather("ReduceMin", relevant)
    return [least, gather("ReduceMax", x), gather("ReduceSumSquare", x), relevant_least, op.Size(x)]


def _checked(quantizer: Quantizer, figures: list[Array], include_zero: bool) -> Figures:
    low, high, energy, relevant_low, size = figures
    if include_zero or not size:
        low, high, relevant_low = np.minimum(low, 0), np.maximum(high, 0), np.minimum(relevant_low, 0)
    # ReduceMin may skip a NaN; a sum never does.
    if np.isnan(energy).any() or np.isinf(relevant_low).any() or np.isinf(high).any():
        raise QuantizeError(
            f"the float model computes NaN or infinity in '{quantizer.x.name}' on this data; check its scaling"
        )
    return Figures(low, high, energy.astype(np.float64) * energy.size / max(int(size), 1), relevant_low)


def observers_of(
    batches: Iterable[Mapping[Quantizer, Figures]], only_relevant: bool = False
) -> dict[Quantizer, RangeObserver]:
    observers: dict[Quantizer, RangeObserver] = defaultdict(RangeObserver)
    for batch in batches:
        for quantizer, each in batch.items():
            observers[quantizer].update(
                each.relevant_low if only_relevant else each.low, each.high, each.power
            )
    return dict(observers)


def count_histograms(
    model: ir.Model,
    observers: Mapping[Quantizer, RangeObserver],
    source: Source,
    partners: Partners = MappingProxyType({}),
) -> dict[Quantizer, Histogram]:
    if not observers:
        return {}
    probe, op, tensors = _probe(model, list(observers), partners)
    spans = [(float(observer.low), float(observer.high)) for observer in observers.values()]
    like = [ir.val("", ir.DataType.INT64, [BINS])]
    figures = [
        op.custom("Histogram", x, like=like, min=low, max=high, bins=BINS).outputs[0]
        for (_, x), (low, high) in zip(tensors.values(), spans, strict=True)
    ]
    counts = np.zeros((len(spans), BINS), np.int64)
    for results in source.share().measure(source.open_probe(probe, figures), "Counting values"):
        counts += [results[name_of(figure)] for figure in figures]
    source.ranks.add_up(counts)
    return {q: Histogram(row, *span) for q, row, span in zip(observers, counts, spans, strict=True)}
