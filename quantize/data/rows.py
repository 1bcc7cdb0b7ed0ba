"""Arrays that are read a few rows at a time, wherever they lie."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from rewrites.errors import QuantizeError
from rewrites.values import Array

CHUNK_BYTES = 1 << 20


class Rows(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def take(self, rows: Array) -> Array:
        """A new array of these positions along axis 0."""


@dataclass(frozen=True, slots=True)
class MemoryRows:
    array: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    def take(self, rows: Array) -> Array:
        taken: Array = self.array[rows]  # np.take would first copy all of an array that is not contiguous.
        return taken


@dataclass(frozen=True, slots=True)
class FileRows:
    """Rows stored one after another. No memory map, whose pages would stay resident, and no open file."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_rows: bool = False

    def take(self, rows: Array) -> Array:
        inner = self.shape[1:]
        row_bytes = math.prod(inner) * self.dtype.itemsize
        stored = np.empty((len(rows), row_bytes), np.uint8)
        if stored.size:
            self._read_into(stored, rows)
        values = stored.reshape(-1).view(self.dtype)
        if self.fortran_rows:
            return np.moveaxis(values.reshape(len(rows), *inner[::-1]).T, -1, 0)
        return values.reshape(len(rows), *inner)

    def _read_into(self, stored: Array, rows: Array) -> None:
        jumps = (np.flatnonzero(np.diff(rows) != 1) + 1).tolist()
        try:
            with self.path.open("rb") as file:
                for start, stop in pairwise([0, *jumps, len(rows)]):
                    file.seek(self.offset + int(rows[start]) * stored.shape[1])
                    if file.readinto(stored[start:stop].data) < stored[start:stop].nbytes:
                        raise OSError("it has become shorter")
        except OSError as error:
            raise QuantizeError(
                f"cannot read '{self.path}' any more ({error.strerror or error}); "
                "leave the data unchanged until the run ends"
            ) from error


@dataclass(frozen=True, slots=True)
class OneRow:
    """All of another array, as a single row."""

    rows: Rows

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, *self.rows.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.rows.dtype

    def take(self, rows: Array) -> Array:
        taken: Array = whole(self.rows)[None][rows]
        return taken


@dataclass(frozen=True, slots=True)
class ZeroRows:
    """Zeros, which take neither memory nor disk until they are read."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def take(self, rows: Array) -> Array:
        return np.zeros((len(rows), *self.shape[1:]), self.dtype)


def whole(rows: Rows) -> Array:
    """All of a small array."""
    return rows.array if isinstance(rows, MemoryRows) else rows.take(np.arange(rows.shape[0]))


def chunks(rows: Rows) -> Iterator[tuple[int, Array]]:
    """All rows in small pieces, each with the position of its first row."""
    row_bytes = 8 * max(1, math.prod(rows.shape[1:]))  # Checks may widen a value to 8 bytes.
    step = max(1, CHUNK_BYTES // row_bytes)
    for start in range(0, rows.shape[0], step):
        yield start, rows.take(np.arange(start, min(start + step, rows.shape[0])))
