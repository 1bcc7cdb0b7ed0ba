"""The loss and the learning rates of a run from a checkpoint of version 1, which does not store them.

Its optimizer's state and its validation losses belong to those, so the run ends as it began.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantize.data import Batch
from quantize.graph.quantizer import quantizers_in
from quantize.graph.record import LEARNED_RANGES, TRAINABLE_VARIABLES, Record
from quantize.graph.roles import Head, Roles
from quantize.optim.optimizers import LearningRate
from quantize.optim.units import usual_size
from quantize.optim.validation import Validator
from quantize.runtime.backend import Backend
from quantize.training.distillation import Divergence, SquaredError, Term, variance_of
from quantize.training.objective import BuiltInObjective, Recipe
from rewrites.values import Array, array_of, name_of

# These rates hold for an error of 1, and are relative to the size of the variable.
_WEIGHT_RATE, _VECTOR_RATE, _RANGE_RATE = 0.2, 0.01, 0.03
_LARGEST_ERROR, _FEW_STEPS = 0.3, 15


def _terms(graph: ir.Graph, _: Sequence[Batch], outputs: Sequence[Sequence[Array]]) -> list[list[Term]]:
    def term(head: Head, arrays: Sequence[Array]) -> Term:
        if head.activation is None:
            return SquaredError(variance_of(arrays))
        return Divergence(head.activation, None if head.activation == "Sigmoid" else head.axis)

    return [[term(*pair)] for pair in zip(Roles.of(graph).heads, zip(*outputs, strict=True), strict=True)]


RECIPE_OF_VERSION_1 = Recipe(_terms, label_weight=0.1)


def rates_of_version_1(
    model: ir.Model, objective: BuiltInObjective, probes: list[Batch], given: float | None, backend: Backend
) -> dict[str, LearningRate]:
    graph, record = model.graph, Record.of(model.graph)
    heads = [Head(head.name, head.scores, head.scores) for head in Roles.of(graph).heads]
    outputs = zip(*map(objective.teacher.outputs, probes), strict=True)
    squared = objective.distilling(heads, [[SquaredError(variance_of(each))] for each in outputs])
    error = math.sqrt(Validator(model, squared, backend, ()).loss_on(probes))
    weights = [quantizer for quantizer in quantizers_in(graph) if quantizer.is_weight]
    hidden = max((2 / quantizer.grid.steps for quantizer in weights if quantizer.imported), default=0.0)
    error = min(max(error, hidden), _LARGEST_ERROR)
    axes = {name_of(quantizer.x): quantizer.axis for quantizer in weights}
    axes |= {name_of(blocks.weight): blocks.channel_axis for q in weights if (blocks := q.blocks)}
    rates = {}
    for name in record.collection(TRAINABLE_VARIABLES):
        own = error * _unit(array_of(graph.initializers[name]), axes.get(name))
        rates[name] = LearningRate(own if given is None else np.array(given), normalized=given is None)
    steps = {name_of(end): q.grid.steps for q in weights if not q.is_fixed for end in q.range_variables}
    for name in record.collection(LEARNED_RANGES):
        rate = 0.0 if given == 0 else error * _RANGE_RATE * min(1, _FEW_STEPS / steps.get(name, 1))
        rates[name] = LearningRate(np.array(rate), normalized=True, logarithmic=True)
    return rates


def _unit(parameter: Array, channel_axis: int | None) -> Array:
    if sum(size > 1 for size in parameter.shape) <= 1:
        return np.array(_VECTOR_RATE * usual_size(parameter))
    others = tuple(axis for axis in range(parameter.ndim) if axis != (channel_axis or 0) % parameter.ndim)
    size = np.sqrt(np.mean(np.square(parameter), others if channel_axis is not None else None, keepdims=True))
    unit: Array = _WEIGHT_RATE * size / math.sqrt(math.prod(parameter.shape[axis] for axis in others))
    return unit
