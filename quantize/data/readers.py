"""onnxruntime's `CalibrationDataReader`, and whatever else has its `get_next`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

from rewrites.errors import QuantizeError


@runtime_checkable
class Reader(Protocol):
    def get_next(self) -> Mapping[str, Any] | None:
        """Return the next batch, or None at the end."""


@contextlib.contextmanager
def reading(reader: Reader) -> Iterator[Iterator[object]]:
    """Give the reader's batches. One that can rewind is read from its start, and is left there."""
    if isinstance(reader, type):
        raise QuantizeError(f"the data is the class {reader.__name__}; give an instance of it")
    rewind = getattr(reader, "rewind", lambda: None)
    rewind()
    try:
        yield _batches(reader)
    finally:
        rewind()


def _batches(reader: Reader) -> Iterator[object]:
    batch = reader.get_next()
    if _is_end(batch):
        raise QuantizeError("the reader has no samples, or was read to its end before; give a new one")
    while not _is_end(batch):
        yield batch
        batch = reader.get_next()


def _is_end(batch: object) -> bool:
    """onnxruntime also takes an empty mapping for the end."""
    return batch is None or (isinstance(batch, Mapping) and not batch)
