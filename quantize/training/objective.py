"""The built-in losses: the targets from the teacher and the labels, and the nodes that compute the loss."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import onnx_ir as ir

from quantize.data import Batch, Samples
from quantize.data.next_tokens import IGNORED_LABEL
from quantize.graph.labels import LabelLayout
from quantize.graph.roles import Head, Roles
from quantize.optim.objective import LossGraph, Objective
from quantize.runtime.backend import Backend
from quantize.training.choice import DISTANCE, MISTAKES
from quantize.training.distillation import Term, divergence, mean_of, terms_by_measure
from quantize.training.options import TrainedLoss, TrainOptions
from quantize.training.teacher import Teacher
from rewrites.builder import Builder
from rewrites.errors import QuantizeError
from rewrites.values import Array, find_values, name_of


@dataclass(frozen=True)
class Recipe:
    # From the graph, some batches and the teacher's outputs for those, it makes the terms of each head.
    terms: Callable[[ir.Graph, Sequence[Batch], Sequence[Sequence[Array]]], list[list[Term]]]
    # The weight of the labels beside distillation. Their gradient is far noisier, and at full weight dominates.
    label_weight: float


RECIPE = Recipe(terms_by_measure, label_weight=0.03)


class TrainingObjective(Objective, Protocol):
    kind: TrainedLoss

    @property
    def teacher(self) -> Teacher | None: ...

    def check(self, samples: Samples) -> None:
        """Raise if the labels of these additional samples do not suit the loss."""


class BuiltInObjective:
    """One of the built-in losses. If the options have a loss graph, this one is plain distillation."""

    def __init__(
        self,
        model: ir.Model,
        samples: Samples,
        probes: list[Batch],
        options: TrainOptions,
        backend: Backend,
        recipe: Recipe = RECIPE,
    ) -> None:
        """`probes` are batches that show the outputs' shapes and sizes."""
        self.kind: TrainedLoss = (
            options.loss_for(samples.labelled) if options.loss_graph is None else "distill"
        )
        self.opset = model.opset_imports[""]
        self._roles = Roles.of(model.graph)
        self._heads = self._roles.heads
        if not self._heads:
            raise QuantizeError("the model has no float output to train against; calibrate it without steps")
        self.teacher = Teacher(model, self._heads, backend, options.teacher)
        outputs = [self.teacher.outputs(batch) for batch in probes]
        self._terms, self._label_weight = recipe.terms(model.graph, probes, outputs), recipe.label_weight
        self._padded = [
            head.activation != "Sigmoid" and self._roles.real_positions(probes[0].inputs, y) is not None
            for head, y in zip(self._heads, outputs[0], strict=True)
        ]
        self._labelled: tuple[int, LabelLayout] | None = None
        head = self._roles.labelled_head(options.label_output)
        if self.kind != "distill" and head is not None and probes[0].labels is not None:
            index = self._heads.index(head)
            layout = LabelLayout.of(head, outputs[0][index], probes[0].labels, samples.label_range)
            self._labelled = index, layout

    def distilling(self, heads: list[Head], terms: list[list[Term]]) -> Self:
        """Return a copy that distills these heads by these terms."""
        other = copy.copy(self)
        other.kind, other._labelled, other._heads, other._terms = "distill", None, heads, terms
        return other

    def check(self, samples: Samples) -> None:
        if self._labelled is None:
            return
        batch, (index, layout) = replace(next(samples.batches([0], 1)), places=()), self._labelled
        if batch.labels is None:
            raise QuantizeError(
                f"the samples have no labels, which the loss '{self.kind}' needs; add them, or distill"
            )
        scores = np.zeros(self.teacher.shapes(batch)[index], np.float32)
        if (
            LabelLayout.of(self._heads[index], scores, batch.labels, samples.label_range).indexed
            != layout.indexed
        ):
            raise QuantizeError(
                "the labels are of another kind than the training data's; give all in one form"
            )

    def targets(self, batch: Batch) -> list[Array]:
        outputs = [] if self.kind == "cross-entropy" else self.teacher.outputs(batch)
        pairs = zip(self._terms, outputs, strict=False)
        targets = [target for terms, y in pairs for term in terms for target in term.targets(y)]
        if self._labelled is not None and batch.labels is not None:
            index, layout = self._labelled
            shape = outputs[index].shape if outputs else self.teacher.shapes(batch)[index]
            targets.append(layout.dense(batch.labels, shape))
        return targets

    def weights(self, batch: Batch) -> Array:
        """Return each loss term's weight: the number of samples, less the share that is padding or unlabelled."""
        shares = []
        if self.kind != "cross-entropy":
            real = self._roles.real_tokens(batch.inputs)
            shares += [_share(real) if padded and real is not None else 1.0 for padded in self._padded]
        if self._labelled is not None and batch.labels is not None:
            shares.append(_share(batch.labels != IGNORED_LABEL))
        return np.array([batch.count * share for share in shares])

    def add_loss(self, op: Builder) -> LossGraph:
        logits = find_values(op.graph, [head.logits for head in self._heads])
        logits = [z if z.dtype == ir.DataType.FLOAT else op.Cast(z, to=ir.DataType.FLOAT) for z in logits]
        terms, inputs, figures = [], [], {}
        if self.kind != "cross-entropy":
            for own, z in zip(self._terms, logits, strict=True):
                losses, fed = zip(*(term.add(op, z) for term in own), strict=True)
                terms.append(op.Div(op.Sum(*losses), float(len(logits))))
                inputs += [value for values in fed for value in values]
            figures[DISTANCE] = op.Sum(*terms)
        if self._labelled is not None:
            index, layout = self._labelled
            inputs.append(labels := op.input("labels", like=logits[index]))
            weight = self._label_weight if terms else 1.0
            terms.append(op.Mul(divergence(op, logits[index], labels, layout.axis), weight))
            figures[MISTAKES] = _mistakes(op, logits[index], labels, layout.axis)
        return LossGraph(terms, list(map(name_of, inputs)), figures)


def _share(counted: Array) -> float:
    return int(np.count_nonzero(counted)) / max(counted.size, 1)


def _mistakes(op: Builder, logits: ir.Value, labels: ir.Value, axis: int | None) -> ir.Value:
    """The share of the labels' probability that the predictions miss."""
    if axis is None:
        return mean_of(op, op.Abs(op.Sub(op.cast(op.Greater(logits, 0.0), like=labels), labels)))
    missed = op.Mul(op.Sub(1.0, op.Hardmax(logits, axis=axis)), labels)
    return op.Div(op.reduce("ReduceSum", missed), op.Max(op.reduce("ReduceSum", labels), 1.0))
