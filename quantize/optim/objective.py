"""The interface of a loss that `Fit` can minimize."""

from dataclasses import dataclass, field
from typing import Protocol

import onnx_ir as ir

from quantize.data import Batch
from rewrites.builder import Builder
from rewrites.values import Array


@dataclass(frozen=True)
class LossGraph:
    """A loss in one graph: the means that add up to it, and the names of the inputs for its targets."""

    terms: list[ir.Value]
    inputs: list[str]
    # Further means by name, which only `Validator.figures_on` computes.
    figures: dict[str, ir.Value] = field(default_factory=dict)


class Objective(Protocol):
    # The oldest opset that a graph may have for `add_loss`.
    opset: int

    def add_loss(self, op: Builder) -> LossGraph:
        """Add the mean loss of a batch to a copy of the model's graph."""

    def targets(self, batch: Batch) -> list[Array]:
        """An array for each input of the loss graph."""

    def weights(self, batch: Batch) -> Array:
        """The weight of this batch in each term, for averages over several batches."""
