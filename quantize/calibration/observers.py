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
) -> tuple[ir.Model, Builder, list[ir.Value]]:
    """Return the float model, a builder on it, and the tensor to measure for each quantizer."""
    measured = [*(q.x for q in quantizers), *partners.values()]
    probe = float_model(model, original=False, outputs=list(map(name_of, measured)))
    op, outputs = Builder(probe.graph, "measure"), list(probe.graph.outputs)
    tensors = dict(zip(quantizers, outputs, strict=False))
    for quantizer, y in zip(partners, outputs[len(quantizers) :], strict=True):
        if quantizer in tensors:
            tensors[quantizer] = op.Max(tensors[quantizer], op.Neg(op.Relu(y)))
    return probe, op, list(tensors.values())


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
        figures = {q: _figures(op, x, axes[q]) for q, x in zip(axes, tensors, strict=True)}
        self._names = {q: list(map(name_of, values)) for q, values in figures.items()}
        self._program = source.open_probe(probe, [value for values in figures.values() for value in values])

    def batches(self, source: Source, include_zero: bool = True) -> Iterator[dict[Quantizer, Figures]]:
        for results in source.measure(self._program, "Measuring ranges"):
            yield {
                quantizer: _checked(quantizer, include_zero, *(results[name] for name in names))
                for quantizer, names in self._names.items()
            }


def _checked(
    quantizer: Quantizer, include_zero: bool, least: Array, greatest: Array, energy: Array, size: Array
) -> Figures:
    low, high = np.minimum(least, 0), np.maximum(greatest, 0)
    # ReduceMin may skip a NaN; a sum never does.
    if np.isnan(energy).any() or np.isinf(low).any() or np.isinf(high).any():
        raise QuantizeError(
            f"the float model computes NaN or infinity in '{quantizer.x.name}' on this data; check its scaling"
        )
    if not include_zero and size:
        low, high = least, greatest
    return Figures(low, high, energy.astype(np.float64) * energy.size / max(int(size), 1))


def observers_of(batches: Iterable[Mapping[Quantizer, Figures]]) -> dict[Quantizer, RangeObserver]:
    observers: dict[Quantizer, RangeObserver] = defaultdict(RangeObserver)
    for batch in batches:
        for quantizer, figures in batch.items():
            observers[quantizer].update(*figures)
    return dict(observers)


def _figures(op: Builder, x: ir.Value, axis: int | None) -> list[ir.Value]:
    channels, rank = Channels(x, axis), rank_of(x) or 0
    if axis is not None and rank < 2:
        pairs = ("ReduceMin", x), ("ReduceMax", x), ("ReduceSum", op.Mul(x, x))
        return [*(channels.gather(op, *pair) for pair in pairs), op.Size(x)]
    # One node each, which can also read a channels-last image.
    others = None if axis is None else [each for each in range(rank) if each != axis % rank]
    return [
        *(op.reduce(kind, x, others) for kind in ("ReduceMin", "ReduceMax", "ReduceSumSquare")),
        op.Size(x),
    ]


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
        for x, (low, high) in zip(tensors, spans, strict=True)
    ]
    counts = np.zeros((len(spans), BINS), np.int64)
    for results in source.share().measure(source.open_probe(probe, figures), "Counting values"):
        counts += [results[name_of(figure)] for figure in figures]
    source.ranks.add_up(counts)
    return {q: Histogram(row, *span) for q, row, span in zip(observers, counts, spans, strict=True)}
