"""Which samples judge, and in which order the others train."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from rewrites.values import Array

_HELD_OUT_SHARE = 10
_MOST_HELD_OUT = 512
# Fewer judges than this would pick a state by chance.
_FEWEST_HELD_OUT = 8


@dataclass(frozen=True)
class Split:
    training: Array
    validation: list[int]
    held_out: bool
    seed: int

    @classmethod
    def of(cls, count: int, seed: int, others: int | None = None) -> Self:
        """If so many `others` are given to judge on, `validation` numbers those, and all of `count` train."""
        order = np.random.default_rng(seed).permutation(count)
        if others is not None:
            return cls(order, list(range(others)), held_out=True, seed=seed)
        held = min(count // _HELD_OUT_SHARE, _MOST_HELD_OUT)
        if held < _FEWEST_HELD_OUT:
            return cls(order, list(range(count)), held_out=False, seed=seed)
        return cls(order[held:], sorted(order[:held].tolist()), held_out=True, seed=seed)

    def batches(self, size: int) -> Iterator[list[int]]:
        """Indices without end, epoch after shuffled epoch. A batch may span epochs, and so repeat samples."""
        rng, waiting = np.random.default_rng([self.seed, 1]), self.training[:0]
        while True:
            while len(waiting) < size:
                waiting = np.concatenate([waiting, rng.permutation(self.training)])
            yield waiting[:size].tolist()
            waiting = waiting[size:]
