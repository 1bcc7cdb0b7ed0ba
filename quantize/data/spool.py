"""Copying batches to disk, so that what can be read only once and in order can be read at random."""

import math
import operator
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantize.data.rows import FileRows, Rows, ZeroRows, chunks
from quantize.data.samples import Order
from quantize.data.scratch import Scratch
from quantize.data.tables import Table
from rewrites.errors import QuantizeError

MAX_BATCHES = 100_000
MAX_BYTES = 16 << 30


def limited(batches: Iterable[object], scratch: Scratch) -> Iterator[object]:
    """The batches of an iterable that may never end."""
    most = max(MAX_BATCHES, operator.length_hint(batches))
    for number, batch in enumerate(batches):
        if number == most or scratch.bytes_written > MAX_BYTES:
            limit = f"{most:,} batches" if number == most else f"{MAX_BYTES / 2**30:g} GiB"
            raise QuantizeError(
                f"the data goes on past the limit of {limit} for an iterable; "
                "end it with itertools.islice, or save it as .npz files"
            )
        yield batch


def spool(tables: Iterable[Table], scratch: Scratch) -> tuple[list[Table], Order]:
    """Gather the samples in one table on disk for each shape, and remember the order they came in."""
    piles: dict[Hashable, _Pile] = {}
    order = Order()
    for table in tables:
        zeros = tuple(isinstance(rows, ZeroRows) for rows in table.inputs.values())
        key: Hashable = table.shapes, zeros, None if table.labels is None else table.labels.dtype.str
        if key not in piles:
            inputs = {
                spec.name: _empty_like(table.inputs[spec.name], spec.dtype, scratch)
                for spec in table.signature.inputs
            }
            labels = None if table.labels is None else _empty_like(table.labels, table.labels.dtype, scratch)
            piles[key] = _Pile(len(piles), replace(table, inputs={}, labels=None), inputs, labels)
        pile = piles[key]
        order.append(pile.number, pile.count, len(table))
        pile.append(table, scratch)
    return [
        replace(pile.first, inputs=dict(pile.inputs), labels=pile.labels) for pile in piles.values()
    ], order


@dataclass
class _Pile:
    """A table that is still growing."""

    number: int
    first: Table  # The first table of the pile, without its arrays.
    inputs: dict[str, FileRows | ZeroRows]
    labels: FileRows | ZeroRows | None
    count: int = 0

    def append(self, table: Table, scratch: Scratch) -> None:
        self.inputs = {name: _extend(rows, table.inputs[name], scratch) for name, rows in self.inputs.items()}
        if self.labels and table.labels:
            self.labels = _extend(self.labels, table.labels, scratch)
        self.count += len(table)


def _empty_like(rows: Rows, dtype: np.dtype[Any], scratch: Scratch) -> FileRows | ZeroRows:
    if isinstance(rows, ZeroRows):
        return ZeroRows((0, *rows.shape[1:]), dtype)
    return FileRows(scratch.new_file(), 0, (0, *rows.shape[1:]), dtype)


def _extend(stored: FileRows | ZeroRows, more: Rows, scratch: Scratch) -> FileRows | ZeroRows:
    count, *inner = stored.shape
    if isinstance(stored, ZeroRows):
        return replace(stored, shape=(count + more.shape[0], *inner))
    row_bytes = math.prod(inner) * stored.dtype.itemsize
    pieces = (
        ((count + start) * row_bytes, values.astype(stored.dtype).tobytes()) for start, values in chunks(more)
    )
    scratch.write(stored.path, pieces)
    return replace(stored, shape=(count + more.shape[0], *inner))
