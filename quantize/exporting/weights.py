"""Writes weights and biases as integers: behind DequantizeLinear, or for float layers behind a Cast and a Mul."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantize.exporting.blocks import write_blocks
from quantize.exporting.integers import Pairs
from quantize.graph.bias import RoundedBias
from quantize.graph.dataflow import quantizer_behind
from quantize.graph.quantizer import Quantizer, is_quantizer
from quantize.planning.importing.scaled_weights import CAST_WEIGHT
from quantize.targets.target import Target
from rewrites.builder import Builder
from rewrites.editing import replace_value
from rewrites.layers import ARITHMETIC_OPS, BIAS, WEIGHTED_OPS, is_parameter
from rewrites.values import (
    Array,
    array_of,
    attribute,
    constant_of,
    input_of,
    is_op,
    optional_input,
    producer_of,
    rank_of,
)


def write_bias(pairs: Pairs, bias: RoundedBias) -> None:
    replace_value(
        pairs.op, bias.rounded, _as_int32(pairs.op, bias.bias, np.asarray(_scale_in(pairs, bias.scale)))
    )


def write_float_biases(pairs: Pairs) -> None:
    """Round each bias that another tool left in float beside integers. Call before the quantizers are written."""
    for layer in [node for node in pairs.op.graph if _reads_integers(node, pairs.target)]:
        bias = optional_input(layer, BIAS)
        if bias is not None and is_parameter(bias) and rank_of(bias) == 1:
            x, weight = (
                pairs.parameters[each] for i in (0, 1) if (each := quantizer_behind(input_of(layer, i)))
            )
            scale = np.asarray(x.scale * weight.scale)
            if scale.shape in ((), array_of(bias).shape) and np.all(np.abs(array_of(bias)) < scale * 2.0**31):
                layer.replace_input_with(BIAS, _as_int32(pairs.op, bias, scale))


def _as_int32(op: Builder, bias: ir.Value, scale: Array) -> ir.Value:
    name, limits = bias.name, np.iinfo(np.int32)
    steps = np.rint(array_of(bias) / scale).astype(np.float64).clip(limits.min, limits.max)
    levels = op.initializer(f"{name}/int32", steps.astype(np.int32))
    zero_point = op.initializer(f"{name}/zero_point", np.zeros(scale.shape, np.int32))
    with op.scope(name or ""):
        return op.DequantizeLinear(
            levels, op.initializer(f"{name}/scale", scale), zero_point, axis=0 if scale.ndim else None
        )


def _scale_in(pairs: Pairs, value: ir.Value) -> Array:
    """Evaluate a scale, which is a constant, a quantizer's output, or the product of two scales."""
    if (constant := constant_of(value)) is not None:
        return constant
    producer = value.producer()
    assert producer is not None
    if not is_op(producer, "Mul"):
        return pairs.parameters[Quantizer(producer)].scale
    product: Array = _scale_in(pairs, input_of(producer, 0)) * _scale_in(pairs, input_of(producer, 1))
    return product


@dataclass(frozen=True)
class FloatUse:
    """A layer that computes in float, and which of its inputs is the weight, perhaps after a Transpose."""

    layer: ir.Node
    index: int


def float_uses_of_weights(pairs: Pairs) -> dict[Quantizer, list[FloatUse]]:
    """Find the layers whose weights onnxruntime should turn into floats at load. Call before writing anything."""
    found: dict[Quantizer, list[FloatUse]] = defaultdict(list)
    if not pairs.target.conventions.runs_in_onnxruntime:
        return found
    for node in pairs.op.graph.all_nodes():
        takes_weights = is_op(node, *WEIGHTED_OPS, *ARITHMETIC_OPS) and not is_op(node, "Gather")
        if not takes_weights or _reads_integers(node, pairs.target):
            continue
        for index, value in enumerate(node.inputs):
            quantizer = None if value is None else _weight_behind(value)
            if quantizer is None or quantizer.blocks or pairs.parameters[quantizer].zero_point.any():
                continue
            # For another tool's product or sum, onnxruntime has a kernel that its maker may have meant.
            is_theirs = quantizer.imported and CAST_WEIGHT not in node.metadata_props
            if (
                not (is_theirs and is_op(node, "Gemm", "MatMul", *ARITHMETIC_OPS))
                and not quantizer.grid.is_float8
            ):
                found[quantizer].append(FloatUse(node, index))
    return found


def _weight_behind(value: ir.Value) -> Quantizer | None:
    node = value.producer()
    if node is not None and is_op(node, "Transpose"):
        node = input_of(node, 0).producer()
    if node is None or not is_quantizer(node) or constant_of(node.inputs[0]) is None:
        return None
    return Quantizer(node)


def _reads_integers(layer: ir.Node, target: Target) -> bool:
    """Whether the layer can get an integer kernel, which it cannot inside If, Loop or Scan."""
    if not is_op(layer, *target.layers):
        return False
    quantizers = [quantizer_behind(input_of(layer, index)) for index in (0, 1)]
    return all(each is not None and each.node.graph is layer.graph for each in quantizers)


def _write_float_uses(pairs: Pairs, quantizer: Quantizer, levels: ir.Value, uses: list[FloatUse]) -> None:
    """onnxruntime folds a Cast and a Mul at load. It never folds a DequantizeLinear, and would run that each time."""
    op, parameters = pairs.op, pairs.parameters[quantizer]
    scale, rank = parameters.scale, array_of(quantizer.x).ndim
    if parameters.axis is not None:
        scale = scale.reshape(-1, *[1] * (rank - 1 - parameters.axis % rank))
    weight = op.Mul(op.Cast(levels, to=ir.DataType.FLOAT), op.initializer(f"{quantizer.x.name}/scale", scale))
    for use in uses:
        before = producer_of(input_of(use.layer, use.index))
        transposed = is_op(before, "Transpose")
        use.layer.replace_input_with(
            use.index, op.Transpose(weight, perm=attribute(before, "perm")) if transposed else weight
        )


def write_weight(pairs: Pairs, quantizer: Quantizer, float_uses: list[FloatUse]) -> None:
    if (blocks := quantizer.blocks) is not None:
        return write_blocks(pairs, quantizer, blocks)
    op, parameters, weight = pairs.op, pairs.parameters[quantizer], constant_of(quantizer.x)
    assert weight is not None
    stored = parameters.stored(weight, packed=pairs.target.packs_weights)
    axis = None if parameters.axis is None else parameters.axis % stored.ndim
    levels = op.initializer(f"{quantizer.x.name}/{stored.dtype.name}", stored)
    # The runtime folds this Cast at load and then fuses as usual; it has no fast kernels for 4 bits.
    widened = levels if levels.dtype == parameters.dtype else op.Cast(levels, to=parameters.dtype)
    if float_uses:
        _write_float_uses(pairs, quantizer, widened, float_uses)
    conventions = pairs.target.conventions
    for reader in (
        quantizer.y.consumers() if conventions.computes_on_levels or conventions.lacks_floats else ()
    ):
        if is_op(reader, "Transpose"):
            order = attribute(reader, "perm", list(range(stored.ndim))[::-1])
            moved = None if axis is None else list(order).index(axis)
            _replace_anywhere(
                pairs, reader, pairs.dequantize(quantizer, op.Transpose(widened, perm=order), moved)
            )
        elif conventions.computes_on_levels and _looks_up_rows(reader, op.graph):
            _write_lookup(pairs, quantizer, reader, widened, axis)
    restored = pairs.dequantize(quantizer, widened, axis)
    replace_value(op, quantizer.y, restored)
    if axis is None:
        pairs.tables[restored] = quantizer


def _looks_up_rows(node: ir.Node, graph: ir.Graph) -> bool:
    return is_op(node, "Gather") and node.graph is graph and attribute(node, "axis", 0) == 0


def _replace_anywhere(pairs: Pairs, node: ir.Node, value: ir.Value) -> None:
    replace_value(pairs.op, node.outputs[0], value)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    node.metadata_props.clear()


def _write_lookup(
    pairs: Pairs, quantizer: Quantizer, gather: ir.Node, table: ir.Value, axis: int | None
) -> None:
    """Dequantize the rows that are looked up, not the whole table."""
    op, indices, parameters = pairs.op, input_of(gather, 1), pairs.parameters[quantizer]
    if axis is None:
        _replace_anywhere(pairs, gather, pairs.dequantize(quantizer, op.Gather(table, indices), None))
    elif axis == 0 and not parameters.zero_point.any():
        # DequantizeLinear takes no scale that varies with the indices, so a Mul applies it.
        unit = op.initializer(f"{quantizer.x.name}/unit", np.float32(1))
        zero = op.initializer(f"{quantizer.x.name}/zero", np.zeros((), parameters.dtype.numpy()))
        column = parameters.scale.reshape(-1, *[1] * (array_of(quantizer.x).ndim - 1))
        scales = op.Gather(op.initializer(f"{quantizer.x.name}/row_scale", column), indices)
        rows = op.DequantizeLinear(op.Gather(table, indices), unit, zero)
        _replace_anywhere(pairs, gather, op.Mul(rows, scales))
