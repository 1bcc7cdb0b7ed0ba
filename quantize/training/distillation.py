"""How far an output is from the teacher's, in the terms in which `metrics` measures it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx_ir as ir

from quantize.data import Batch
from quantize.graph.roles import Head, Roles
from quantize.metrics.fidelity import Fidelity
from quantize.metrics.measures import ChannelMeasure, EmbeddingMeasure, log_softmax, temperatures_of
from rewrites.builder import Builder
from rewrites.layers import MASK_MAGNITUDE
from rewrites.values import Array, find_values

_TINY = float(np.finfo(np.float32).tiny)
# A softmax ignores an offset, and a cosine a length, but a user of the numbers may not. This holds them in place.
_ANCHOR = 0.5
# An element that is this many variances from its channel's centre counts relative to its own size.
_FAR_OUT = 16


class Term(Protocol):
    """One part of an output's loss."""

    def targets(self, teacher: Array) -> list[Array]:
        """From the teacher's output, make an array for each input that `add` makes."""

    def add(self, op: Builder, logits: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
        """Return the mean loss, and the new inputs."""


@dataclass(frozen=True)
class Divergence:
    """The KL divergence of the classes along `axis`, or of each score by itself if that is None."""

    activation: str | None
    axis: int | None
    # Whether both sides are softened, so that a confident prediction hides no error.
    softens: bool = False

    def targets(self, teacher: Array) -> list[Array]:
        if self.axis is None or (self.activation is not None and not self.softens):
            return [np.exp(teacher) if self.activation == "LogSoftmax" else teacher]
        scores = np.moveaxis(teacher, self.axis, -1)
        is_real = (scores > (0 if self.activation == "Softmax" else -MASK_MAGNITUDE)).any(-1, keepdims=True)
        logits = np.log(np.maximum(scores, _TINY)) if self.activation == "Softmax" else scores
        logits = np.maximum(logits, -MASK_MAGNITUDE)
        coldness = 1 / temperatures_of(logits) if self.softens else np.ones_like(logits[..., :1])
        arrays = [np.exp(log_softmax(logits * coldness)) * is_real, coldness]
        return [np.moveaxis(each, -1, self.axis).astype(np.float32) for each in arrays[: 1 + self.softens]]

    def add(self, op: Builder, logits: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
        inputs = [op.input("teacher/probabilities", like=logits)]
        if self.softens:
            shape = None if logits.shape is None else logits.shape.copy()
            if shape is not None and self.axis is not None:
                shape[self.axis] = 1
            inputs.append(op.input("teacher/coldness", like=ir.val("", ir.DataType.FLOAT, shape)))
            logits = op.Mul(op.Max(logits, -MASK_MAGNITUDE), inputs[1])
        return divergence(op, logits, inputs[0], self.axis), inputs


@dataclass(frozen=True)
class SquaredError:
    """The squared error relative to a variance, which is one number or, with `centres`, one for each channel."""

    variance: Array
    centres: Array | None = None
    weight: float = 1.0

    def targets(self, teacher: Array) -> list[Array]:
        return [teacher]

    def add(self, op: Builder, logits: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
        teacher = op.input("teacher/values", like=logits)
        masked = op.Greater(op.Abs(teacher), MASK_MAGNITUDE)
        spread = op.constant(np.sqrt(self.variance / self.weight).astype(np.float32))
        if self.centres is not None:
            offset = op.Where(masked, 0.0, op.Sub(teacher, self.centres.astype(np.float32)))
            spread = op.Max(spread, op.Div(op.Abs(offset), _FAR_OUT**0.5))
        error = op.Div(op.Where(masked, 0.0, op.Sub(logits, teacher)), spread)
        counted = op.reduce("ReduceSum", op.cast(op.Not(masked), like=error))
        return op.Div(op.reduce("ReduceSum", op.Mul(error, error)), op.Max(counted, 1.0)), [teacher]


@dataclass(frozen=True)
class CosineDistance:
    """The squared distance of unit vectors, 2 (1 - cosine), relative to their variance."""

    variance: float

    def targets(self, teacher: Array) -> list[Array]:
        vectors = np.where(np.abs(teacher) < MASK_MAGNITUDE, teacher, 0)
        return [vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), _TINY)]

    def add(self, op: Builder, logits: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
        teacher = op.input("teacher/directions", like=logits)
        # This is 1 for a real position, and 0 for padding.
        real = op.reduce("ReduceSum", op.Mul(teacher, teacher), [-1], keepdims=True)
        square = op.reduce("ReduceSum", op.Mul(logits, logits), [-1], keepdims=True)
        error = op.Mul(op.Sub(op.Div(logits, op.Sqrt(op.Add(square, 1e-20))), teacher), real)
        counted = op.Mul(op.Max(op.reduce("ReduceSum", real), 1.0), self.variance)
        return op.Div(op.reduce("ReduceSum", op.Mul(error, error)), counted), [teacher]


def terms_by_measure(
    graph: ir.Graph, probes: Sequence[Batch], outputs: Sequence[Sequence[Array]]
) -> list[list[Term]]:
    """Return the terms of each head. `outputs` holds the teacher's for each batch of `probes`."""
    roles = Roles.of(graph)
    fidelity = Fidelity(roles)
    for batch, arrays in zip(probes, outputs, strict=True):
        named = {head.name: y for head, y in zip(roles.heads, arrays, strict=True) if head.kind != "tokens"}
        fidelity.add(batch, named, named)
    return [
        _terms_for(graph, head, fidelity, [arrays[index] for arrays in outputs])
        for index, head in enumerate(roles.heads)
    ]


def _terms_for(graph: ir.Graph, head: Head, fidelity: Fidelity, outputs: list[Array]) -> list[Term]:
    measure, axis = fidelity.measure_of(head.name)
    has_classes = measure is not None and measure.kind == "classes"
    if head.activation == "Sigmoid":
        return [Divergence(head.activation, None)]
    if head.activation is not None or head.kind == "tokens":
        return [Divergence(head.activation, head.axis, softens=has_classes)]
    variance = variance_of(outputs)
    if has_classes:
        return [Divergence(None, axis, softens=True), SquaredError(variance, weight=_ANCHOR)]
    if isinstance(measure, EmbeddingMeasure):
        return [CosineDistance(measure.variance()), SquaredError(variance, weight=_ANCHOR)]
    if isinstance(measure, ChannelMeasure) and axis is not None and _has_fixed_size(graph, head, axis):
        centres, variances, _ = measure.statistics()
        shape = -1, *[1] * (-axis - 1)
        return [SquaredError(variances.reshape(shape), centres.reshape(shape))]
    return [SquaredError(variance)]


def _has_fixed_size(graph: ir.Graph, head: Head, axis: int) -> bool:
    """Whether the model declares the size. Otherwise later samples might differ from the probes."""
    (scores,) = find_values(graph, [head.scores])
    return scores.shape is not None and len(scores.shape) >= -axis and isinstance(scores.shape[axis], int)


def variance_of(outputs: Sequence[Array]) -> Array:
    numbers = np.concatenate([y[np.abs(y) < MASK_MAGNITUDE] for y in outputs])
    return np.array((float(numbers.var(dtype=np.float64)) if numbers.size else 0.0) or 1.0)


def divergence(op: Builder, logits: ir.Value, wanted: ir.Value, axis: int | None) -> ir.Value:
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
