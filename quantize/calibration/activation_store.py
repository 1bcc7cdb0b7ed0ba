"""Holds the batches of the tensors that a sweep has computed: in memory while they fit, and then on disk."""

import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from quantize.data.conversion import stored_type
from rewrites.values import Array

# The allocator reuses the memory of smaller arrays by itself.
_FEWEST_BYTES_TO_RECYCLE = 1 << 17


@dataclass(eq=False)
class StoredTensor:
    """The first batches are `in_memory`, and the others in the file."""

    path: Path
    in_memory: list[Array] = field(default_factory=list)
    on_disk: int = 0
    largest_bytes: int = 0

    def __iter__(self) -> Iterator[Array]:
        yield from self.in_memory
        if self.on_disk:
            with self.path.open("rb") as file:
                for _ in range(self.on_disk):
                    array = np.load(file)
                    yield array.view(stored_type(array.dtype))


class ActivationStore:
    def __init__(self, folder: Path, memory_bytes: int) -> None:
        self._paths = (folder / f"{number}.npy" for number in itertools.count())
        self._room = memory_bytes
        self._spare: list[Array] = []

    def copy(self, batch: Array) -> Array:
        """Copy it into the memory of a batch that nobody holds any more, as fresh pages cost more than the copy."""
        if batch.nbytes < _FEWEST_BYTES_TO_RECYCLE or batch.dtype.hasobject:
            return np.array(batch)
        fitting = [index for index, each in enumerate(self._spare) if each.nbytes >= batch.nbytes]
        if fitting:
            buffer = self._spare.pop(min(fitting, key=lambda index: self._spare[index].nbytes))
        else:
            del self._spare[-1:]
            buffer = np.empty(batch.nbytes, np.uint8)
        # All views of this array keep it alive, and not the buffer behind it.
        flat = np.frombuffer(buffer.data, batch.dtype, batch.size)
        weakref.finalize(flat, self._spare.append, buffer)
        flat.reshape(batch.shape)[...] = batch
        return flat.reshape(batch.shape)

    def new(self) -> StoredTensor:
        return StoredTensor(next(self._paths))

    def append(self, tensor: StoredTensor, batch: Array) -> None:
        tensor.largest_bytes = max(tensor.largest_bytes, batch.nbytes)
        if tensor.on_disk or batch.nbytes > self._room:
            with tensor.path.open("ab") as file:
                np.save(file, batch)
            tensor.on_disk += 1
        else:
            self._room -= batch.nbytes
            # All readers get this same array.
            tensor.in_memory.append(view := batch.view())
            view.flags.writeable = False

    def remove(self, tensor: StoredTensor) -> None:
        self._room += sum(batch.nbytes for batch in tensor.in_memory)
        if tensor.on_disk:
            tensor.path.unlink()
