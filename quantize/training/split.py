"""Splits the samples into training and validation, and shuffles the training samples into batches."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from quantize.calibration.held_out import MOST_HELD_OUT
from rewrites.values import Array


@dataclass(frozen=True)
class Split:
    training: Array
    validation: list[int]
    held_out: bool
    seed: int

    @classmethod
    def of(cls, count: int, held: int, seed: int, is_fitted: Callable[[int], bool] = lambda _: False) -> Self:
        """Hold out the first of the samples that calibration holds out for this seed, unless it was fitted on them.

        If there are none, all samples serve for both, and validation proves nothing.
        """
        order = np.random.default_rng(seed).permutation(count)
        unseen = sorted(itertools.islice(itertools.filterfalse(is_fitted, order.tolist()), held))
        if not unseen:
            return cls(order, sorted(order[:MOST_HELD_OUT].tolist()), held_out=False, seed=seed)
        return cls(order[~np.isin(order, unseen)], unseen, held_out=True, seed=seed)

    @classmethod
    def beside(cls, count: int, others: int, seed: int) -> Self:
        """Train on all samples. `validation` indexes the `others`."""
        return cls(np.random.default_rng(seed).permutation(count), list(range(others)), True, seed)

    def batches(self, size: int) -> Iterator[list[int]]:
        """Yield batches of indices forever, shuffling each epoch. A batch may span epochs, and so repeat samples."""
        rng, waiting = np.random.default_rng([self.seed, 1]), self.training[:0]
        while True:
            while len(waiting) < size:
                waiting = np.concatenate([waiting, rng.permutation(self.training)])
            yield waiting[:size].tolist()
            waiting = waiting[size:]
