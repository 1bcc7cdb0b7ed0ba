"""Numbered samples, and the batches that are drawn from them."""

import copy
from array import array
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Self

import numpy as np

from quantize.data.labels import label_format
from quantize.data.next_tokens import with_next_tokens
from quantize.data.scratch import Scratch
from quantize.data.tables import Table
from rewrites.errors import QuantizeError
from rewrites.values import Array

Place = tuple[int, int]  # A table's number and a row in it.
# A language model's logits take up to 1 MB for each token, so its batches hold no more tokens than this.
_TOKENS_IN_A_BATCH = 256


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Array]  # By input name, C-contiguous and in the model's types.
    labels: Array | None  # int64 class indices or float32 targets, with as many rows as the inputs.
    count: int  # Real samples. Any further rows repeat them, to fill a fixed batch size.
    places: tuple[Place, ...] = ()  # Which sample each row is.
    shared: frozenset[str] = frozenset()  # The inputs that have no row for each sample.

    @property
    def real_rows(self) -> slice:
        """The rows of a result that are no repeats. Those of a whole run may be many, such as one for each node."""
        return slice(self.count if self.count < len(self.places) else None)

    def reordered(self, order: Array) -> dict[str, Array]:
        """The inputs for these rows."""
        return {name: x if name in self.shared else x[order] for name, x in self.inputs.items()}


class Order:
    """Where each sample lies. It keeps runs, so it does not grow while the table stays the same."""

    def __init__(self) -> None:
        self.count = 0
        self._starts, self._tables, self._rows = array("q"), array("q"), array("q")

    def append(self, table: int, first_row: int, count: int) -> None:
        if not self._tables or self._tables[-1] != table:
            self._starts.append(self.count)
            self._tables.append(table)
            self._rows.append(first_row)
        self.count += count

    def place(self, index: int) -> Place:
        if not 0 <= index < self.count:
            raise IndexError(f"there is no sample {index} among {self.count}")
        run = bisect_right(self._starts, index) - 1
        return self._tables[run], self._rows[run] + index - self._starts[run]


class Samples:
    """Checked data for one model, from `open_samples`."""

    def __init__(self, tables: Sequence[Table], scratch: Scratch, order: Order | None = None) -> None:
        if order is None:
            order = Order()
            for number, table in enumerate(tables):
                order.append(number, 0, len(table))
        self.tables, self.signature, self._order = tables, tables[0].signature, order
        self._scratch = scratch  # Its files live as long as this reference.
        self._shapes = [table.shapes for table in tables]
        self._shared = frozenset(spec.name for spec in self.signature.inputs if not spec.batched)
        # Whole runs never share a batch, so they need not agree on anything.
        self._must_agree = [] if self.signature.whole_runs else sorted(self._shared)
        self._labels = label_format(tables)
        self.labelled = self._labels is not None
        self.label_range = self._labels.index_range if self._labels else None
        # If the labels are the numbers of folders, these are the folders' names.
        self.class_folders = tables[0].class_folders
        # If the labels' key only looks like one, this is it.
        self.guessed_key = tables[0].guessed_key
        # Whether it is a language model in which no token sees a later one.
        self.is_causal = False
        self._tokens_in_a_batch = _TOKENS_IN_A_BATCH

    def __len__(self) -> int:
        return self._order.count

    @cached_property
    def uniform(self) -> bool:
        """Whether any samples can share a batch: they have one shape, and agree on every scalar input."""
        if not self._must_agree:
            return len(set(self._shapes)) == 1
        kinds = (self._kind(self._order.place(index)) for index in range(len(self)))
        first = next(kinds)
        return all(kind == first for kind in kinds)

    @cached_property
    def sequence_length(self) -> int | None:
        """For a language model, the most tokens that a sample has."""
        tokens = self.signature.tokens
        if tokens is None or not self.signature.predicts_tokens:
            return None
        return max(table.inputs[tokens.ids].shape[-1] for table in self.tables)

    def within_tokens(self, count: int, tokens: int | None = None) -> int:
        """Limit a number of samples to those that hold so many tokens, or a batch's, if this is a language model."""
        if not self.sequence_length:
            return count
        return min(count, max((tokens or self._tokens_in_a_batch) // self.sequence_length, 1))

    def in_batches_of_tokens(self, tokens: int) -> Self:
        """The same samples with another limit, for runs that stop short of the logits."""
        other = copy.copy(self)
        other._tokens_in_a_batch = tokens
        return other

    def with_labels_from_text(self) -> "Samples":
        """For a causal model without labels, the same samples with each next token as the label."""
        if self.labelled or not self.is_causal:
            return self
        tables = [with_next_tokens(table, makes_labels=True) for table in self.tables]
        labelled = Samples(tables, self._scratch, self._order)
        labelled.is_causal = True
        return labelled

    def shuffled(self, most: int) -> list[int]:
        """Up to `most` indices from all over the data, which are the same in every call."""
        return list(map(int, np.random.default_rng(0).choice(len(self), min(most, len(self)), replace=False)))

    def batches(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        """Exactly these samples, up to `size` to a batch unless the model fixes that, and in order if `uniform`."""
        if size < 1:
            raise QuantizeError(f"the batch size is {size}; it must be at least 1")
        size = self.signature.batch_size or self.within_tokens(size)
        waiting: dict[Hashable, list[Place]] = {}
        for index in indices:
            place = self._order.place(int(index))
            kind = None if self.uniform else self._kind(place)
            waiting.setdefault(kind, []).append(place)
            if len(waiting[kind]) == size:
                yield self._read(waiting.pop(kind))
        for places in waiting.values():
            yield self._read(places)

    def _kind(self, place: Place) -> Hashable:
        """What the samples of a batch must have in common."""
        number, row = place
        values = (self.tables[number].inputs[name].take(np.array([row])) for name in self._must_agree)
        return self._shapes[number], *(tuple(value.ravel().tolist()) for value in values)

    def _read(self, places: list[Place]) -> Batch:
        padded = [places[i % len(places)] for i in range(self.signature.batch_size or len(places))]
        runs = [
            (self.tables[number], np.array([row for _, row in run]))
            for number, run in groupby(padded, key=lambda place: place[0])
        ]
        inputs = {}
        for spec in self.signature.inputs:
            parts = [
                np.ascontiguousarray(table.inputs[spec.name].take(rows), spec.dtype) for table, rows in runs
            ]
            inputs[spec.name] = _join(parts) if spec.batched else parts[0][0, ...]
        labels = None
        if form := self._labels:
            labels = _join([form.convert(table.labels.take(rows)) for table, rows in runs if table.labels])
            if self.signature.whole_runs and not form.one_per_sample:
                labels = labels[0]
        return Batch(inputs, labels, len(places), tuple(padded), self._shared)


def _join(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
