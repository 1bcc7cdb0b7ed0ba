"""Gives all ranks the same observed state, after each has seen its own share of a batch."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantize.graph.quantizer import quantizers_in
from quantize.graph.record import Record
from quantize.operators.quantizers import MIN, MIN_BIASED
from rewrites.program import VariableStore
from rewrites.values import Array, is_float, name_of

_LEAST, _GREATEST, _MEAN = BLOCKS = ("least", "greatest", "mean")


def blocks_to_merge(graph: ir.Graph) -> dict[str, list[str]]:
    """The observed variables that depend on the samples, by how they merge.

    A moving average grows with what it observes, so the widest is the one that the whole batch would have given.
    Observed variables that are not ranges are statistics of batch normalization, and are averaged.
    """
    kinds: dict[str, str | None] = {}
    for quantizer in quantizers_in(graph):
        for index, variable in quantizer.variables.items():
            kind = _LEAST if index in (MIN, MIN_BIASED) else _GREATEST
            kinds[name_of(variable)] = kinds.get(name_of(variable)) if quantizer.is_weight else kind
    observed = [name for name in Record.of(graph).updates if is_float(graph.initializers[name])]
    return {block: [name for name in observed if kinds.get(name, _MEAN) == block] for block in BLOCKS}


def own_blocks(store: VariableStore) -> list[Array]:
    return [store.block(name) for name in BLOCKS]


def merge(
    store: VariableStore, blocks_by_rank: Sequence[list[Array]], samples_by_rank: Sequence[int]
) -> None:
    least, greatest, means = map(np.array, zip(*blocks_by_rank, strict=True))
    store.block(_LEAST)[...] = least.min(axis=0)
    store.block(_GREATEST)[...] = greatest.max(axis=0)
    store.block(_MEAN)[...] = np.asarray(samples_by_rank, np.float64) @ means / sum(samples_by_rank)
