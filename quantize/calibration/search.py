"""Searches for ranges that clip a few outliers in order to round the other values more finely."""

from collections.abc import Callable

import numpy as np

from quantize.calibration.observers import Extremes, Histogram
from quantize.operators.grid import NUMPY, Grid
from rewrites.values import Array

# The candidates are fractions of the full range. An activation's outliers can lie far beyond its bulk.
_ACTIVATION_SHARES = np.geomspace(1, 1 / 64, 48, dtype=np.float32)
_WEIGHT_SHARES = np.linspace(1, 0.3, 15, dtype=np.float32)
# Weights are searched in slices of about this many elements, which stay in the cache.
_SLICE = 1 << 16
_CLIPPED_SHARE = 1e-5

# Given rows of quantized bin centres, a cost function returns the cost of each row.
_Cost = Callable[[Histogram, Array], Array]


def percentile_range(_: Grid, histogram: Histogram) -> Extremes:
    """Return the range that clips 0.001% of the values on each side."""
    below = np.cumsum(histogram.counts)
    first = np.searchsorted(below, _CLIPPED_SHARE * below[-1], side="right")
    last = np.searchsorted(below, (1 - _CLIPPED_SHARE) * below[-1])
    return histogram.edges[first], histogram.edges[last + 1]


def least_error_range(grid: Grid, histogram: Histogram) -> Extremes:
    return _search(grid, histogram, _squared_error)


def least_divergence_range(grid: Grid, histogram: Histogram) -> Extremes:
    return _search(grid, histogram, _divergence)


def _squared_error(histogram: Histogram, rounded: Array) -> Array:
    errors: Array = np.square(rounded - histogram.centres, dtype=np.float64) @ histogram.counts
    return errors


def _divergence(histogram: Histogram, rounded: Array) -> Array:
    return np.array([_divergence_of(histogram, row) for row in rounded])


def _divergence_of(histogram: Histogram, rounded: Array) -> float:
    """The KL divergence from the clipped histogram to one that spreads each level evenly over its used bins."""
    levels = np.unique(rounded)
    half_step = np.diff(levels).min(initial=histogram.high - histogram.low) / 2
    (inside,) = np.nonzero(np.abs(rounded - histogram.centres) <= half_step * 1.001)
    counts = histogram.counts[inside].astype(np.float64)
    # Levels as fine as the bins would seem to lose nothing.
    if len(inside) < 2 * len(levels) or not counts.any():
        return np.inf
    clipped = counts.copy()
    clipped[[0, -1]] += histogram.counts[: inside[0]].sum(), histogram.counts[inside[-1] + 1 :].sum()
    used, level = clipped > 0, np.searchsorted(levels, rounded[inside])
    evened = np.maximum(np.bincount(level, counts) / np.maximum(np.bincount(level, used), 1), 1e-4)[level]
    wanted, got = clipped[used] / clipped.sum(), evened[used] / evened[used].sum()
    return float(wanted @ np.log(wanted / got))


def _search(grid: Grid, histogram: Histogram, cost: _Cost) -> Extremes:
    def cheapest(lows: Array, highs: Array) -> Extremes:
        lows, highs = np.broadcast_arrays(lows, highs)
        best = np.argmin(
            cost(histogram, grid.fake_quantize(NUMPY, histogram.centres, lows[:, None], highs[:, None]))
        )
        return lows[best], highs[best]

    lows, highs = (np.float32(end) * _ACTIVATION_SHARES for end in (histogram.low, histogram.high))
    low, high = cheapest(*grid.covering(NUMPY, lows, highs))
    if grid.symmetric:
        return low, high
    # The two tails may differ, so each end then moves alone.
    return cheapest(cheapest(lows, high)[0], highs)


def best_range_for_weight(grid: Grid, channels: Array, lows: Array, highs: Array) -> Extremes:
    """Return the range of least squared error for each row of `channels`. `lows` and `highs` are the full ranges."""
    errors = np.zeros((len(_WEIGHT_SHARES), len(channels)))
    step = max(1, _SLICE // max(channels.shape[1], 1))
    for part in (slice(start, start + step) for start in range(0, len(channels), step)):
        rows = np.ascontiguousarray(channels[part])
        for share, row_errors in zip(_WEIGHT_SHARES, errors, strict=True):
            residuals = (
                grid.fake_quantize(NUMPY, rows, lows[part, None] * share, highs[part, None] * share) - rows
            )
            row_errors[part] = np.einsum("ij,ij->i", residuals, residuals)
    best = _WEIGHT_SHARES[errors.argmin(axis=0)]
    return lows * best, highs * best
