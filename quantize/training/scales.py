"""Trains only the scales of a language model's weights, with the integers frozen.

Float weights with their gradients and Adam's averages would take 16 bytes for each weight. Here it is one byte,
and the rounding that GPTQ chose stays as it is.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from quantize.graph.merged import first_step_of
from quantize.graph.modes import has_training_only_parts, leave_training
from quantize.graph.quantizer import Quantizer, quantizers_in
from quantize.graph.record import TRAINABLE_VARIABLES, editing_record
from quantize.graph.roles import Roles
from quantize.graph.weight_ranges import quantized_weights
from quantize.operators.grid import NUMPY
from quantize.optim.gains import GAIN, gain_name
from quantize.optim.optimizers import LearningRate
from rewrites.builder import Builder
from rewrites.editing import prune, replace_node, replace_value
from rewrites.mapped import Spill, release_pages
from rewrites.products import scale_product, transposes_matrix
from rewrites.values import Array, array_of, attribute, input_of, is_op, name_of, rank_of

# A scale changes by a share of itself, which is at most this over the grid's number of steps.
_RATE = 0.006
# Up to this many weights, training them all takes little memory.
MOST_WEIGHTS_TO_TRAIN = 1 << 24


def trains_scales(model: ir.Model, saved_variables: Collection[str] | None) -> bool:
    """Whether it is a large, calibrated language model without static activations. A run resumes as it began."""
    if saved_variables is not None:
        scaled = {name.removesuffix(GAIN) for name in saved_variables if name.endswith(GAIN)}
        return bool(scaled) and scaled.isdisjoint(saved_variables)
    quantizers = [q for q in quantizers_in(model.graph) if not q.is_fixed]
    is_plain = all(map(_can_freeze, quantizers)) and not has_training_only_parts(model.graph)
    is_large = is_plain and sum(array_of(q.source).size for q in quantizers) > MOST_WEIGHTS_TO_TRAIN
    return is_large and Roles.of(model.graph).predicts_tokens


def _can_freeze(q: Quantizer) -> bool:
    is_matrix = q.is_weight and q.source.is_initializer() and rank_of(q.source) == 2 and q.axis is not None
    return (
        is_matrix and not q.is_observed and not q.imported and q.grid.num_bits <= 8 and not q.grid.is_float8
    )


def with_frozen_levels(
    model: ir.Model, frozen: Collection[str], learning_rate: float | None
) -> tuple[ir.Model, dict[str, LearningRate]]:
    """Return a copy whose weights are their levels times their scales times a gain, and the gains' rates."""
    model = first_step_of(model.clone())
    with editing_record(model.graph) as record:
        record.originals.clear()
    leave_training(model.graph)
    op, rates, spill = Builder(model.graph, "scales"), {}, Spill()
    # onnxruntime cannot fold an input's default, and so keeps the levels as bytes.
    model.graph.inputs.append(unit := op.initializer("unit_scale", np.float32(1)))
    for quantizer, weight in quantized_weights(model):
        grid, name = quantizer.grid, gain_name(quantizer)
        low, high = (_as_factors(quantizer, end) for end in quantizer.stored_range())
        levels = grid.count_steps(NUMPY, _in_blocks(quantizer, weight), low, high, False).astype(np.int8)
        gain = op.initializer(name, np.ones(quantizer.stored_range()[0].shape, np.float32).reshape(low.shape))
        scale = op.Mul(op.initializer(f"{name}/scale", grid.scale(NUMPY, low, high)), gain)
        steps = op.DequantizeLinear(op.initializer(f"{name}/levels", spill.keep(levels)), unit)
        if name_of(quantizer.source) not in frozen:
            rate = _RATE / grid.steps if learning_rate is None else learning_rate
            rates[name] = LearningRate(np.array(rate), normalized=learning_rate is None)
        if quantizer.blocks is None:
            _scale_results(op, quantizer.result, steps, scale, bool(quantizer.axis))
        replace_value(op, quantizer.result, _as_matrix(op, quantizer, op.Mul(steps, scale)))
        release_pages()
    prune(model.graph)
    with editing_record(model.graph) as record:
        record.collections = {TRAINABLE_VARIABLES: list(rates)}
    model.graph.sort()
    return model, rates


def _scale_results(op: Builder, weight: ir.Value, steps: ir.Value, scale: ir.Value, by_column: bool) -> None:
    """Let the weight's products and lookups read its levels, and scale their results.

    The gradient of a scale then needs none of the weight, which saves a quarter of a step's products.
    """
    for node, index in tuple(weight.uses()):
        if transposes_matrix(node):
            _scale_results(op, node.outputs[0], op.Transpose(steps, perm=[1, 0]), scale, not by_column)
        elif is_op(node, "Gather") and index == 0 and not attribute(node, "axis") and not by_column:
            rows, factors = (
                op.Gather(each, input_of(node, 1)) for each in (steps, op.Reshape(scale, [-1, 1]))
            )
            replace_node(op, node, [op.Mul(rows, factors)])
        elif is_op(node, "Gemm", "MatMul") and index == 1 and by_column != bool(attribute(node, "transB")):
            node.replace_input_with(1, steps)
            scale_product(op, node, op.Reshape(scale, [-1]))


def _in_blocks(quantizer: Quantizer, rows: Array) -> Array:
    """Arrange what the quantizer reads so that a Reshape gives the weight: with the blocks' axis split in two."""
    if (blocks := quantizer.blocks) is None:
        return rows
    split = rows.reshape(blocks.channels, -1, rows.shape[1])
    return np.ascontiguousarray(split.transpose(1, 2, 0)) if blocks.channel_axis else split


def _as_factors(quantizer: Quantizer, by_range: Array) -> Array:
    """Shape one number for each range so that it broadcasts against `_in_blocks`."""
    if quantizer.blocks is None and quantizer.axis != 0:
        return by_range[None]
    return _in_blocks(quantizer, by_range[:, None])


def _as_matrix(op: Builder, quantizer: Quantizer, split: ir.Value) -> ir.Value:
    if (blocks := quantizer.blocks) is None:
        return split
    padded = op.Reshape(split, [-1, blocks.channels] if blocks.channel_axis else [blocks.channels, -1])
    if blocks.inputs % blocks.size == 0:
        return padded
    return op.Slice(padded, [0], [blocks.inputs], [1 - blocks.channel_axis])
