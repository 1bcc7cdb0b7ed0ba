"""Splits the samples into training and validation, and shuffles the training samples into batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from rewrites.values import Array

_HELD_OUT_SHARE = 10
MOST_HELD_OUT = 512
# Fewer validation samples than this would pick the best state by chance.
_FEWEST_HELD_OUT = 8


@dataclass(frozen=True)
class Split:
    training: Array
    validation: list[int]
    held_out: bool
    seed: int

    @classmethod
    def of(
        cls, count: int, seed: int, others: int | None = None, fewest: int = 0, most: int = MOST_HELD_OUT
    ) -> Self:
        """Split `count` samples. Given `others` validation samples, all train and `validation` indexes those."""
        order = np.random.default_rng(seed).permutation(count)
        if others is not None:
            return cls(order, list(range(others)), held_out=True, seed=seed)
        held = max(min(count // _HELD_OUT_SHARE, max(most, _FEWEST_HELD_OUT)), fewest)
        if held < _FEWEST_HELD_OUT:
            return cls(order, list(range(count)), held_out=False, seed=seed)
        return cls(order[held:], sorted(order[:held].tolist()), held_out=True, seed=seed)

    def batches(self, size: int) -> Iterator[list[int]]:
        """Yield batches of indices forever, shuffling each epoch. A batch may span epochs, and so repeat samples."""
        rng, waiting = np.random.default_rng([self.seed, 1]), self.training[:0]
        while True:
            while len(waiting) < size:
                waiting = np.concatenate([waiting, rng.permutation(self.training)])
            yield waiting[:size].tolist()
            waiting = waiting[size:]
