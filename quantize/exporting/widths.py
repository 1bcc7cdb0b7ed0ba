"""Gives each integer kernel one type of activations, where a graph mixes 8 and 16 bits.

Each level of 8 bits is also a level of 16 bits at 1/256 of the scale. So a kernel can read and write those, with
conversions around it, and still compute what was simulated.
"""

import numpy as np
import onnx_ir as ir

from quantize.exporting.cpu_fallback import is_integer_group
from quantize.graph.dataflow import data_positions, only_moves_values
from quantize.graph.qdq import QdqParameters, level_type
from quantize.targets.target import Target
from rewrites.builder import Builder
from rewrites.editing import replace_uses
from rewrites.layers import BIAS, LINEAR_OPS
from rewrites.values import (
    Array,
    array_of,
    attribute,
    constant_of,
    input_of,
    is_op,
    optional_input,
    producer_of,
)

_FINER = 256
_NARROW, _WIDE = ir.DataType.UINT8, ir.DataType.UINT16


def match_widths(op: Builder, target: Target) -> None:
    """Edit a QDQ graph in place. Prune and sort it afterwards."""
    widened: dict[ir.Value, ir.Value] = {}

    def wide(x: ir.Value) -> ir.Value:
        if x not in widened:
            with op.scope(f"{x.name}/widen"):
                widened[x] = _widen(op, producer_of(x))
        return widened[x]

    for node in [node for node in op.graph if only_moves_values(node) and is_integer_group(node, target)]:
        _keep_grid(op, node)
    for node in list(op.graph):
        if is_op(node, "QuantizeLinear") and _changes_narrow_scale(node):
            node.replace_input_with(0, wide(input_of(node, 0)))
        elif is_integer_group(node, target) and not only_moves_values(node):
            if is_op(node, "InstanceNormalization"):
                node.replace_input_with(BIAS, _as_int32(op, producer_of(input_of(node, BIAS))))
            readers = [reader for y in node.outputs for reader in y.consumers()]
            types = {index: level_type(producer_of(input_of(node, index))) for index in _matched_inputs(node)}
            if _WIDE not in (*types.values(), *map(level_type, readers)):
                continue
            for index in (index for index, dtype in types.items() if dtype == _NARROW):
                node.replace_input_with(index, wide(input_of(node, index)))
                if is_op(node, *LINEAR_OPS) and (bias := optional_input(node, BIAS)) is not None:
                    node.replace_input_with(BIAS, _finer_bias(op, producer_of(bias)))
            for quantize in (each for each in readers if level_type(each) == _NARROW):
                with op.scope(f"{node.name}/wide"):
                    replace_uses([(quantize, 0)], _wide_pair(op, input_of(quantize, 0), like=quantize))


def _keep_grid(op: Builder, move: ir.Node) -> None:
    """The HTP moves levels without converting them, so any other grid must come after the input's."""
    before = producer_of(input_of(move, 0))
    for quantize in (reader for y in move.outputs for reader in y.consumers()):
        if _parameters(quantize).key != _parameters(before).key and _parameters(before).axis is None:
            with op.scope(move.name or ""):
                levels = op.QuantizeLinear(input_of(quantize, 0), *before.inputs[1:])
                quantize.replace_input_with(0, op.DequantizeLinear(levels, *before.inputs[1:]))


def _changes_narrow_scale(quantize: ir.Node) -> bool:
    """onnxruntime would merge two pairs of one type in a row into one, with a scale that is neither's."""
    before = input_of(quantize, 0).producer()
    if before is None or not is_op(before, "DequantizeLinear") or level_type(before) != _NARROW:
        return False
    return level_type(quantize) == _NARROW and _parameters(before).key != _parameters(quantize).key


def _matched_inputs(node: ir.Node) -> list[int]:
    """The inputs that must have the output's type. A weight, a slope and a product's second operand keep 8 bits."""
    if is_op(node, *LINEAR_OPS):
        return [int(constant_of(producer_of(input_of(node, 0)).inputs[0]) is not None)]
    if is_op(node, "PRelu"):
        return [0]
    return [
        i for i in data_positions(node) if level_type(producer_of(input_of(node, i))) != ir.DataType.INT32
    ]


def _parameters(node: ir.Node) -> QdqParameters:
    parameters = QdqParameters.of(node)
    assert parameters is not None, "an export's parameters are constants"
    return parameters


def _finer_parameters(op: Builder, node: ir.Node) -> list[ir.Value]:
    parameters = _parameters(node)
    return [
        op.constant(parameters.scale / np.float32(_FINER)),
        op.constant(_finer_levels(parameters.zero_point)),
    ]


def _finer_levels(levels: Array) -> Array:
    return np.asarray(levels.astype(np.uint16) * np.uint16(_FINER))


def _wide_pair(op: Builder, x: ir.Value, like: ir.Node) -> ir.Value:
    parameters, axis = _finer_parameters(op, like), attribute(like, "axis")
    return op.DequantizeLinear(op.QuantizeLinear(x, *parameters, axis=axis), *parameters, axis=axis)


def _widen(op: Builder, dequantize: ir.Node) -> ir.Value:
    levels = input_of(dequantize, 0)
    if not levels.is_initializer():
        x, quantize = dequantize.outputs[0], levels.producer()
        if quantize is not None and input_of(quantize, 0).is_graph_input():
            # The provider leaves an input's pair to the CPU, and cannot compile a conversion right behind it.
            lowest = op.DequantizeLinear(np.uint8(0), *dequantize.inputs[1:])
            x = op.DequantizeLinear(
                op.QuantizeLinear(op.Max(x, lowest), *quantize.inputs[1:]), *quantize.inputs[1:]
            )
        return _wide_pair(op, x, like=dequantize)
    stored = op.initializer(f"{levels.name}/wide", _finer_levels(array_of(levels)))
    return op.DequantizeLinear(stored, *_finer_parameters(op, dequantize), axis=attribute(dequantize, "axis"))


def _finer_bias(op: Builder, dequantize: ir.Node) -> ir.Value:
    """A bias must keep the scale of the input times that of the weight."""
    levels, scale = input_of(dequantize, 0), input_of(dequantize, 1)
    limits = np.iinfo(np.int32)
    finer = (array_of(levels).astype(np.int64) * _FINER).clip(limits.min, limits.max).astype(np.int32)
    return op.DequantizeLinear(
        op.initializer(f"{levels.name}/wide", finer),
        op.initializer(f"{scale.name}/wide", array_of(scale) / np.float32(_FINER)),
        *dequantize.inputs[2:],
        axis=attribute(dequantize, "axis"),
    )


def _as_int32(op: Builder, dequantize: ir.Node) -> ir.Value:
    """The HTP's InstanceNormalization takes only such a bias, but at any scale."""
    levels = input_of(dequantize, 0)
    steps = array_of(levels).astype(np.int32) - _parameters(dequantize).zero_point.astype(np.int32)
    return op.DequantizeLinear(op.initializer(f"{levels.name}/int32", steps), dequantize.inputs[1])
