"""Checking the arrays of one file, mapping or batch against the model."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from quantize.data.conversion import check_values, require_numbers
from quantize.data.rows import MemoryRows, Rows, whole
from quantize.data.signature import LABELS, Input, Signature, fits
from rewrites.errors import QuantizeError


@dataclass(frozen=True, slots=True)
class Table:
    """Samples of one shape. Every array has a row for each, even where all share one value."""

    source: str
    inputs: dict[str, Rows]
    labels: Rows | None
    # If the labels are the numbers of folders, these are the folders' names.
    class_folders: tuple[str, ...] = ()

    def __len__(self) -> int:
        return next(iter(self.inputs.values())).shape[0]

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        labels = [] if self.labels is None else [self.labels]
        return tuple(rows.shape[1:] for rows in [*self.inputs.values(), *labels])


def checked_table(
    keys: Collection[str], load: Callable[[str], Rows], signature: Signature, source: str
) -> Table:
    """Load those arrays that the model reads, and no others, and refuse what it cannot be fed."""
    matched = signature.match(keys, source)
    arrays = {name: load(key) for name, key in matched.items()}
    called = {name: f"'{key}' in {source}" for name, key in matched.items()}
    for name, rows in arrays.items():
        require_numbers(rows.dtype, called[name])
    labels = None if LABELS in signature.names else arrays.pop(LABELS, None)

    for spec in signature.inputs:
        if spec.batched:
            spec.check_shape(arrays[spec.name].shape, called[spec.name])
        else:
            arrays[spec.name] = _with_sample_axis(arrays[spec.name], spec, called[spec.name])
    leader = next((spec for spec in signature.inputs if spec.batched), None)
    longest = leader.name if leader else max(arrays, key=lambda name: arrays[name].shape[0])
    count = arrays[longest].shape[0]

    def require_count(rows: Rows, name: str) -> None:
        if rows.shape[:1] != (count,):
            has = f"{rows.shape[0]} samples" if rows.shape else "no sample axis"
            raise QuantizeError(
                f"{called[name]} has {has}, but '{matched[longest]}' has {count}; "
                "give every array the same number of samples on axis 0"
            )

    if labels is not None:
        require_count(labels, LABELS)
        check_values(
            labels, np.dtype(np.float32) if labels.dtype.kind == "f" else labels.dtype, called[LABELS]
        )
    inputs = {}
    for spec in signature.inputs:
        rows = arrays[spec.name]
        shared = not spec.batched and rows.shape[0] == 1
        if not shared:
            require_count(rows, spec.name)
        check_values(rows, spec.dtype, called[spec.name])
        inputs[spec.name] = (
            MemoryRows(np.broadcast_to(whole(rows), (count, *rows.shape[1:]))) if shared else rows
        )
    return Table(source, inputs, labels)


def _with_sample_axis(rows: Rows, spec: Input, what: str) -> Rows:
    """An input without a batch dimension is given either once or for each sample."""
    dims = spec.dims or ()
    if rows.shape and fits(rows.shape[1:], dims):
        return rows
    if fits(rows.shape, dims):
        return MemoryRows(whole(rows)[None])
    if dims == (1,) and len(rows.shape) <= 1:
        return MemoryRows(whole(rows).reshape(-1, 1))
    raise spec.wrong_shape(rows.shape, what, "give one value of that shape, or one for each sample")
