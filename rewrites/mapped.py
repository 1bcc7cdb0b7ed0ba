"""Weights that lie in files, and take memory only while they are read."""

import contextlib
import mmap
import tempfile
import weakref
from pathlib import Path
from typing import IO

import numpy as np

from rewrites.values import Array

# A spill keeps this much in memory, so that a small model needs no disk.
IN_MEMORY_BYTES = 64 << 20
# Each mapping holds a file descriptor, so arrays share files of this size.
_FILE_BYTES = 256 << 20
_ALIGNMENT = 64

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def _map(file: IO[bytes]) -> mmap.mmap:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _mappings.add(mapping)
    return mapping


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return _map(file)


def release_pages() -> None:
    """Give back the memory of all mapped weights. They are read again when they are next used."""
    for mapping in _mappings if hasattr(mmap, "MADV_DONTNEED") else ():
        mapping.madvise(mmap.MADV_DONTNEED)


class Spill:
    """Moves arrays to unnamed temporary files, which vanish with the last of their arrays."""

    def __init__(self) -> None:
        self._room, self._end = IN_MEMORY_BYTES, 0
        self._open: tuple[IO[bytes], mmap.mmap] | None = None

    def keep(self, array: Array) -> Array:
        """Return a read-only array of the same values. If the disk is full, it stays in memory."""
        self._room -= array.nbytes
        if self._room < 0 and array.nbytes > mmap.PAGESIZE:
            with contextlib.suppress(OSError):
                return self._written(np.ascontiguousarray(array))
        return array

    def _written(self, array: Array) -> Array:
        if self._open is None or self._end + array.nbytes > len(self._open[1]):
            new = tempfile.TemporaryFile(prefix="onnx-qat-")  # noqa: SIM115 - it lives as long as the spill
            weakref.finalize(self, _close, new)
            new.truncate(max(array.nbytes, _FILE_BYTES))
            self._open, self._end = (new, _map(new)), 0
        (file, mapping), start = self._open, self._end
        self._end += array.nbytes + -array.nbytes % _ALIGNMENT
        file.seek(start)
        file.write(array.reshape(-1).view(np.uint8).data)
        file.flush()
        return np.frombuffer(mapping, array.dtype, array.size, start).reshape(array.shape)


def _close(file: IO[bytes]) -> None:
    """Closing tries once more to write what did not fit on the disk."""
    with contextlib.suppress(OSError):
        file.close()
