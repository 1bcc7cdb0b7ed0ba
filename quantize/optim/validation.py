"""Measures the validation loss of the model as it would be exported, without changing any variable."""

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from quantize.data import Batch
from quantize.graph.modes import leave_training
from quantize.optim.objective import Objective
from quantize.runtime.backend import Backend
from quantize.runtime.ranks import ALONE, Ranks
from rewrites.builder import Builder
from rewrites.editing import keep_outputs
from rewrites.passes.opset import with_opset
from rewrites.program import VariableStore
from rewrites.values import Array, name_of


class Validator:
    """Computes the eval graph's loss with the current values in the variable stores."""

    def __init__(
        self,
        model: ir.Model,
        objective: Objective,
        backend: Backend,
        stores: Sequence[VariableStore],
    ) -> None:
        model = with_opset(model.clone(), objective.opset)
        op = Builder(model.graph, "validation")
        loss_graph = objective.add_loss(op)
        terms = [op.output("loss", term) for term in loss_graph.terms]
        figures = {name: op.output(name, value) for name, value in loss_graph.figures.items()}
        # An eval graph takes its observed weight ranges from the final weights, too.
        leave_training(model.graph, still_observes=lambda quantizer: quantizer.is_weight)
        keep_outputs(model.graph, [*terms, *figures.values()])
        self._figures = {name: name_of(value) for name, value in figures.items()}
        self._objective, self._target_names, self._terms = (
            objective,
            loss_graph.inputs,
            list(map(name_of, terms)),
        )
        # It runs rarely, and its memory would lie idle beside that of the steps.
        self._program = backend.open(model, stores, keeps_memory=False)

    def loss_on(self, batches: Iterable[Batch], ranks: Ranks = ALONE) -> float:
        """The mean loss over these batches and those that the other ranks pass."""
        sums = np.zeros((2, len(self._terms)))
        for batch in batches:
            results, weights = self._run(batch), self._objective.weights(batch)
            with np.errstate(invalid="ignore"):
                sums += weights * [results[name] for name in self._terms], weights
        totals, weights = np.sum(ranks.gather(sums), axis=0)
        return float(np.sum(totals / np.where(weights > 0, weights, 1)))

    def figures_on(self, batches: Iterable[Batch]) -> dict[str, Array]:
        """Return each batch's "loss", and each of the objective's figures."""
        results = list(map(self._run, batches))
        figures = {"loss": np.array([sum(float(each[name]) for name in self._terms) for each in results])}
        for figure, name in self._figures.items():
            figures[figure] = np.array([float(each[name]) for each in results])
        return figures

    def _run(self, batch: Batch) -> dict[str, Array]:
        targets = dict(zip(self._target_names, self._objective.targets(batch), strict=True))
        return self._program.run(batch.inputs | targets)
