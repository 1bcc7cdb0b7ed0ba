"""The error of one output, by what it holds. docs/compare.md states the formulas.

Each measure gives every sample's error relative to how much the float output varies, so an output that ignores
its input scores about 1. Arrays are [samples, positions, channels], and `weights` is 0 at padded positions.
"""

from typing import Protocol

import numpy as np

from quantize.graph.roles import OutputKind
from rewrites.values import Array

# No sample counts for more than this, whether its output is wrong or not finite.
WORST_ERROR = 4.0
_TINY = 1e-30
# The most by which the winning logit leads after softening. The limit keeps masked classes out of the race.
_WIDEST_MARGIN, _HIGHEST_TEMPERATURE = 3.0, 1000.0


class Measure(Protocol):
    kind: OutputKind

    def add(self, wanted: Array, got: Array, weights: Array) -> None: ...

    def errors(self) -> Array:
        """Return the relative error of each sample so far."""

    def direction(self, wanted: Array, weights: Array, signs: Array) -> Array:
        """From random signs, make a u for which (u . d)^2 is on average the error of a small change d."""


def _shares(weights: Array) -> Array:
    """Return the weights, scaled so that each sample's add up to 1."""
    shares: Array = weights / np.maximum(weights.sum(axis=1, keepdims=True), _TINY)
    return shares


def capped(errors: Array) -> Array:
    return np.asarray(np.minimum(np.nan_to_num(errors, nan=WORST_ERROR, posinf=WORST_ERROR), WORST_ERROR))


class _MeansByWidth:
    """The mean vector over samples, apart for each number of channels, as that may be the length of a sequence."""

    def __init__(self) -> None:
        self._sums: dict[int, tuple[Array, int]] = {}

    def add(self, vectors: Array, shares: Array) -> None:
        total, count = self._sums.get(vectors.shape[2], (np.zeros(()), 0))
        self._sums[vectors.shape[2]] = total + np.einsum("spc,sp->c", vectors, shares), count + len(vectors)

    def means(self) -> list[tuple[Array, int]]:
        return [(total / count, count) for total, count in self._sums.values()]


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return np.asarray(shifted)


def temperatures_of(logits: Array) -> Array:
    runner_up, winner = np.moveaxis(np.partition(logits, -2, axis=-1)[..., -2:], -1, 0)
    return np.asarray(np.clip((winner - runner_up) / _WIDEST_MARGIN, 1, _HIGHEST_TEMPERATURE))[..., None]


def _divergences(wanted: Array, got: Array, shares: Array) -> Array:
    logs = log_softmax(wanted)
    return np.asarray(np.einsum("spc,spc,sp->s", np.exp(logs), logs - log_softmax(got), shares))


class ClassMeasure:
    """The KL divergence of the predictions, over that of a model which always predicts their mean.

    A confident prediction would hide any error in its logits, which then decides the samples that are close. So
    both are first softened by the temperature that limits the float model's margin.
    """

    kind: OutputKind = "classes"

    def __init__(self) -> None:
        self._divergences: list[Array] = []
        self._softened: list[Array] = []
        self._entropy, self._means = 0.0, _MeansByWidth()

    def add(self, wanted: Array, got: Array, weights: Array) -> None:
        shares, temperatures = _shares(weights), temperatures_of(wanted)
        self._divergences.append(_divergences(wanted, got, shares))
        self._softened.append(_divergences(wanted / temperatures, got / temperatures, shares))
        logs = log_softmax(wanted / temperatures)
        p = np.exp(logs)
        self._entropy -= float(np.einsum("spc,spc,sp->", p, logs, shares))
        self._means.add(p, shares)

    @property
    def divergences(self) -> Array:
        return np.asarray(np.maximum(np.concatenate(self._divergences), 0))

    def _information(self) -> float:
        means = self._means.means()
        count = sum(count for _, count in means)
        entropy_of_means = -sum(count * float(p @ np.log(p + _TINY)) for p, count in means)
        information = (entropy_of_means - self._entropy) / count
        # One sample, or equal ones, show no variation. Then the divergence counts as it is.
        return information if information > 1e-12 else 1.0

    def errors(self) -> Array:
        return capped(np.maximum(np.concatenate(self._softened), 0) / self._information())

    def direction(self, wanted: Array, weights: Array, signs: Array) -> Array:
        # The divergence of a small change d is half of d's variance under p.
        temperatures = temperatures_of(wanted)
        p = np.exp(log_softmax(wanted / temperatures))
        spread = np.sqrt(p) * signs / temperatures
        centred = spread - p * spread.sum(axis=2, keepdims=True)
        return np.asarray(centred * np.sqrt(_shares(weights) / (2 * self._information()))[..., None])


def _lengths(vectors: Array) -> Array:
    lengths: Array = np.maximum(np.linalg.norm(vectors, axis=2, keepdims=True), _TINY)
    return lengths


class _VarianceByPosition:
    """How much unit vectors differ from those of other samples at the same position."""

    def __init__(self) -> None:
        # For each number of channels: each position's sum of vectors, with their count as a last column.
        self._sums: dict[int, Array] = {}

    def add(self, units: Array, weights: Array) -> None:
        real = weights > 0
        new = np.column_stack([np.einsum("spc,sp->pc", units, real), real.sum(axis=0)])
        shorter, longer = sorted([self._sums.get(units.shape[2], new[:0]), new], key=len)
        longer[: len(shorter)] += shorter
        self._sums[units.shape[2]] = longer

    def result(self) -> float | None:
        """None unless samples differ at some position."""
        squares = freedom = 0.0
        for each in self._sums.values():
            shared = each[each[:, -1] > 1]
            sums, counts = shared[:, :-1], shared[:, -1]
            squares += float((counts - np.square(sums).sum(axis=1) / counts).sum())
            freedom += float((counts - 1).sum())
        return squares / freedom if squares > 1e-6 * freedom else None


class EmbeddingMeasure:
    """The squared distance of the unit vectors, 2 (1 - cosine), over their variance around the mean direction.

    What follows from the position alone is no variance. It would hide all else in an encoder of mostly silence.
    """

    kind: OutputKind = "embedding"

    def __init__(self) -> None:
        self._distances: list[Array] = []
        self._means, self._by_position = _MeansByWidth(), _VarianceByPosition()

    def add(self, wanted: Array, got: Array, weights: Array) -> None:
        units, shares = wanted / _lengths(wanted), _shares(weights)
        self._distances.append((np.square(units - got / _lengths(got)).sum(axis=2) * shares).sum(axis=1))
        self._means.add(units, shares)
        self._by_position.add(units, weights)

    @property
    def cosines(self) -> Array:
        return np.asarray(1 - np.concatenate(self._distances) / 2)

    def variance(self) -> float:
        means = self._means.means()
        variance = 1 - sum(count * float(mean @ mean) for mean, count in means) / sum(n for _, n in means)
        return min(variance, self._by_position.result() or 1.0) if variance > 1e-12 else 1.0

    def errors(self) -> Array:
        return capped(np.concatenate(self._distances) / self.variance())

    def direction(self, wanted: Array, weights: Array, signs: Array) -> Array:
        # A change along the vector turns it by nothing.
        units = wanted / _lengths(wanted)
        across = signs - units * (units * signs).sum(axis=2, keepdims=True)
        return np.asarray(across / _lengths(wanted) * np.sqrt(_shares(weights) / self.variance())[..., None])


class ChannelMeasure:
    """Each channel's squared error over its own variance. Their root mean square lets a few bad ones show."""

    def __init__(self, kind: OutputKind = "values") -> None:
        self.kind = kind
        # For each sample and channel: the float output's mean and variance, and the mean squared error.
        self._figures: list[Array] = []

    def add(self, wanted: Array, got: Array, weights: Array) -> None:
        shares = _shares(weights)[..., None]
        means = (wanted * shares).sum(axis=1, keepdims=True)
        squares = (np.square(wanted - means), np.square(wanted - got))
        self._figures.append(np.stack([means[:, 0], *((each * shares).sum(axis=1) for each in squares)]))

    @property
    def has_fixed_channels(self) -> bool:
        return len({figures.shape[2] for figures in self._figures}) == 1

    def statistics(self) -> tuple[Array, Array, Array]:
        """Return each channel's centre and variance, and each sample's mean squared distance from the centre."""
        means, variances, _ = np.concatenate(self._figures, axis=1)
        centres = np.median(means, axis=0)
        energies = variances + np.square(means - centres)
        # Limiting the largest keeps one extreme sample from inflating the variance, and so hiding the error.
        usual = np.quantile(energies, 0.9, axis=0, method="lower")
        variance = np.minimum(energies, 16 * usual).mean(axis=0)
        # A constant channel is held to the variance of the others, or at worst to the size of the numbers.
        varies = variance > np.square(1e-6 * centres)
        typical = np.median(variance[varies]) if varies.any() else np.square(centres).mean() or 1.0
        return centres, np.where(varies, variance, typical), energies

    def errors(self) -> Array:
        _, variance, energies = self.statistics()
        ratios = capped(np.concatenate(self._figures, axis=1)[2] / np.maximum(variance, energies))
        by_channel = ratios.mean(axis=0)
        # With these weights, the samples' mean is the root mean square over the channels.
        errors: Array = ratios @ by_channel / max(np.sqrt(by_channel @ by_channel * len(by_channel)), _TINY)
        return errors

    def direction(self, wanted: Array, weights: Array, signs: Array) -> Array:
        variance = self.statistics()[1]
        scaled: Array = signs * np.sqrt(_shares(weights)[..., None] / (variance * len(variance)))
        return scaled
