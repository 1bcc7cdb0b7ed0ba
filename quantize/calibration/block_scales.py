"""Searches the scale of each block of weights.

A signed grid has one more level below 0 than above. If the scale may be negative, that level can always go to
the block's largest weight. A quantizer holds such a block as an unsigned one, whose zero point is one of the two
middle levels.
"""

import numpy as np

from quantize.calibration.observers import Extremes
from quantize.calibration.options import FINE_GRID_BITS
from quantize.operators.grid import SCALE_OF_EMPTY_RANGE, Grid
from rewrites.values import Array

# The candidates put the outermost level at these shares of the block's largest weight.
_SHARES = np.array([1.04, 1, 0.96, 0.92, 0.88, 0.84, 0.78, 0.7, 0.6], np.float32)
_BLOCKS_AT_ONCE = 2048


def signed_levels(grid: Grid) -> tuple[int, int]:
    half = 1 << (grid.num_bits - 1)
    return grid.levels if grid.signed else (-half, half - 1)


def best_scales(grid: Grid, blocks: Array) -> Array:
    """Return the scale of least squared error for each row. It may be negative if the grid is unsigned."""
    first, last = signed_levels(grid)
    shares = _SHARES if grid.num_bits < FINE_GRID_BITS else _SHARES[1:2]
    scales = np.empty(len(blocks), np.float32)
    for part in (slice(start, start + _BLOCKS_AT_ONCE) for start in range(0, len(blocks), _BLOCKS_AT_ONCE)):
        columns = np.ascontiguousarray(blocks[part].T)
        low, high = columns.min(axis=0), columns.max(axis=0)
        peaks = np.where(high > -low, high, low)
        full = np.abs(peaks) / last if grid.signed else peaks / first
        full = np.where(np.abs(full) < 1e-30, np.float32(SCALE_OF_EMPTY_RANGE), full)
        units, errors = columns / full, []
        for share in shares:
            residuals = np.rint(units / share).clip(first, last) * share - units
            errors.append(np.einsum("ij,ij->j", residuals, residuals))
        scales[part] = full * shares[np.argmin(errors, axis=0)]
    return scales


def range_of(grid: Grid, scales: Array) -> Extremes:
    first, last = signed_levels(grid)
    if grid.signed:
        return -last * scales, last * scales
    return np.minimum(first * scales, last * scales), np.maximum(first * scales, last * scales)
