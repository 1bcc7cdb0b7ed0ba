"""How close a model's outputs are to the float model's. Calibration, the summary, `compare` and the gate all ask."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import EllipsisType

import numpy as np

from quantize.data import Batch
from quantize.graph.roles import Head, OutputKind, Roles
from quantize.metrics.measures import WORST_ERROR, ChannelMeasure, ClassMeasure, EmbeddingMeasure, Measure
from quantize.metrics.tokens import Perplexities, TokenMeasure
from quantize.metrics.waveforms import WaveformMeasure, is_waveform
from rewrites.layers import MASK_MAGNITUDE
from rewrites.values import Array

# The error that calibration aims to stay under. docs/compare.md says what these mean in agreement and cosine.
TOLERANCES: dict[OutputKind, float] = {
    "classes": 0.003,
    "embedding": 0.011,
    "lengths": 0.0005,
    "tokens": 0.003,
    "values": 0.01,
    "waveform": 0.005,
}
# Beyond this, an output is far from float.
LIMITS: dict[OutputKind, float] = dict.fromkeys(TOLERANCES, 0.05) | {"classes": 0.03}
# A rounded probability may be 0 where the float one is not.
_SMALLEST_PROBABILITY = 1e-7
_MOST_ELEMENTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class OutputError:
    """The error of one output.

    Attributes:
        kind: "classes", "embedding", "lengths", "tokens", "values" or "waveform".
        error: Relative to how much the float output varies: 0 is exact, and a constant output has about 1.
        uncertainty: The standard error of that mean over the samples.
        kl_divergence: For classes and tokens, the mean KL divergence from the float model's predictions, in nats.
        cosine: For an embedding, the mean cosine to the float model's.
    """

    kind: OutputKind
    error: float
    uncertainty: float
    kl_divergence: float | None = None
    cosine: float | None = None

    @property
    def excess(self) -> float:
        """How many times its tolerance the error is at least. One odd sample leaves that as it is."""
        return max(self.error - self.uncertainty, 0) / TOLERANCES[self.kind]

    @property
    def is_close(self) -> bool:
        return self.excess <= 1

    @property
    def is_far(self) -> bool:
        return self.error - self.uncertainty > LIMITS[self.kind]

    def is_clearly_worse_than(self, other: "OutputError") -> bool:
        return not self.is_close and self.error - self.uncertainty > other.error + other.uncertainty


def worst_excess(errors: Mapping[str, OutputError]) -> float:
    return max((each.excess for each in errors.values()), default=0.0)


@dataclass(frozen=True)
class _View:
    """A measure, and the axis of the output that it takes for the channels. None takes all as one channel."""

    measure: Measure
    axis: int | None

    def rows(self, array: Array, per_sample: bool) -> Array:
        """Return the array as [samples, positions, channels]."""
        array = array if per_sample else array[None]
        if self.axis is None:
            return array.reshape(len(array), -1, 1)
        moved = np.moveaxis(array, self.axis, -1)
        return moved.reshape(len(array), -1, moved.shape[-1])

    def weights(self, counted: Array, per_sample: bool) -> Array:
        """Return which positions have any element that counts."""
        return np.asarray(self.rows(counted, per_sample).any(axis=2))

    def unrows(self, rows: Array, shape: tuple[int, ...]) -> Array:
        """Undo `rows`, for an array of that shape."""
        if self.axis is None:
            return rows.reshape(shape)
        return np.moveaxis(
            rows.reshape(np.moveaxis(np.empty(shape, bool), self.axis, -1).shape), -1, self.axis
        )


def _views_for(head: Head, example: Array) -> list[_View]:
    """Return each measure that may turn out to suit the output. Axes count from the end."""
    rank = example.ndim
    class_axis = head.axis % max(rank, 1) - rank
    if head.kind == "classes" and rank > 1 and -class_axis < rank and example.shape[class_axis] > 1:
        return [_View(ClassMeasure(), class_axis)]
    if head.kind == "embedding" and rank > 1 and example.shape[-1] > 1:
        return [_View(EmbeddingMeasure(), -1)]
    if head.kind == "lengths":
        return [_View(ChannelMeasure("lengths"), None)]
    if is_waveform(example):
        return [_View(WaveformMeasure(), -1)]
    # The channels come first in some layouts and last in others, so both axes count.
    views = [
        _View(ChannelMeasure(), axis) for axis in (None, *dict.fromkeys((-1, 1 - rank) if rank > 1 else ()))
    ]
    if head.kind is None and rank == 2 and example.shape[1] > 1:
        views.append(_View(ClassMeasure(), -1))
    return views


def _look_like_logits(measure: ChannelMeasure) -> bool:
    """Whether the channels are of one size and offset, within the span in which a softmax tells them apart."""
    centres, variances, _ = measure.statistics()
    deviation = math.sqrt(np.median(variances))
    alike = (
        variances.max() < 1000 * variances.min()
        and np.median(np.abs(centres - np.median(centres))) < 2 * deviation
    )
    return bool(alike and deviation < 30 and np.ptp(centres) < 20 * deviation)


class _HeadFidelity:
    def __init__(self, head: Head, example: Array) -> None:
        self._head, self._views = head, _views_for(head, example)

    def _as_numbers(self, array: Array) -> Array:
        """Return probabilities of classes as logits, and masks as the largest numbers that are none."""
        numbers = array.astype(np.float64)
        if self._head.activation == "Softmax" and self._views[0].measure.kind == "classes":
            return np.log(np.maximum(numbers, _SMALLEST_PROBABILITY))
        return np.clip(numbers, -MASK_MAGNITUDE, MASK_MAGNITUDE)

    def add(self, batch: Batch, wanted: Array, got: Array, real: Array | None) -> None:
        for part, per_sample in _parts(batch, wanted):
            exact, rounded = self._as_numbers(wanted[part]), self._as_numbers(got[part])
            # Where the float model itself computes NaN, there is nothing to compare with.
            exact, rounded = (np.where(np.isnan(exact), 0, each) for each in (exact, rounded))
            counted = np.broadcast_to(True if real is None else real[part], exact.shape)
            for view in self._views:
                weights = view.weights(counted, per_sample)
                theirs = np.where(counted, rounded, exact)
                view.measure.add(view.rows(exact, per_sample), view.rows(theirs, per_sample), weights)

    def chosen(self) -> _View:
        """Return the view that suits the numbers so far. Of those by channel, it is the one with most error."""
        by_channel = [
            (view, view.measure) for view in self._views if isinstance(view.measure, ChannelMeasure)
        ]
        fixed = [(view, measure) for view, measure in by_channel if measure.has_fixed_channels]
        if not by_channel:
            return self._views[0]
        # Without any error yet, the one with the smallest channel will show the most.
        worst = max(fixed, key=lambda pair: (pair[1].errors().mean(), -pair[1].statistics()[1].min()))[0]
        if self._views[-1].measure.kind == "classes" and len(fixed) > 1 and _look_like_logits(fixed[-1][1]):
            # They may be plain numbers after all, whose common offset a softmax would hide.
            as_values, as_classes = (view.measure.errors().mean() for view in (worst, self._views[-1]))
            return worst if as_values > max(LIMITS["values"], as_classes) else self._views[-1]
        return worst

    def result(self, beside: "_HeadFidelity | None") -> OutputError:
        measure = self.chosen().measure
        if beside is not None and measure.kind == "classes":
            measure = self._views[beside._views.index(beside.chosen())].measure
        errors = measure.errors()
        return OutputError(
            measure.kind,
            float(errors.mean()),
            _standard_error(errors),
            _finite_mean(measure.divergences) if isinstance(measure, ClassMeasure) else None,
            _finite_mean(measure.cosines) if isinstance(measure, EmbeddingMeasure) else None,
        )

    def direction(self, batch: Batch, wanted: Array, real: Array | None, rng: np.random.Generator) -> Array:
        view, direction = self.chosen(), np.zeros(wanted.shape, np.float32)
        for part, per_sample in _parts(batch, wanted):
            rows = view.rows(np.nan_to_num(self._as_numbers(wanted[part])), per_sample)
            counted = np.broadcast_to(True if real is None else real[part], wanted[part].shape)
            signs = rng.choice([-1.0, 1.0], rows.shape)
            scaled = view.measure.direction(rows, view.weights(counted, per_sample), signs)
            direction[part] = view.unrows(scaled, wanted[part].shape) / math.sqrt(
                TOLERANCES[view.measure.kind]
            )
        return direction


class _Disagreement:
    """For an output that holds only indices of classes: how often they differ, over how often a guess would."""

    def __init__(self) -> None:
        self._shares: list[Array] = []
        self._counts: Counter[int] = Counter()

    def add(self, batch: Batch, wanted: Array, got: Array) -> None:
        for part, per_sample in _parts(batch, wanted):
            differs = (wanted != got)[part].reshape(len(wanted[part]) if per_sample else 1, -1)
            self._shares.append(differs.mean(axis=1))
            self._counts.update(dict(zip(*np.unique(wanted[part], return_counts=True), strict=True)))

    def result(self) -> OutputError:
        frequencies = np.array(list(self._counts.values())) / self._counts.total()
        shares = np.concatenate(self._shares) / (1 - frequencies @ frequencies or 1)
        share, deviation = float(shares.mean()), float(shares.std() / math.sqrt(len(shares)))
        # Near ties flip long before the predictions are far apart: the divergence grows with the square.
        error = min(2 * share**2, WORST_ERROR)
        return OutputError("classes", error, error - min(2 * max(share - deviation, 0) ** 2, WORST_ERROR))


def _parts(batch: Batch, output: Array) -> Iterator[tuple[slice | EllipsisType, bool]]:
    """Yield the real samples' rows, a few at a time. An output without a row for each sample counts as one."""
    if output.shape[:1] != (len(batch.places) or batch.count,):
        yield ..., False
        return
    step = max(_MOST_ELEMENTS_AT_ONCE * len(output) // output.size, 1)
    for start in range(0, batch.count, step):
        yield slice(start, min(start + step, batch.count)), True


def _standard_error(errors: Array) -> float:
    return float(errors.std(ddof=1) / math.sqrt(len(errors))) if len(errors) > 1 else 0.0


def _finite_mean(figures: Array) -> float | None:
    mean = float(figures.mean())
    return mean if math.isfinite(mean) else None


class Fidelity:
    """Collects both models' outputs, by the names of the heads, batch after batch."""

    def __init__(self, roles: Roles) -> None:
        self._roles = roles
        self._heads: dict[str, _HeadFidelity] = {}
        self._indices: dict[str, _Disagreement] = defaultdict(_Disagreement)
        self._tokens: dict[str, TokenMeasure] = defaultdict(lambda: TokenMeasure(roles))

    def add(self, batch: Batch, wanted: Mapping[str, Array], got: Mapping[str, Array]) -> None:
        for head in self._roles.heads:
            exact, rounded = wanted.get(head.name), got.get(head.name)
            if exact is None or rounded is None or not exact.size:
                continue
            if rounded.shape != exact.shape:
                rounded = np.full(exact.shape, np.nan)
            if exact.dtype.kind in "iub":
                self._indices[head.name].add(batch, exact, rounded)
                continue
            if head.kind == "tokens" and exact.ndim == 3:
                with np.errstate(all="ignore"):
                    self._tokens[head.name].add(batch, exact, rounded)
                continue
            if head.name not in self._heads:
                self._heads[head.name] = _HeadFidelity(head, exact)
            with np.errstate(all="ignore"):
                self._heads[head.name].add(
                    batch, exact, rounded, self._roles.real_positions(batch.inputs, exact)
                )

    def result(self, beside: "Fidelity | None" = None) -> dict[str, OutputError]:
        """With another model's fidelity on the same samples, an output counts as classes only if it does in both."""
        others = {} if beside is None else beside._heads
        with np.errstate(all="ignore"):
            errors = {name: head.result(others.get(name)) for name, head in self._heads.items()}
        for name, measure in self._tokens.items():
            shares, divergence = measure.errors(), _finite_mean(np.array(measure.divergences))
            errors = {
                name: OutputError("tokens", float(shares.mean()), _standard_error(shares), divergence)
            } | errors
        return errors | {name: each.result() for name, each in self._indices.items()}

    def measure_of(self, name: str) -> tuple[Measure | None, int | None]:
        """Return the measure that suits the output so far, and the axis of its channels from the end."""
        if name not in self._heads:
            return None, None
        with np.errstate(all="ignore"):
            view = self._heads[name].chosen()
        return view.measure, view.axis

    def perplexities(self) -> Perplexities | None:
        return next((measure.perplexities() for measure in self._tokens.values()), None)

    def direction(self, batch: Batch, name: str, wanted: Array, rng: np.random.Generator) -> Array:
        """Return a random u for which (u . d)^2 is on average the error of a small change d, in tolerances.

        For classes, d is a change of the logits. The float outputs must have been added before.
        """
        if name in self._tokens:
            return self._tokens[name].direction(batch, wanted, rng) / math.sqrt(TOLERANCES["tokens"])
        if name not in self._heads or not wanted.size:
            return np.zeros(wanted.shape, np.float32)
        return self._heads[name].direction(
            batch, wanted, self._roles.real_positions(batch.inputs, wanted), rng
        )
