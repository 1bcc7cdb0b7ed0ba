"""The natural unit of each variable, in which one learning rate suits all of its kind.

Folding batch normalization leaves channels of very different sizes, so units are by channel.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from quantize.data import Batch
from quantize.graph.modes import float_model
from quantize.graph.quantizer import Quantizer, quantizers_in
from quantize.graph.record import LEARNED_RANGES, TRAINABLE_VARIABLES, Record
from quantize.operators.grid import NUMPY
from quantize.runtime.backend import Backend
from rewrites.builder import Builder
from rewrites.editing import keep_outputs
from rewrites.layers import BIAS, RECURRENT_OPS
from rewrites.values import Array, array_of, is_op, name_of

Kind = Literal["weight", "gain", "vector", "range"]

# A finer weight moves as one of 4 bits does, whose largest level this is.
_LARGEST_LEVEL = 7
# The more levels a weight has, the more of them a change of its range rounds anew.
_FEW_STEPS = 15
# An element this many times the median one does not count towards a vector's size.
_OUTLIER_FACTOR = 100
# A channel that hardly varies on a few samples may on others, so it gets at least this share of the usual unit.
_SMALLEST_SHARE = 0.1
_ROUNDING_NOISE = 1e-4
_CHANNELS_FIRST = ("Conv", "ConvTranspose", "BatchNormalization", "InstanceNormalization")


@dataclass(frozen=True)
class Unit:
    kind: Kind
    # It broadcasts against the variable. For a range it is a share of the variable itself.
    size: Array


def units_of(model: ir.Model, batches: Iterable[Batch], backend: Backend) -> dict[str, Unit]:
    """Return the units of the parameters and learned ranges.

    A weight's is its quantization step. A bias's is the spread of the output that it shifts, on these batches.
    """
    graph, record = model.graph, Record.of(model.graph)
    weights = {name_of(q.source): q for q in quantizers_in(graph) if q.is_weight}
    parameters = {name: array_of(graph.initializers[name]) for name in record.collection(TRAINABLE_VARIABLES)}
    vectors = {
        name
        for name, array in parameters.items()
        if name not in weights and sum(size > 1 for size in array.shape) <= 1
    }
    spreads, units = _spreads_around(model, vectors, batches, backend), {}
    for name, array in parameters.items():
        if name in spreads:
            units[name] = Unit("vector", spreads[name].reshape(array.shape))
        elif name in vectors:
            units[name] = Unit("vector", np.array(usual_size(array) or 1.0))
        else:
            units[name] = Unit("weight", _step_of(array, weights.get(name)))
    steps = {name_of(v): q.grid.steps for q in weights.values() if not q.is_fixed for v in q.range_variables}
    for name in record.collection(LEARNED_RANGES):
        units[name] = Unit("range", np.array(min(1, _FEW_STEPS / steps.get(name, 1))))
    return units


def _step_of(weight: Array, quantizer: Quantizer | None) -> Array:
    axis = 0 if quantizer is None else quantizer.axis
    if quantizer is not None and (blocks := quantizer.blocks) is not None:
        axis = blocks.channel_axis
    others = tuple(each for each in range(weight.ndim) if axis is None or each != axis % weight.ndim)
    step: Array = np.abs(weight).max(axis=others, keepdims=True, initial=0) / _LARGEST_LEVEL
    if quantizer is None or quantizer.is_observed or quantizer.grid.steps > _FEW_STEPS:
        return step
    scales = np.abs(quantizer.grid.scale(NUMPY, *quantizer.stored_range()))
    return np.asarray(scales.reshape(step.size, -1).mean(axis=1).reshape(step.shape))


def usual_size(vector: Array) -> float:
    """Return the root mean square without outliers, one of which would set the rate for all channels."""
    sizes = np.abs(vector, dtype=np.float64)
    if sizes.any():
        sizes = sizes[sizes <= _OUTLIER_FACTOR * np.median(sizes[sizes > 0])]
    return float(np.sqrt(np.mean(np.square(sizes))))


def _spreads_around(
    model: ir.Model, vectors: Collection[str], batches: Iterable[Batch], backend: Backend
) -> dict[str, Array]:
    """For each vector that a node adds to its channels, the standard deviation of each of those."""
    probe = float_model(model, original=False)
    op, moments = Builder(probe.graph, "spread"), {}
    for name in sorted(vectors):
        bias = probe.graph.initializers.get(name)
        if bias is not None and (rows := _channels_shifted_by(op, bias)) is not None:
            mean = op.reduce("ReduceMean", rows, [0, 2], keepdims=True)
            centred = op.Sub(rows, mean)
            variance = op.reduce("ReduceMean", op.Mul(centred, centred), [0, 2], keepdims=True)
            moments[name] = op.output("moments", op.Concat(mean, variance, axis=0))
    if not moments:
        return {}
    keep_outputs(probe.graph, list(moments.values()))
    program = backend.open(probe, keeps_memory=False)
    results = [program.run(batch.inputs) for batch in batches]
    spreads = {}
    for name, value in moments.items():
        means, variances = np.nan_to_num(np.stack([each[name_of(value)] for each in results], axis=1))[..., 0]
        spread = np.sqrt(variances.mean(axis=0, dtype=np.float64) + means.var(axis=0, dtype=np.float64))
        if (varies := spread > _ROUNDING_NOISE * np.abs(means).max(axis=0)).any():
            spreads[name] = np.maximum(spread, _SMALLEST_SHARE * np.median(spread[varies]))
    return spreads


def _channels_shifted_by(op: Builder, bias: ir.Value) -> ir.Value | None:
    """Return the output of the node that adds the vector, as [rows, channels, positions]."""
    shape = array_of(bias).shape
    for node, index in bias.uses():
        is_added = is_op(node, "Add") or (index == BIAS and not is_op(node, *RECURRENT_OPS))
        if not is_added or node.graph is not op.graph or is_op(node, "GroupNormalization"):
            continue
        y, count = op.Cast(node.outputs[0], to=ir.DataType.FLOAT), math.prod(shape)
        if is_op(node, *_CHANNELS_FIRST):
            return op.Reshape(y, [0, 0, -1])
        if not shape or shape[-1] == count:
            return op.Reshape(y, [-1, count, 1])
    return None
