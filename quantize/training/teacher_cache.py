"""The teacher's outputs by sample.

Their last bits may depend on the batch that they were computed in. So checkpoints store them, which keeps a
resumed run bit-identical, and all ranks hold the same ones, which also avoids computing them twice.
"""

import itertools
from collections.abc import Hashable, Mapping

import numpy as np

from quantize.data.samples import Place
from quantize.runtime.ranks import Ranks
from rewrites.values import Array

# Python needs about this much memory for an array beside its data.
_OVERHEAD_BYTES = 256


class TeacherCache:
    def __init__(self, capacity: int) -> None:
        self.outputs: dict[Place, list[Array]] = {}
        self._capacity = self._room = capacity
        # The other ranks also have the first `_shared` entries.
        self._shared = 0

    def keep(self, place: Place, outputs: list[Array]) -> None:
        if place not in self.outputs and (size := _size(outputs)) <= self._room:
            self.outputs[place] = [y.copy() for y in outputs]
            self._room -= size

    def share(self, ranks: Ranks) -> None:
        if ranks.size == 1:
            return
        news = [self.outputs.popitem() for _ in range(len(self.outputs) - self._shared)]
        self._room += sum(_size(outputs) for _, outputs in news)
        for place, outputs in itertools.chain(*ranks.gather(news)):
            self.keep(place, outputs)
        self._shared = len(self.outputs)

    def as_arrays(self) -> dict[str, Array]:
        """Group the samples by their outputs' shapes, and return each group's places and stacked outputs."""
        groups: dict[Hashable, list[Place]] = {}
        for place, outputs in self.outputs.items():
            groups.setdefault(tuple(y.shape for y in outputs), []).append(place)
        arrays: dict[str, Array] = {}
        for group, places in enumerate(groups.values()):
            stacks = [np.array(each) for each in zip(*map(self.outputs.__getitem__, places), strict=True)]
            arrays |= {f"{group}/{i}": array for i, array in enumerate([np.array(places, np.int64), *stacks])}
        return arrays

    def restore(self, arrays: Mapping[str, Array]) -> None:
        self.outputs.clear()
        self._room = self._capacity
        for _, names in itertools.groupby(arrays, key=lambda name: name.partition("/")[0]):
            places, *stacks = (arrays[name] for name in names)
            for index, (table, row) in enumerate(places.tolist()):
                self.keep((table, row), [stack[index, ...] for stack in stacks])
        self._shared = len(self.outputs)


def _size(outputs: list[Array]) -> int:
    return sum(y.nbytes + _OVERHEAD_BYTES for y in outputs)
