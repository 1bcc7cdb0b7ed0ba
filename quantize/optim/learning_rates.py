"""Learning rates that need no tuning.

Folding batch normalization leaves channels of very different sizes, so no one rate suits a whole model.
Each channel moves in proportion to its own size, and to the error that training has to undo.
"""

import math

import numpy as np
import onnx_ir as ir

from quantize.graph.quantizer import quantizers_in
from quantize.graph.record import LEARNED_RANGES, TRAINABLE_VARIABLES, Record
from quantize.optim.optimizers import LearningRate
from rewrites.values import Array, array_of, name_of

# These rates hold for an error of 1, and are relative to the size of the variable.
_WEIGHT_RATE = 0.2
_VECTOR_RATE = 0.01
_RANGE_RATE = 0.03
_LARGEST_ERROR = 0.3
_FEW_STEPS = 15
# An element this many times the median one does not count towards a vector's size.
_OUTLIER_FACTOR = 100


def choose_learning_rates(
    graph: ir.Graph, error: float, learning_rate: float | None
) -> dict[str, LearningRate]:
    """A learning rate for each parameter and learned range. `error` is the outputs' noise over their signal."""
    record = Record.of(graph)
    weights = [quantizer for quantizer in quantizers_in(graph) if quantizer.is_weight]
    # Imported weights are already rounded, so the float model made from them shows none of their error.
    hidden = max((2 / quantizer.grid.steps for quantizer in weights if quantizer.imported), default=0.0)
    error = min(max(error, hidden), _LARGEST_ERROR)
    axes = {name_of(quantizer.x): quantizer.axis for quantizer in weights}
    axes |= {name_of(blocks.weight): blocks.channel_axis for q in weights if (blocks := q.blocks)}
    rates = {}
    for name in record.collection(TRAINABLE_VARIABLES):
        if learning_rate is None:
            rates[name] = LearningRate(
                error * _unit(array_of(graph.initializers[name]), axes.get(name)), normalized=True
            )
        else:
            rates[name] = LearningRate(np.array(learning_rate), normalized=False)
    # The more levels a weight has, the more steps a change of its range moves the outer ones, undoing their rounding.
    steps = {name_of(end): q.grid.steps for q in weights if not q.is_fixed for end in q.range_variables}
    for name in record.collection(LEARNED_RANGES):
        rate = 0.0 if learning_rate == 0 else error * _RANGE_RATE * min(1, _FEW_STEPS / steps.get(name, 1))
        rates[name] = LearningRate(np.array(rate), normalized=True, logarithmic=True)
    return rates


def _unit(parameter: Array, channel_axis: int | None) -> Array:
    """The parameter's learning rate for an error of 1."""
    if sum(size > 1 for size in parameter.shape) <= 1:
        return np.array(_VECTOR_RATE * _usual_size(parameter))
    others = tuple(axis for axis in range(parameter.ndim) if axis != (channel_axis or 0) % parameter.ndim)
    size = np.sqrt(np.mean(np.square(parameter), others if channel_axis is not None else None, keepdims=True))
    # The updates of one channel's weights are correlated, so their effect on its output grows with their number.
    unit: Array = _WEIGHT_RATE * size / math.sqrt(math.prod(parameter.shape[axis] for axis in others))
    return unit


def _usual_size(vector: Array) -> float:
    """Return the root mean square without outliers, one of which would set the rate for all channels."""
    sizes = np.abs(vector, dtype=np.float64)
    if sizes.any():
        sizes = sizes[sizes <= _OUTLIER_FACTOR * np.median(sizes[sizes > 0])]
    return float(np.sqrt(np.mean(np.square(sizes))))
