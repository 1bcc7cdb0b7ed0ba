"""Telling class indices from soft targets, once for the whole data set."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantize.data.conversion import lost_in_conversion
from quantize.data.rows import Rows, chunks
from quantize.data.tables import Table
from rewrites.errors import QuantizeError
from rewrites.values import Array

logger = logging.getLogger("onnx_qat")


@dataclass(frozen=True)
class LabelFormat:
    index_range: tuple[int, int] | None  # None for soft targets.
    one_per_sample: bool

    def convert(self, labels: Array) -> Array:
        if self.index_range is None:
            return np.ascontiguousarray(labels, np.float32)
        return np.ascontiguousarray(labels.reshape(-1) if self.one_per_sample else labels, np.int64)


def without_stray_guesses(tables: list[Table]) -> list[Table]:
    """Leave out guessed labels that cannot be used, and say so. Their keys may mean something else."""
    reason = next((table.unread_labels for table in tables if table.unread_labels), None)
    if guess := next((table.guessed_key for table in tables if table.guessed_key), None):
        try:
            label_format(tables)
        except QuantizeError as error:
            reason = reason or f"by the key '{guess}', {error}"
    if reason is None:
        return tables
    logger.warning("labels are not read: %s", reason)
    return [replace(table, labels=None, guessed_key=None) if table.guessed_key else table for table in tables]


def label_format(tables: Sequence[Table]) -> LabelFormat | None:
    labelled = [(table.source, table.labels) for table in tables if table.labels is not None]
    if not labelled:
        return None
    first_source, first = labelled[0]
    for table in tables:
        if table.labels is None:
            raise QuantizeError(
                f"{first_source} has labels, but {table.source} has none; label all samples or none"
            )
    one_per_sample = all(rows.shape[1:] in ((), (1,)) for _, rows in labelled)
    for source, rows in labelled:
        if not one_per_sample and len(rows.shape) != len(first.shape):
            raise QuantizeError(
                f"the labels have rank {len(first.shape)} in {first_source}, "
                f"but {len(rows.shape)} in {source}; give all labels in one form"
            )
    if one_per_sample or all(rows.dtype.kind in "iu" for _, rows in labelled):
        return LabelFormat(_index_range([rows for _, rows in labelled]), one_per_sample)
    return LabelFormat(None, one_per_sample)


def _index_range(arrays: Sequence[Rows]) -> tuple[int, int] | None:
    """The least and the greatest label, if all are whole numbers."""
    found: tuple[int, int] | None = None
    for rows in arrays:
        for _, labels in chunks(rows):
            if labels.dtype.kind not in "iu" and lost_in_conversion(labels, np.dtype(np.int64)).any():
                return None
            if labels.size:
                ends = [int(labels.min()), int(labels.max()), *(found or ())]
                found = min(ends), max(ends)
    return found
