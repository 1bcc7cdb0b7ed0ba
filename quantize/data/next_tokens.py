"""The labels of a model that predicts the next token."""

from dataclasses import replace

import numpy as np

from quantize.data.rows import MemoryRows, whole
from quantize.data.tables import Table

# PyTorch uses this label for a position that has none.
IGNORED_LABEL = -100


def with_next_tokens(table: Table, makes_labels: bool) -> Table:
    """Move labels that repeat the ids, as those of transformers do, to the token before. Or make such labels."""
    tokens = table.signature.tokens
    if tokens is None or not table.signature.predicts_tokens or (table.labels is None and not makes_labels):
        return table
    ids = whole(table.inputs[tokens.ids]).astype(np.int64)
    if table.labels is None:
        real = True if tokens.mask is None else whole(table.inputs[tokens.mask])[..., -ids.shape[-1] :] != 0
        labels = np.where(real, ids, IGNORED_LABEL)
    else:
        labels = whole(table.labels)
        # The labels of a masked model also repeat some ids, but it has no caches.
        is_copy = labels.shape == ids.shape and ((labels == ids) | (labels == IGNORED_LABEL)).all()
        if not is_copy or not (tokens.caches or (labels == ids).mean() > 0.5):
            return table
    following = np.full_like(ids, IGNORED_LABEL)
    following[..., :-1] = labels[..., 1:]
    return replace(table, labels=MemoryRows(following))
