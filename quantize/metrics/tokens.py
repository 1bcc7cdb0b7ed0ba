"""The error of a language model's logits. They are large, so they are taken a few tokens at a time, in float32."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quantize.data import Batch
from quantize.graph.roles import Roles
from quantize.metrics.measures import capped, log_softmax
from rewrites.layers import MASK_MAGNITUDE
from rewrites.values import Array

_ELEMENTS_AT_ONCE = 1 << 18
# Text has several nats. A few tokens that all predict the same one must not make any error look huge.
_LEAST_INFORMATION = 0.1


def log_probabilities(logits: Array) -> Array:
    return log_softmax(np.maximum(logits.astype(np.float32, copy=False), np.float32(-MASK_MAGNITUDE)))


def _pieces(rows: Array, width: int) -> Iterator[Array]:
    step = max(_ELEMENTS_AT_ONCE // width, 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def divergences(wanted: Array, got: Array) -> Array:
    """Return the KL divergence of each row of logits."""
    parts = []
    for rows in _pieces(np.arange(len(wanted)), wanted.shape[1]):
        logs = log_probabilities(wanted[rows])
        parts.append((np.exp(logs) * (logs - log_probabilities(got[rows]))).sum(axis=1))
    return np.concatenate(parts)


@dataclass(frozen=True)
class Perplexities:
    exact: float
    rounded: float


class TokenMeasure:
    """The mean KL divergence of the predictions, over that of a model which always predicts their mean."""

    def __init__(self, roles: Roles) -> None:
        assert roles.tokens is not None
        self._roles, self._tokens = roles, roles.tokens
        self.divergences: list[float] = []
        self._mean, self._entropy, self._count = np.zeros(()), 0.0, 0
        # The log-likelihoods of each next token by both models.
        self._likelihoods, self._predicted = np.zeros(2), 0

    def _real(self, batch: Batch, logits: Array) -> Array:
        real = self._roles.real_tokens(batch.inputs)
        return np.ones(logits.shape[:2], bool) if real is None else real[:, -logits.shape[1] :]

    def add(self, batch: Batch, wanted: Array, got: Array) -> None:
        ids, real = batch.inputs[self._tokens.ids], self._real(batch, wanted)
        # Some exports give logits only for the last token.
        has_next = np.pad(real[:, 1:], [(0, 0), (0, 1)]) & (ids.shape == real.shape)
        for sample in range(batch.count):
            total, places = 0.0, np.flatnonzero(real[sample])
            for rows in _pieces(places, wanted.shape[2]):
                exact, rounded = log_probabilities(wanted[sample, rows]), log_probabilities(got[sample, rows])
                p = np.exp(exact)
                total += float((p * (exact - rounded)).sum())
                self._mean, self._count = self._mean + p.sum(axis=0), self._count + len(rows)
                self._entropy -= float((p * exact).sum())
                (at,) = np.nonzero(has_next[sample, rows])
                following = ids[sample, rows[at] + 1] % wanted.shape[2]
                self._likelihoods += exact[at, following].sum(), rounded[at, following].sum()
                self._predicted += len(at)
            self.divergences.append(max(total, 0) / max(len(places), 1))

    def _information(self) -> float:
        mean = self._mean / max(self._count, 1)
        information = -float((mean * np.log(mean + 1e-30)).sum()) - self._entropy / max(self._count, 1)
        return max(information, _LEAST_INFORMATION)

    def errors(self) -> Array:
        return capped(np.array(self.divergences) / self._information())

    def perplexities(self) -> Perplexities | None:
        """None for a decoder that read what it had generated itself."""
        exact, rounded = self._likelihoods / max(self._predicted, 1)
        if not self._predicted or self._tokens.follows_encoder or not rounded + exact > -700:
            return None
        return Perplexities(math.exp(-exact), math.exp(-rounded))

    def direction(self, batch: Batch, wanted: Array, rng: np.random.Generator) -> Array:
        """Return a random u for which (u . d)^2 is on average the error of a small change d of the logits."""
        real, direction = self._real(batch, wanted), np.zeros(wanted.shape, np.float32)
        for sample in range(batch.count):
            places = np.flatnonzero(real[sample])
            for rows in _pieces(places, wanted.shape[2]):
                p = np.exp(log_probabilities(wanted[sample, rows]))
                spread = np.sqrt(p) * (2 * rng.integers(0, 2, p.shape, np.int8) - 1)
                centred = spread - p * spread.sum(axis=1, keepdims=True)
                direction[sample, rows] = centred / math.sqrt(2 * self._information() * len(places))
        return direction
