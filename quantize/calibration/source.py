"""The samples that calibration draws, and how it runs a graph on them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from quantize.data import Batch, Samples
from quantize.runtime.backend import Backend
from quantize.runtime.progress import Progress
from quantize.runtime.ranks import ALONE, Ranks
from rewrites.editing import keep_outputs
from rewrites.program import Program
from rewrites.topology import nodes_behind
from rewrites.values import Array

# Small batches keep the activations of a large model small beside its weights.
_BATCH_SIZE = 8


def spread_sample(count: int, limit: int, seed: int) -> list[int]:
    """Return all indices below `count`, or `limit` random ones if there are more, in ascending order."""
    if count <= limit:
        return list(range(count))
    return sorted(np.random.default_rng(seed).choice(count, limit, replace=False).tolist())


@dataclass(frozen=True)
class Source:
    samples: Samples
    indices: Sequence[int]
    seed: int
    backend: Backend
    progress: Progress
    ranks: Ranks = ALONE
    # This source yields every `stride`th batch of the indices, starting with batch `first`.
    first: int = 0
    stride: int = 1

    def at_most(self, limit: int) -> Self:
        return replace(
            self, indices=[self.indices[i] for i in spread_sample(len(self.indices), limit, self.seed)]
        )

    def within_tokens(self, tokens: int) -> Self:
        return self.at_most(self.samples.within_tokens(len(self.indices), tokens))

    def halves(self) -> tuple[Self, Self]:
        middle = len(self.indices) // 2
        return replace(self, indices=self.indices[:middle]), replace(self, indices=self.indices[middle:])

    def share(self) -> Self:
        """Return a source of this rank's batches, which may be none. The caller merges the ranks' results."""
        if self.ranks.size == 1:
            return self
        return replace(self, ranks=ALONE, first=self.ranks.rank, stride=self.ranks.size)

    def batches(self) -> Iterator[Batch]:
        batches = self.samples.batches(self.indices, _BATCH_SIZE)
        if self.stride == 1 or not self.samples.uniform or not self.indices:
            return itertools.islice(batches, self.first, None, self.stride)
        # This yields the same batches without reading those of the other ranks. The model may fix their size.
        size = len(next(batches).places)
        own = [index for place, index in enumerate(self.indices) if place // size % self.stride == self.first]
        return self.samples.batches(own, size)

    def watched_batches(self, description: str) -> Iterator[Batch]:
        total = len(self.indices)
        self.progress.start(description, total)
        for batch in self.batches():
            yield batch
            # The progress bar assumes that the other ranks have come as far.
            done = min(batch.count * self.stride, total)
            total -= done
            self.progress.advance(done)

    def open_probe(self, probe: ir.Model, figures: list[ir.Value]) -> Program:
        """Open a program that gives `figures`, small tensors of `probe`. That is modified in place."""
        _interleave(probe.graph, figures)
        return self.backend.open(probe, in_order=True)

    def measure(self, probe: Program, description: str) -> Iterator[dict[str, Array]]:
        """Yield each batch's figures. The ranks take turns to compute them, and all get them in batch order."""
        own = (probe.run(batch.inputs) for batch in self.share().watched_batches(description))
        while turn := [results for results in self.ranks.gather(next(own, None)) if results is not None]:
            yield from turn


def _interleave(graph: ir.Graph, figures: list[ir.Value]) -> None:
    """Order the nodes so that each tensor is measured as soon as it exists, and can be freed early."""
    measuring = nodes_behind(figures) - nodes_behind(graph.outputs)
    measuring.update(node for value in graph.outputs if (node := value.producer()) is not None)
    keep_outputs(graph, figures)
    position = {node: (index, 0) for index, node in enumerate(graph)}
    for index, node in enumerate(graph):
        if node in measuring:
            position[node] = (max((position[each][0] for each in node.predecessors()), default=-1), index + 1)
    nodes = sorted(graph, key=position.__getitem__)
    graph.remove(nodes)
    graph.extend(nodes)
