"""GPTQ: each weight is rounded so that it compensates for the errors of those before it.

A row w that becomes q adds (w - q) H (w - q)^T to the layer's squared error, H being the inputs' covariance.
Write H = U D U^T, with U upper triangular and ones on its diagonal. The error is then the sum over k of
D[k] * (t[k] - q[k])^2, where t[k] = w[k] + sum over j < k of (w[j] - q[j]) * U[j, k]. So q[k] rounds t[k].

Only later weights could compensate for a clipped one, so each row is first projected into its range.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from quantize.calibration.block_scales import best_scales, range_of, signed_levels
from quantize.calibration.options import FINE_GRID_BITS
from quantize.operators.grid import NUMPY, Grid
from rewrites.values import Array

# The columns of one block are updated one by one; across blocks, a matrix product does it.
_BLOCK = 64
# Below 7 bits, each row takes the best of several ranges, from its full one down to this share of it.
_SMALLEST_SHARE = 0.44
# A short row tries more, as some scale will happen to put all its weights near levels.
_FEWEST_RANGES, _MOST_RANGES, _RANGES_TIMES_INPUTS = 6, 64, 3072
# The projection constrains at most this many of a row's largest weights, in this many passes over them.
_MOST_CLIPPED, _ROUNDS = 48, 4
# Rows round independently, so a large weight goes in parts of about this many elements.
_ELEMENTS_AT_ONCE = 1 << 22


class Compensator:
    """Rounds rows by GPTQ. The covariances have the shape [groups, inputs, inputs], and must be positive definite.

    Rows are [groups, outputs, inputs]. Scales are too, or have one entry for each row. They may be negative.
    """

    def __init__(self, covariance: Array) -> None:
        groups = np.arange(len(covariance))[:, None, None]
        # The inputs of highest variance go first, while many others are left to compensate for them.
        self._order = np.argsort(-np.einsum("gkk->gk", covariance), kind="stable")
        backwards = self._order[:, ::-1]
        factor = np.linalg.cholesky(covariance[groups, backwards[:, :, None], backwards[:, None, :]])[
            :, ::-1, ::-1
        ]
        diagonal = np.einsum("gkk->gk", factor)
        self._importance = np.square(diagonal)
        self._feedback = np.ascontiguousarray((factor / diagonal[:, None, :]).mT, np.float32)

    @cached_property
    def _inverse(self) -> Array:
        """The inverse of H in rounding order, with H scaled so that the mean of D is 1."""
        relative = self._importance / self._importance.mean(axis=1, keepdims=True)
        root = _inverse_of_lower(self._feedback) / np.sqrt(relative).astype(np.float32)[:, None, :]
        inverse: Array = root @ root.mT
        return inverse

    def _ordered(self, rows: Array) -> Array:
        """Return the rows as [groups, inputs, outputs], with the inputs in rounding order."""
        ordered = rows if rows.shape[2] == 1 else np.take_along_axis(rows, self._order[:, None, :], axis=2)
        return np.broadcast_to(
            np.ascontiguousarray(ordered.mT, np.float32), (*self._order.shape, rows.shape[1])
        )

    def round(self, rows: Array, scales: Array, levels: tuple[int, int]) -> tuple[Array, Array]:
        """Return float weights that round to the chosen levels, and each row's error."""
        exact, scales = self._ordered(rows), self._ordered(scales)
        multipliers = self._multipliers(exact, scales, levels)
        start = exact if multipliers is None else exact - self._inverse @ multipliers
        targets, residuals = start.copy(), np.empty_like(start)
        for first in range(0, start.shape[1], _BLOCK):
            block = slice(first, first + _BLOCK)
            targets[:, block] += self._feedback[:, block, :first] @ residuals[:, :first]
            for k in range(first, min(first + _BLOCK, start.shape[1])):
                targets[:, k] += (self._feedback[:, k, None, first:k] @ residuals[:, first:k])[:, 0]
                residuals[:, k] = (
                    start[:, k] - np.rint(targets[:, k] / scales[:, k]).clip(*levels) * scales[:, k]
                )
        chosen = np.rint((start - residuals) / scales)
        errors = np.einsum("gk,gko->go", self._importance, np.square(targets - chosen * scales))
        if multipliers is not None:
            errors += self._importance.mean(axis=1)[:, None] * (
                multipliers * (exact - start + 2 * residuals)
            ).sum(axis=1)
        # Each weight keeps its target's offset from the level, so training knows how near the next level was.
        latent = (chosen + (targets / scales - chosen).clip(-0.49, 0.49)).clip(*levels) * scales
        return np.take_along_axis(latent.mT, np.argsort(self._order)[:, None, :], axis=2), errors

    def _multipliers(self, rows: Array, scales: Array, levels: tuple[int, int]) -> Array | None:
        """Return the Lagrange multipliers p for which w - H^-1 p is the best row in the range. None if it fits."""
        steps = rows / scales
        excess = np.maximum(steps - levels[1], levels[0] - steps)
        count = min(int((excess > 0.5).sum(axis=1).max()), _MOST_CLIPPED)
        if count == 0:
            return None
        held = np.argpartition(-excess, count - 1, axis=1)[:, :count]
        moved, size = (np.take_along_axis(each, held, axis=1) for each in (rows, scales))
        groups = np.arange(len(rows))[:, None, None, None]
        coupling, forces = self._inverse[groups, held[:, :, None], held[:, None, :]], np.zeros_like(moved)
        lows, highs = np.sort([levels[0] * size, levels[1] * size], axis=0)
        for k in list(range(count)) * _ROUNDS:
            free = moved[:, k] + forces[:, k] * coupling[:, k, k]
            force = (free - free.clip(lows[:, k], highs[:, k])) / coupling[:, k, k]
            moved -= coupling[:, k] * (force - forces[:, k])[:, None]
            forces[:, k] = force
        multipliers = np.zeros(rows.shape, np.float32)
        np.put_along_axis(multipliers, held, forces, axis=1)
        return multipliers


def _inverse_of_lower(matrices: Array) -> Array:
    """Invert lower triangular matrices. NumPy's general inverse does six times the work, in float64."""
    half = matrices.shape[-1] // 2
    if half < _BLOCK:
        return np.linalg.inv(matrices)
    inverse = np.zeros_like(matrices)
    inverse[:, :half, :half] = upper = _inverse_of_lower(matrices[:, :half, :half])
    inverse[:, half:, half:] = lower = _inverse_of_lower(matrices[:, half:, half:])
    inverse[:, half:, :half] = -lower @ matrices[:, half:, :half] @ upper
    return inverse


_Runs = Sequence[tuple[slice, Compensator]]


def round_rows(grid: Grid, rows: Array, runs: _Runs, block_size: int | None) -> tuple[Array, Array, Array]:
    """Return the new weights and the two ends of their ranges, whose last axis has one entry per block or row."""
    step = max(_ELEMENTS_AT_ONCE // rows[:, :1].size, 1)
    weights, lows, highs = np.empty(rows.shape, np.float32), [], []
    for part in (slice(start, start + step) for start in range(0, rows.shape[1], step)):
        if block_size is None:
            weights[:, part], high = _round_channels(grid, rows[:, part], runs)
            low = -high
        else:
            weights[:, part], scales = _round_blocks(grid, rows[:, part], runs, block_size)
            low, high = range_of(grid, scales)
        lows.append(low)
        highs.append(high)
    return weights, np.concatenate(lows, axis=1), np.concatenate(highs, axis=1)


def _round_channels(grid: Grid, rows: Array, runs: _Runs) -> tuple[Array, Array]:
    peaks = np.abs(rows).max(axis=2, keepdims=True)
    best, best_highs, least = np.empty_like(rows), peaks.copy(), np.full(rows.shape[:2], np.inf)
    count = min(max(_RANGES_TIMES_INPUTS // rows.shape[2], _FEWEST_RANGES), _MOST_RANGES)
    for share in np.geomspace(1, _SMALLEST_SHARE, count if grid.num_bits < FINE_GRID_BITS else 1):
        highs = peaks * np.float32(share)
        scales = grid.scale(NUMPY, -highs, highs)
        parts = [each.round(rows[..., run], scales, grid.levels) for run, each in runs]
        errors = sum(error for _, error in parts)
        better = errors < least
        best[better] = np.concatenate([part for part, _ in parts], axis=2)[better]
        best_highs[better], least = highs[better], np.minimum(least, errors)
    return best, best_highs


def _round_blocks(grid: Grid, rows: Array, runs: _Runs, size: int) -> tuple[Array, Array]:
    padded = np.pad(rows, [(0, 0), (0, 0), (0, -rows.shape[2] % size)])
    scales = best_scales(grid, padded.reshape(-1, size)).reshape(*rows.shape[:2], -1)
    spread, levels = np.repeat(scales, size, axis=2)[..., : rows.shape[2]], signed_levels(grid)
    parts = [each.round(rows[..., run], spread[..., run], levels)[0] for run, each in runs]
    return np.concatenate(parts, axis=2), scales
