"""Ranks that communicate over MPI.

Before each exchange the ranks check in: each sends what it is about to do, or that it has failed. A failure
thus reaches the others wherever they wait, and all of them exit cleanly.
"""

import contextlib
import platform
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np

from quantize.runtime.ranks import ALONE, Ranks
from rewrites.errors import QuantizeError
from rewrites.processes import usable_cores
from rewrites.values import Array

if TYPE_CHECKING:
    from mpi4py import MPI

Communicator: TypeAlias = "MPI.Intracomm"
_T = TypeVar("_T")

# A rank sends one of these codes when it checks in. Before a sum, it sends the number of bytes instead.
_FAILED, _GATHERING, _BROADCASTING, _LEAVING = -1, -2, -3, -4
# MPI waits by spinning, which would take the core from a rank that has work. Our ranks sleep after a moment.
_SPIN_SECONDS, _LONGEST_NAP_SECONDS = 0.001, 0.02
# Chunks keep MPI's own buffer in the cache: a sum of 47 MB took a third of the time that it took in one piece.
_NUMBERS_AT_ONCE = 1 << 20


class MpiRanks(Ranks):
    def __init__(self, communicator: Communicator) -> None:
        self.rank, self.size = communicator.rank, communicator.size
        self._communicator = communicator
        self._talking = self._failure_is_known = False
        self._depth = 0

    def gather(self, item: _T) -> list[_T]:
        with self._exchange(_GATHERING):
            return self._communicator.allgather(item)

    def broadcast(self, item: _T) -> _T:
        from mpi4py.util import pkl5  # It has no limit of 2 GB.

        with self._exchange(_BROADCASTING):
            received: _T = pkl5.Intracomm(self._communicator).bcast(item if self.leads else None)
        return item if self.leads else received

    def add_up(self, array: Array) -> None:
        from mpi4py import MPI

        assert array.flags.c_contiguous
        with self._exchange(array.nbytes):
            for start in range(0, array.size, _NUMBERS_AT_ONCE):
                self._communicator.Allreduce(MPI.IN_PLACE, array.ravel()[start : start + _NUMBERS_AT_ONCE])

    def threads(self, wanted: int) -> int:
        """This rank's number of threads. By default, ranks that may run on the same cores divide them."""
        cores = usable_cores()
        place = platform.node(), cores
        neighbours = self.gather(place).count(place)
        return wanted or max(len(cores) // neighbours, 1)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        if not self._depth:
            self._failure_is_known = False
        self._depth += 1
        try:
            yield
            with self._exchange(_LEAVING):
                pass
        except BaseException as error:
            self._announce(error)
            raise
        finally:
            self._depth -= 1

    def _announce(self, error: BaseException) -> None:
        if self._failure_is_known:
            return
        if not self._talking:
            try:
                self._check_in(_FAILED)
                self._explanations(str(error) if isinstance(error, QuantizeError) else repr(error))
                return
            except BaseException as interruption:
                error = interruption
        # The others are in the middle of an exchange that this rank will never finish.
        self._communicator.Abort(130 if isinstance(error, KeyboardInterrupt) else 2)

    @contextlib.contextmanager
    def _exchange(self, purpose: int) -> Iterator[None]:
        self._talking = True
        purposes = self._check_in(purpose)
        if len(set(purposes)) > 1:
            failures = self._explanations(None)
            self._talking = False
            raise QuantizeError(
                next(
                    (f"on rank {rank}: {failure}" for rank, failure in enumerate(failures) if failure),
                    "the ranks have gone different ways; give all the same release, arguments and kind of processor",
                )
            )
        yield
        self._talking = False

    def _explanations(self, own: str | None) -> list[str | None]:
        self._failure_is_known = True
        return self._communicator.allgather(own)

    def _check_in(self, purpose: int) -> list[int]:
        own, purposes = np.array([purpose], np.int64), np.empty(self.size, np.int64)
        request, start = self._communicator.Iallgather(own, purposes), time.monotonic()
        while not request.Test():
            if (waited := time.monotonic() - start) > _SPIN_SECONDS:
                time.sleep(min(waited / 32, _LONGEST_NAP_SECONDS))
        return list(map(int, purposes))


def ranks_of(communicator: "Communicator | None") -> Ranks:
    if communicator is None:
        return ALONE
    if not hasattr(communicator, "Iallgather"):
        raise QuantizeError(
            f"the communicator is {communicator!r}; pass one of mpi4py's, such as MPI.COMM_WORLD"
        )
    return MpiRanks(communicator) if communicator.size > 1 else ALONE
