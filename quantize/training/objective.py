"""The built-in losses: the targets from the teacher and the labels, and the nodes that compute the loss."""

import copy
from dataclasses import replace
from typing import Protocol, Self

import numpy as np
import onnx_ir as ir

from quantize.data import Batch, Samples
from quantize.data.next_tokens import IGNORED_LABEL
from quantize.graph.labels import LabelLayout
from quantize.graph.roles import Head, Roles
from quantize.optim.objective import LossGraph, Objective
from quantize.runtime.backend import Backend
from quantize.training.options import TrainedLoss, TrainOptions
from quantize.training.teacher import Teacher
from rewrites.builder import Builder
from rewrites.errors import QuantizeError
from rewrites.layers import MASK_MAGNITUDE
from rewrites.values import Array, find_values, name_of

_TINY = float(np.finfo(np.float32).tiny)
# The label loss has this weight beside distillation. Its gradient is far noisier, and at full weight dominates.
LABEL_WEIGHT = 0.1


class TrainingObjective(Objective, Protocol):
    kind: TrainedLoss

    @property
    def teacher(self) -> Teacher | None: ...

    def check(self, samples: Samples) -> None:
        """Raise if the labels of these additional samples do not suit the loss."""


class BuiltInObjective:
    """One of the built-in losses. If the options have a loss graph, this one is plain distillation."""

    def __init__(
        self, model: ir.Model, samples: Samples, probes: list[Batch], options: TrainOptions, backend: Backend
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
        self._variances = [_variance([batch[i] for batch in outputs]) for i in range(len(self._heads))]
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

    def as_squared_error(self) -> Self:
        """Return a copy that measures each output's squared error relative to its variance, ignoring activations."""
        plain = copy.copy(self)
        plain.kind, plain._labelled = "distill", None
        plain._heads = [Head(head.name, head.scores, head.scores) for head in self._heads]
        return plain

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
        targets = [] if self.kind == "cross-entropy" else list(self.teacher.outputs(batch))
        if self._labelled is not None and batch.labels is not None:
            index, layout = self._labelled
            shape = targets[index].shape if targets else self.teacher.shapes(batch)[index]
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
        terms, inputs = [], []
        if self.kind != "cross-entropy":
            for head, z, variance in zip(self._heads, logits, self._variances, strict=True):
                inputs.append(op.input(f"teacher/{head.name}", like=z))
                terms.append(op.Div(_distillation(op, head, z, inputs[-1], variance), float(len(logits))))
        if self._labelled is not None:
            index, layout = self._labelled
            inputs.append(op.input("labels", like=logits[index]))
            weight = LABEL_WEIGHT if terms else 1.0
            terms.append(op.Mul(_divergence(op, logits[index], inputs[-1], layout.axis), weight))
        return LossGraph(terms, list(map(name_of, inputs)))


def _share(counted: Array) -> float:
    return int(np.count_nonzero(counted)) / max(counted.size, 1)


def _variance(outputs: list[Array]) -> float:
    numbers = np.concatenate([y[np.abs(y) < MASK_MAGNITUDE] for y in outputs])
    return (float(numbers.var(dtype=np.float64)) if numbers.size else 0.0) or 1.0


def _distillation(
    op: Builder, head: Head, logits: ir.Value, teacher_outputs: ir.Value, variance: float
) -> ir.Value:
    """Probabilities are compared as such. Anything else counts by its squared error, relative to its variance."""
    if head.activation is not None:
        wanted = op.Exp(teacher_outputs) if head.activation == "LogSoftmax" else teacher_outputs
        return _divergence(op, logits, wanted, None if head.activation == "Sigmoid" else head.axis)
    masked = op.Greater(op.Abs(teacher_outputs), MASK_MAGNITUDE)
    error = op.Div(op.Where(masked, 0.0, op.Sub(logits, teacher_outputs)), variance**0.5)
    counted = op.reduce("ReduceSum", op.cast(op.Not(masked), like=error))
    return op.Div(op.reduce("ReduceSum", op.Mul(error, error)), op.Max(counted, 1.0))


def _divergence(op: Builder, logits: ir.Value, wanted: ir.Value, axis: int | None) -> ir.Value:
    """The mean Kullback-Leibler divergence, which for hard labels is the cross-entropy."""
    logits = op.Max(logits, -MASK_MAGNITUDE)
    if axis is None:
        cross = op.Sub(op.Softplus(logits), op.Mul(wanted, logits))
        return mean_of(op, op.Add(cross, op.Add(_p_log_p(op, wanted), _p_log_p(op, op.Sub(1.0, wanted)))))
    terms = op.Sub(_p_log_p(op, wanted), op.Mul(wanted, op.LogSoftmax(logits, axis=axis)))
    positions = op.Max(op.reduce("ReduceSum", wanted), 1.0)
    return op.Div(op.reduce("ReduceSum", terms), positions)


def _p_log_p(op: Builder, p: ir.Value) -> ir.Value:
    return op.Mul(p, op.Log(op.Max(p, _TINY)))


def mean_of(op: Builder, x: ir.Value) -> ir.Value:
    """Return the mean of x, or 0 if x is empty."""
    return op.Div(op.reduce("ReduceSum", x), op.Max(op.cast(op.Size(x), like=x), 1.0))
