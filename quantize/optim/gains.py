"""Trains a weight's scale without changing its levels.

Moving a learned range alone would round the weight anew, which undoes GPTQ's choices at random. A gain
multiplies the rounded weight instead. Afterwards it is folded into both the weight and its range.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from quantize.graph.modes import has_training_only_parts
from quantize.graph.quantizer import Quantizer, quantizers_in
from quantize.graph.record import LEARNED_RANGES, Record
from quantize.operators.quantizers import SCALE
from rewrites.builder import Builder
from rewrites.editing import replace_uses
from rewrites.mapped import Spill, release_pages
from rewrites.topology import only_reader
from rewrites.values import Array, array_of, name_of

GAIN = "/scale_gain"
# A range cannot change its sign.
_LEAST_GAIN = np.float32(1e-3)


def gain_name(quantizer: Quantizer) -> str:
    return name_of(quantizer.source) + GAIN


def scalable_weights(graph: ir.Graph) -> Iterator[Quantizer]:
    """Yield the quantizers with a learned range that share neither it nor their stored weight."""
    if has_training_only_parts(graph):
        return
    learned = set(Record.of(graph).collection(LEARNED_RANGES))
    quantizers = [q for q in quantizers_in(graph) if not q.is_fixed]
    sharers = Counter(q.range_variables[0] for q in quantizers)
    for quantizer in quantizers:
        low, weight = quantizer.range_variables[0], quantizer.source
        if low.name in learned and sharers[low] == 1 and weight.is_initializer() and only_reader(weight):
            yield quantizer


def along_channels(quantizer: Quantizer, by_range: Array) -> Array:
    """Shape one number for each range so that it broadcasts against what the quantizer reads."""
    shape = [1] * (2 if quantizer.blocks else array_of(quantizer.x).ndim)
    if quantizer.axis is not None:
        shape[quantizer.axis] = -1
    return by_range.reshape(shape)


def over_weight(quantizer: Quantizer, by_range: Array) -> Array:
    """Shape one number for each range so that it broadcasts against the stored weight."""
    if (blocks := quantizer.blocks) is None:
        return along_channels(quantizer, by_range)
    return blocks.matrix(np.repeat(by_range[:, None], blocks.size, axis=1))


def add_gain(op: Builder, quantizer: Quantizer) -> ir.Value:
    """Multiply the quantizer's output and its scale by a new variable of ones. Sort the graph afterwards."""
    ones = np.ones_like(quantizer.stored_range()[0])
    shape = list(along_channels(quantizer, ones).shape)
    gain = op.initializer(gain_name(quantizer), ones)
    for value, factor in ((quantizer.y, op.Reshape(gain, shape)), (quantizer.node.outputs[SCALE], gain)):
        if uses := tuple(value.uses()):
            replace_uses(uses, op.Mul(value, factor))
    return gain


def with_gains_applied(model: ir.Model, state: Mapping[str, Array]) -> dict[str, Array]:
    """Replace each gain by the weight and the range that it stands for."""
    applied, spill = dict(state), Spill()
    for quantizer in quantizers_in(model.graph):
        if not quantizer.is_weight or (gain := applied.pop(gain_name(quantizer), None)) is None:
            continue
        # With frozen levels, the gains of blocks lie as the blocks do in the weight.
        if gain.ndim == 3 and quantizer.blocks is not None and quantizer.blocks.channel_axis:
            gain = gain[:, 0].T
        by_range = np.maximum(gain, _LEAST_GAIN).ravel()
        name = name_of(quantizer.source)
        weight = applied.get(name, array_of(quantizer.source))
        applied[name] = spill.keep(weight * over_weight(quantizer, by_range))
        for end in quantizer.range_variables:
            applied[name_of(end)] = array_of(end) * by_range.reshape(array_of(end).shape)
        release_pages()
    return applied
