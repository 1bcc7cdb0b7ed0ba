"""The processes that share a job. Each must make the same calls, in the same order."""

import contextlib
import platform
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rewrites.values import Array

_T = TypeVar("_T")


class Ranks:
    """A single process. `runtime.mpi` has the subclass for several."""

    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        """Whether this is the rank that reads checkpoints, writes and prints."""
        return self.rank == 0

    def share_of(self, items: Sequence[_T], unit: int = 1) -> Sequence[_T]:
        """This rank's slice of the items, cut at multiples of `unit` if that leaves some for each rank."""
        units = -(-len(items) // unit)
        if units < self.size:
            units, unit = len(items), 1
        start, stop = (-(-units * rank // self.size) * unit for rank in (self.rank, self.rank + 1))
        return items[start:stop]

    def gather(self, item: _T) -> list[_T]:
        """The item from each rank, in the order of the ranks."""
        return [item]

    def broadcast(self, item: _T) -> _T:
        """The item that rank 0 passed."""
        return item

    def add_up(self, array: Array) -> None:
        """Overwrite a contiguous array with its sum over the ranks."""

    def threads(self, wanted: int) -> int:
        """How many threads this rank takes, where 0 stands for one per core."""
        return wanted

    def local_rank(self) -> int | None:
        """This rank's place among those on its machine. None if it is alone there."""
        machines = self.gather(platform.node())
        own = machines[self.rank]
        return machines[: self.rank].count(own) if machines.count(own) > 1 else None

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A context in which an exception on one rank is raised on all."""
        yield


ALONE = Ranks()
