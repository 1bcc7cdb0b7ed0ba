"""Makes new pictures of given ones, for the float model to label."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantize.data.samples import Batch
from rewrites.values import Array

_COLOURS = 3
# Smaller pictures show one centred object, which a crop would turn into something that the model never meets.
_SHORTEST_SIDE = 96
# A crop keeps at least this share of each side.
_SMALLEST_CROP = 0.6


def holds_pictures(batch: Batch) -> bool:
    """Whether the batch is nothing but colour pictures, as NCHW or NHWC. Other inputs might describe them."""
    (x, *others) = batch.inputs.values()
    if others or batch.shared or x.ndim != 4 or x.dtype.kind not in "fu":
        return False
    colours, *sides = x.shape[1:] if x.shape[1] == _COLOURS else x.shape[:0:-1]
    return bool(colours == _COLOURS and min(sides) >= _SHORTEST_SIDE)


def augmented(batch: Batch, seed: Sequence[int]) -> Batch:
    """Crop each picture at random, stretch it back, and mirror every other. The result has no labels or places.

    A picture's fate depends on the seed and its place alone, and not on its batch.
    """
    ((name, pictures),) = batch.inputs.items()
    axes = (1, 2) if pictures.shape[1] == _COLOURS else (0, 1)
    new = np.empty_like(pictures)
    for row, (picture, place) in enumerate(zip(pictures, batch.places, strict=True)):
        rng, pixels = np.random.default_rng([*seed, *place]), picture.astype(np.float32)
        for axis in axes:
            pixels = _zoomed(pixels, axis, rng)
        pixels = np.flip(pixels, axes[1]) if rng.random() < 0.5 else pixels
        new[row] = np.rint(pixels) if pictures.dtype.kind == "u" else pixels
    return replace(batch, inputs={name: new}, labels=None, places=())


def _zoomed(picture: Array, axis: int, rng: np.random.Generator) -> Array:
    size, share = picture.shape[axis], rng.uniform(_SMALLEST_CROP, 1)
    positions = rng.uniform(0, 1 - share) * (size - 1) + np.arange(size) * share
    below = positions.astype(np.int64)
    weights = (positions - below).astype(np.float32).reshape(-1, *[1] * (2 - axis))
    first, second = (picture.take(each, axis, mode="clip") for each in (below, below + 1))
    return np.asarray(first + (second - first) * weights)
