"""Finds out whether this process is a rank of a launcher such as mpiexec, without starting MPI.

A launcher's variables pass to every descendant of a rank, but MPI can start only once for each rank. A second
start aborts or hangs, and raises nothing that could be caught.
"""

import contextlib
import os
import select
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from quantize.runtime.mpi import ranks_of
from quantize.runtime.ranks import ALONE, Ranks
from rewrites.errors import QuantizeError

# These variables are set by MPICH and its relatives, by Open MPI, and by Slurm with PMIx.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK")
_LOCAL_RANK_VARIABLES = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", *_RANK_VARIABLES)


class Launch:
    def __init__(self) -> None:
        # Without PMIx, the tasks of a Slurm step have nothing to do with each other.
        self._size = _first_number(_SIZE_VARIABLES if "PMIX_RANK" in os.environ else _SIZE_VARIABLES[:2])
        self._is_wrapped = False
        # Whether an earlier program on this rank has started MPI and ended it.
        self.is_used_up = False
        if self._size > 1 and not _runs_mpi():
            ancestors = list(_ancestors_on_this_rank())
            self._is_wrapped = bool(ancestors)
            if any(map(_is_a_program_of_its_own, ancestors)) or _has_lost_connection():
                self._size = 1
            else:
                self.is_used_up = _launcher_has_hung_up()
        # Until the ranks have found each other, the first on each machine speaks for them.
        self.prints = self._size <= 1 or _first_number(_LOCAL_RANK_VARIABLES) == 0

    def join(self, shares_work: bool) -> Ranks | None:
        """The processes that run the command together. None if this one has no part in it."""
        if self.is_used_up:
            return ALONE if _first_number(_RANK_VARIABLES) == 0 else None
        # A script may run the command on only some ranks, or need MPI for a later one.
        is_alone = self._size <= 1 or (self._is_wrapped and not shares_work)
        ranks = ALONE if is_alone else self._start_mpi()
        self.prints = ranks.leads
        return ranks

    def _start_mpi(self) -> Ranks:
        about = f"an MPI launcher started {self._size} ranks, but"
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise QuantizeError(
                f"{about} mpi4py or its MPI library is missing; run pip install 'onnx-qat[mpi]', or start one process"
            ) from error
        if MPI.COMM_WORLD.size != self._size:
            raise QuantizeError(
                f"{about} mpi4py sees {MPI.COMM_WORLD.size}; use the mpiexec of mpi4py's MPI library"
            )
        return ranks_of(MPI.COMM_WORLD)


def _first_number(variables: tuple[str, ...]) -> int:
    return next((int(text) for name in variables if (text := os.environ.get(name, "")).isdecimal()), 0)


def _runs_mpi() -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()


def _ancestors_on_this_rank() -> Iterator[Path]:
    """The folders in /proc of the processes between the launcher and this one. Only Linux has them."""
    own = {os.fsencode(f"{name}={os.environ[name]}") for name in _RANK_VARIABLES if name in os.environ}
    process = Path("/proc", str(os.getppid()))
    with contextlib.suppress(OSError):
        while own and own <= set((process / "environ").read_bytes().split(b"\0")):
            yield process
            process = Path("/proc", (process / "stat").read_bytes().rpartition(b")")[2].split()[1].decode())


def _is_a_program_of_its_own(process: Path) -> bool:
    """Whether it uses MPI or is Python, unlike a shell or `time`, which hand their place as a rank on."""
    with contextlib.suppress(OSError):
        is_python = (process / "exe").readlink().name.startswith("python")
        return is_python or b"/libmpi" in (process / "maps").read_bytes()
    return False


def _has_lost_connection() -> bool:
    """MPICH's launcher hands each rank a socket, which most programs close before they start another."""
    if not (descriptor := _first_number(("PMI_FD",))):
        return False
    try:
        return not stat.S_ISSOCK(os.fstat(descriptor).st_mode)
    except OSError:
        return True


def _launcher_has_hung_up() -> bool:
    """It closes that socket when MPI ends. Before MPI starts, there is nothing to read from it."""
    if not (descriptor := _first_number(("PMI_FD",))):
        return False
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))
