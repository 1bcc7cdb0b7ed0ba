"""Checking the arrays of one file, mapping or batch against the model."""

from dataclasses import dataclass, replace

import numpy as np

from quantize.data.conversion import check_values, is_floating
from quantize.data.keys import Arrays
from quantize.data.rows import MemoryRows, OneRow, Rows, whole
from quantize.data.signature import LABELS, Input, Signature, fits
from rewrites.errors import QuantizeError


@dataclass(frozen=True, slots=True)
class Table:
    """Samples of one shape. Every array has a row for each, even where all share one value."""

    source: str
    signature: Signature
    inputs: dict[str, Rows]
    labels: Rows | None = None
    # If the labels are the numbers of folders, these are the folders' names.
    class_folders: tuple[str, ...] = ()
    # If the labels' key only looks like one, this is it.
    guessed_key: str | None = None
    # Why an array that looks like labels is not read.
    unread_labels: str | None = None

    def __len__(self) -> int:
        return next(iter(self.inputs.values())).shape[0]

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        labels = [] if self.labels is None else [self.labels]
        return tuple(rows.shape[1:] for rows in [*self.inputs.values(), *labels])


def table_of_inputs(arrays: Arrays, signature: Signature) -> Table:
    """Refuse what the model cannot be fed. The labels are left to `with_labels`."""
    _require_same_defaults(arrays, signature)
    stacked = is_stacked(arrays, signature)
    given: dict[str, Rows] = {}
    for spec in signature.inputs:
        rows = given[spec.name] = arrays.inputs[spec.name]
        if spec.batched:
            spec.check_shape(rows.shape, arrays.called(spec.name))
        elif spec.dims is not None or not stacked:
            given[spec.name] = _with_sample_axis(rows, spec, arrays.called(spec.name))
    if signature.whole_runs:
        _require_one_form(arrays, signature)
    counted = [spec for spec in signature.inputs if not spec.is_shared(given[spec.name].shape[0])]
    leader = min(counted or signature.inputs, key=lambda spec: not spec.batched).name
    count = given[leader].shape[0]
    for spec in counted:
        _require_count(given[spec.name], count, arrays.called(spec.name), arrays.keys.get(leader, leader))
    for spec in signature.inputs:
        rows = given[spec.name]
        check_values(rows, spec.dtype, arrays.called(spec.name), spec.is_mask)
        if rows.shape[0] != count:
            given[spec.name] = MemoryRows(np.broadcast_to(whole(rows), (count, *rows.shape[1:])))
    return Table(arrays.source, signature, given, unread_labels=arrays.unread_labels)


def with_labels(table: Table, arrays: Arrays) -> Table:
    """Refuse labels that cannot be read, unless they were only guessed to be labels."""
    labels, signature = arrays.labels, table.signature
    if labels is None:
        return table
    if signature.whole_runs and len(table) == 1 and not is_stacked(arrays, signature):
        labels = OneRow(labels)
    try:
        _require_count(labels, len(table), arrays.called(LABELS), arrays.keys[signature.needed_names[0]])
        dtype = np.dtype(np.float32) if is_floating(labels.dtype) else labels.dtype
        check_values(labels, dtype, arrays.called(LABELS))
    except QuantizeError as error:
        if not arrays.labels_are_guessed:
            raise
        return replace(table, unread_labels=str(error))
    return replace(
        table, labels=labels, guessed_key=arrays.keys[LABELS] if arrays.labels_are_guessed else None
    )


def is_stacked(arrays: Arrays, signature: Signature) -> bool:
    """Whether an input of the highest rank, or a matrix, has one more axis in the data, which counts runs."""
    ranks = {spec: len(spec.dims) for spec in signature.inputs if spec.dims}
    least = min(max(ranks.values(), default=0), 2)
    return any(
        rank >= least
        and (spec.batched or signature.whole_runs)
        and spec.is_stack(arrays.inputs[spec.name].shape)
        for spec, rank in ranks.items()
    )


def _require_count(rows: Rows, count: int, what: str, leader: str) -> None:
    if rows.shape[:1] != (count,):
        has = f"{rows.shape[0]} samples" if rows.shape else "no sample axis"
        raise QuantizeError(
            f"{what} has {has}, but '{leader}' has {count}; give every array the same number of samples on axis 0"
        )


def _require_same_defaults(arrays: Arrays, signature: Signature) -> None:
    """A session is fed the same inputs in every run."""
    if unlike := arrays.inputs.keys() ^ signature.names:
        name = min(unlike)
        has = "an" if name in arrays.inputs else "no"
        raise QuantizeError(
            f"{arrays.source} has {has} array for the input '{name}', unlike the other samples; "
            "give one for all samples, or leave all with its default"
        )


def _require_one_form(arrays: Arrays, signature: Signature) -> None:
    """Refuse concatenated samples beside stacked ones, which would pass for a value that all runs share."""
    shapes = {spec: arrays.inputs[spec.name].shape for spec in signature.inputs if spec.first_axis_name}
    sizes = {spec.first_axis_name: shape[1] for spec, shape in shapes.items() if spec.is_stack(shape)}
    for spec, shape in shapes.items():
        if not spec.is_stack(shape) and shape[0] != sizes.get(spec.first_axis_name, shape[0]):
            raise spec.wrong_shape(
                shape, arrays.called(spec.name), "stack its runs as those of the other inputs"
            )


def _with_sample_axis(rows: Rows, spec: Input, what: str) -> Rows:
    """An input without a batch dimension is given either once or for each sample."""
    if spec.is_stack(rows.shape):
        return rows
    if spec.dims is None or fits(rows.shape, spec.dims):
        return OneRow(rows)
    if spec.dims == (1,) and len(rows.shape) <= 1:
        return MemoryRows(whole(rows).reshape(-1, 1))
    raise spec.wrong_shape(
        rows.shape,
        what,
        "it has no batch axis, so give one value of that shape, or np.stack one for each sample",
    )
