"""Learns a block's rounding, scales, biases and ranges, so that its outputs are the float model's.

The weights start from GPTQ's targets, and move freely between their levels. A pull towards the nearest level grows
until all have settled, and each is meanwhile made up for by those that have not. The last steps move only what is
continuous.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from quantize.calibration.options import FINE_GRID_BITS
from quantize.graph.quantizer import Quantizer, quantizers_in
from quantize.operators.grid import NUMPY
from quantize.operators.quantizers import SCALE
from quantize.optim.gains import along_channels, gain_name, over_weight
from quantize.optim.optimizers import LearningRate
from quantize.optim.units import Kind, Unit
from rewrites.builder import Builder
from rewrites.editing import prune, replace_uses
from rewrites.values import Array, array_of, is_op, name_of

# These are in the units of `optim.units`, for a block of 600 steps.
_RATES: dict[Kind, float] = {"weight": 0.04, "gain": 0.002, "vector": 0.003, "range": 0.003}
_USUAL_STEPS = 600
_ROUNDED_AFTER = 0.8
_LEVELS = "/levels"


def soften(
    block: ir.Model, scalable: set[str], units: Mapping[str, Unit], steps: int
) -> dict[str, LearningRate]:
    """Make the block's weights their levels times their scales times a gain, and return the rates of all that learns.

    `scalable` names the weights that may change, and `units` the other variables.
    """
    graph, op = block.graph, Builder(block.graph, "soft")
    # The noise of a rate that is too high costs more than a long run gains by it.
    slowing = min(2.0, (_USUAL_STEPS / steps) ** 0.3)
    rates = {}
    for quantizer in [q for q in quantizers_in(graph) if q.is_weight and q.source.name in scalable]:
        grid, scale = quantizer.grid, quantizer.grid.scale(NUMPY, *quantizer.stored_range())
        gain = op.initializer(gain_name(quantizer), np.ones_like(scale))
        rates[name_of(gain)] = LearningRate(np.array(_RATES["gain"] * slowing), normalized=True)
        first, last = grid.levels
        exact = (_read_by(quantizer) / along_channels(quantizer, scale)).clip(first, last)
        is_soft = grid.num_bits < FINE_GRID_BITS
        levels = op.initializer(name_of(quantizer.source) + _LEVELS, exact if is_soft else np.rint(exact))
        if is_soft:
            rate = np.array(_RATES["weight"] * slowing)
            rates[name_of(levels)] = LearningRate(rate, True, until=_ROUNDED_AFTER, levels=(first, last))
        scales = op.Mul(gain, scale)
        shape = list(along_channels(quantizer, scale).shape)
        replace_uses(tuple(quantizer.y.uses()), op.Mul(levels, op.Reshape(scales, shape)))
        replace_uses(tuple(quantizer.node.outputs[SCALE].uses()), scales)
    prune(graph)
    graph.sort()
    for name, unit in units.items():
        if name in graph.initializers and unit.kind in ("vector", "range"):
            rate = _RATES[unit.kind] * slowing * unit.size
            rates[name] = LearningRate(rate, normalized=True, logarithmic=unit.kind == "range")
    return rates


def can_soften(quantizer: Quantizer) -> bool:
    """Whether all its channels have the same integer levels. Most rows of a table are in no sample."""
    is_table = any(is_op(node, "Gather") for node in quantizer.result.consumers())
    return quantizer.grid.signed and not quantizer.grid.is_float8 and not is_table


def _read_by(quantizer: Quantizer) -> Array:
    weight = array_of(quantizer.source)
    return weight if (blocks := quantizer.blocks) is None else blocks.rows(weight)


def hardened(graph: ir.Graph, variables: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
    """Yield the variables, with each weight in place of its levels."""
    weights = {name_of(q.source) + _LEVELS: q for q in quantizers_in(graph) if q.is_weight}
    for name, array in variables.items():
        if (quantizer := weights.get(name)) is None:
            yield name, array
            continue
        scale = over_weight(quantizer, quantizer.grid.scale(NUMPY, *quantizer.stored_range()))
        levels = np.rint(array if (blocks := quantizer.blocks) is None else blocks.matrix(array))
        yield name_of(quantizer.source), levels * scale
