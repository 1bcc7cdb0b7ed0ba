"""Finding out whether axis 0 of the data counts samples, or belongs to one run, as nodes, times and colours do.

Shapes do not tell: [nodes, 16] looks like [N, 16]. So the model is tried on two rows, a and b. If they are samples,
each result of [a, b] is also one of [a, a] or of [b, b], in the same place.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from quantize.data.keys import Arrays
from quantize.data.rows import whole
from quantize.data.signature import Input, Signature, fits
from quantize.data.tables import Table, is_stacked, table_of_inputs, with_labels
from rewrites.errors import QuantizeError
from rewrites.program import RunError
from rewrites.values import Array

logger = logging.getLogger("onnx_qat")

# Arrays beyond this size are not taken for a single run unasked.
_LARGEST_RUN_BYTES = 64 << 20
_ROWS_TO_SEARCH = 16
# A result depends on both rows if each moves it by this share of the largest change.
_NOTICEABLE = 1e-3


@dataclass(frozen=True)
class Trial:
    """Results of a run of the float model. None of them lies behind a random draw or a selection."""

    last_layers: list[Array]
    outputs: list[Array]


Probe = Callable[[Mapping[str, Array]], Trial]


def checked_tables(
    parts: Iterable[Arrays], signature: Signature, probe: Probe | None, has_parts: bool
) -> Iterator[Table]:
    """Check each part. The first that has samples settles how all are read, unless that is settled already."""
    for arrays in parts:
        if signature.is_settled:
            table = table_of_inputs(arrays, signature)
        else:
            table = _first_table(arrays, signature.fed(arrays.inputs), probe, has_parts)
        table = with_labels(table, arrays)
        if len(table):
            signature = replace(table.signature, is_settled=True)
            yield replace(table, signature=signature)


def _first_table(arrays: Arrays, declared: Signature, probe: Probe | None, has_parts: bool) -> Table:
    if is_stacked(arrays, declared):
        return table_of_inputs(arrays, declared.in_whole_runs())
    leader = _leader(declared)
    if probe is None or leader is None:
        return table_of_inputs(arrays, declared)
    signature = _with_shared_values(arrays, declared, leader)
    table = table_of_inputs(arrays, signature)
    if not len(table) or (signature == declared and _states_its_batch(declared, leader)):
        return table
    try:
        trials = [probe(feed) for feed in _mixtures(table, leader)]
    except RunError:
        if leader.fixed_rows is None and _runs(probe, _feed(table, np.zeros(1, int), leader)):
            return replace(table, signature=replace(signature, batch_size=1))
        if not _is_a_run(arrays, declared, probe):
            return table_of_inputs(arrays, declared)
    else:
        layers = map(_depends_on_both, *(trial.last_layers for trial in trials))
        outputs = list(map(_depends_on_both, *(trial.outputs for trial in trials)))
        # A loss or a matrix of similarities also depends on all rows, so outputs alone make no array a single run.
        if not any(layers) and not (has_parts and outputs and all(outputs)):
            return table
    table = table_of_inputs(arrays, declared.in_whole_runs())
    if not has_parts and len(table) == 1:
        _announce_single_run(arrays, leader)
    return table


def _leader(signature: Signature) -> Input | None:
    """The input whose axis 0 is in question. None if every run has a single row anyway."""
    batched = [spec for spec in signature.inputs if spec.batched and spec.fixed_rows != 1]
    return min(batched, key=lambda spec: (bool(spec.fixed_rows), len(spec.dims or ()) == 1), default=None)


def _with_shared_values(arrays: Arrays, signature: Signature, leader: Input) -> Signature:
    """Take an array of another length for a value that all samples share, where the model allows that length."""

    def is_shared(spec: Input) -> bool:
        shape = arrays.inputs[spec.name].shape
        if not spec.dims or spec.fixed_rows == 1 or shape[:1] == arrays.inputs[leader.name].shape[:1]:
            return False
        is_tied = spec.first_axis_name and spec.first_axis_name == leader.first_axis_name
        is_fixed_batch = len(spec.dims) > 1 and spec.fixed_rows and spec.fixed_rows == leader.fixed_rows
        return fits(shape, spec.dims) and not is_tied and not is_fixed_batch

    inputs = (replace(spec, batched=False) if is_shared(spec) else spec for spec in signature.inputs)
    return replace(signature, inputs=tuple(inputs))


def _states_its_batch(signature: Signature, leader: Input) -> bool:
    """Whether the axis is named a batch, and no other input has a free size that could refer to it."""
    others = (dim for spec in signature.inputs if not spec.batched for dim in spec.dims or ())
    return "batch" in (leader.first_axis_name or "").lower() and all(isinstance(dim, int) for dim in others)


def _mixtures(table: Table, leader: Input) -> Iterator[dict[str, Array]]:
    """Yield the feeds [a, b, a, ...], [a, a, a, ...] and [b, b, b, ...]."""
    rows = table.inputs[leader.name].take(np.arange(min(len(table), _ROWS_TO_SEARCH)))
    other = next((index for index, row in enumerate(rows) if not np.array_equal(row, rows[0])), 0)
    pair = _feed(table, np.array([0, other]), leader)
    if not other:
        # Its own values in reverse are another valid row, even of token ids.
        pair[leader.name][1] = np.flip(pair[leader.name][0])
    varying = [spec.name for spec in table.signature.inputs if _follows(spec, leader)]
    both = np.arange(leader.fixed_rows or 2) % 2
    for order in (both, np.zeros_like(both), np.ones_like(both)):
        yield pair | {name: pair[name][order] for name in varying}


def _follows(spec: Input, leader: Input) -> bool:
    return spec.batched and spec.fixed_rows in (None, leader.fixed_rows)


def _feed(table: Table, rows: Array, leader: Input) -> dict[str, Array]:
    feed = {}
    for spec in table.signature.inputs:
        taken = table.inputs[spec.name].take(rows if _follows(spec, leader) else rows[:1]).astype(spec.dtype)
        feed[spec.name] = taken if spec.batched else taken[0, ...]
    return feed


def _depends_on_both(mixed: Array, first: Array, second: Array) -> bool:
    if not mixed.shape == first.shape == second.shape:
        return False
    with np.errstate(all="ignore"):
        changes = np.abs([mixed.astype(np.float32) - each.astype(np.float32) for each in (first, second)])
    changes = np.nan_to_num(changes, posinf=0)
    return bool(np.max(changes.min(axis=0), initial=0) > _NOTICEABLE * changes.max(initial=0))


def _is_a_run(arrays: Arrays, signature: Signature, probe: Probe) -> bool:
    if _bytes_of(arrays) > _LARGEST_RUN_BYTES:
        return False
    feed = {spec.name: whole(arrays.inputs[spec.name]).astype(spec.dtype) for spec in signature.inputs}
    return _runs(probe, feed)


def _runs(probe: Probe, feed: Mapping[str, Array]) -> bool:
    try:
        probe(feed)
    except RunError:
        return False
    return True


def _bytes_of(arrays: Arrays) -> int:
    return sum(math.prod(rows.shape) * rows.dtype.itemsize for rows in arrays.inputs.values())


def _announce_single_run(arrays: Arrays, leader: Input) -> None:
    fact = f"the model mixes the rows of {arrays.called(leader.name)}, so they are one run and no batch"
    if _bytes_of(arrays) > _LARGEST_RUN_BYTES:
        raise QuantizeError(f"{fact}; np.stack the runs, even if there is only one, or give a file for each")
    logger.warning("%s; to give several, np.stack them, or give a file for each", fact)
