"""Fold batch normalization into the layer before it.

With sigma = sqrt(variance + epsilon), for each output channel:

    gamma * (L(x, W) + b - mean) / sigma + beta  =  L(x, W * gamma / sigma) + (b - mean) * gamma / sigma + beta
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.editing import replace_value
from rewrites.layers import BIAS, MatrixLayout, is_learned, is_parameter
from rewrites.topology import only_reader
from rewrites.values import Array, array_of, attribute, input_of, is_op, optional_input, rank_of

FOLDED = "/folded"


@dataclass(frozen=True)
class BatchNorm:
    """The parameters of a batch normalization, kept so that its statistics can train after it was folded."""

    name: str
    # The layer that it was folded into, with that layer's former weight and bias, or else the node itself.
    node: ir.Node
    weight: ir.Value | None
    bias: ir.Value | None
    gamma: ir.Value
    beta: ir.Value
    mean: ir.Value
    variance: ir.Value
    epsilon: float
    momentum: float


def fold_batch_norms(op: Builder, all_live: bool = False) -> list[BatchNorm]:
    """Put every batch normalization in inference mode, and fold those that alone read a layer.

    Returns the live ones, whose parameters stay in the graph: those that were in training mode, or all.
    """
    live: list[BatchNorm] = []
    for node in list(op.graph):
        if is_op(node, "Add", "Mul"):
            _fold_vector(op, node, live)
        elif is_op(node, "BatchNormalization") and all(map(is_parameter, node.inputs[1:])):
            is_live = all_live or bool(attribute(node, "training_mode")) or len(node.outputs) > 1
            norm = _fold(op, node)
            live += [norm] if is_live else []
    kept = {value for norm in live for value in vars(norm).values() if isinstance(value, ir.Value)}
    _pass_names_on(op.graph, kept)
    op.graph.sort()
    return live


def _pass_names_on(graph: ir.Graph, kept: set[ir.Value]) -> None:
    """A folded tensor takes the name of the one that it replaces, unless that is still needed."""
    # The last of several folds comes first, and hands its name back through the others.
    for name in sorted(graph.initializers, key=len, reverse=True):
        value = graph.initializers[name]
        former = graph.initializers.get(name.removesuffix(FOLDED))
        if former is not None and not (
            former is value or former in kept or former.uses() or former.is_graph_output()
        ):
            del graph.initializers[name.removesuffix(FOLDED)]
            value.name = former.name


def _foldable_layer(value: ir.Value) -> ir.Node | None:
    layer = value.producer()
    if layer is None or only_reader(value) is None:
        return None
    if not is_op(layer, "Conv", "ConvTranspose", "Gemm", "MatMul") or not is_parameter(layer.inputs[1]):
        return None
    if is_op(layer, "MatMul") and not rank_of(input_of(layer, 0)) == rank_of(input_of(layer, 1)) == 2:
        return None
    bias = optional_input(layer, BIAS)
    plain_bias = bias is None or (is_parameter(bias) and rank_of(bias) == 1)
    return layer if plain_bias and attribute(layer, "beta", 1.0) == 1.0 else None


def _fold_vector(op: Builder, node: ir.Node, live: list[BatchNorm]) -> None:
    """Some exporters write a convolution's bias as an Add, and a frozen normalization as a Mul and an Add."""
    result, stored = sorted((input_of(node, 0), input_of(node, 1)), key=is_parameter)
    layer = _foldable_layer(result)
    if layer is None or not is_op(layer, "Conv") or not is_learned(stored):
        return
    # A live normalization computes its layer's weights anew in each step.
    if any(norm.node is layer for norm in live):
        return
    weight, bias, vector = input_of(layer, 1), optional_input(layer, BIAS), array_of(stored)
    channels, _, *kernel = array_of(weight).shape
    per_channel = (channels, *[1] * len(kernel))
    if vector.shape not in (per_channel, (1, *per_channel)):
        return
    if is_op(node, "Add"):
        _set_input(op, layer, BIAS, vector.ravel() + (array_of(bias) if bias else 0), keep=bias or stored)
    else:
        _set_input(op, layer, 1, array_of(weight) * vector.reshape(*per_channel, 1), keep=weight)
        if bias is not None:
            _set_input(op, layer, BIAS, array_of(bias) * vector.ravel(), keep=bias)
    _bypass(op, node, layer)


def _fold(op: Builder, node: ir.Node) -> BatchNorm:
    gamma, beta, mean, variance = (input_of(node, index) for index in range(1, 5))
    epsilon, momentum = attribute(node, "epsilon", 1e-5), attribute(node, "momentum", 0.9)
    for running, stored in zip(node.outputs[1:], (mean, variance), strict=False):
        replace_value(op, running, stored)
    node.resize_outputs(1)
    node.attributes.pop("training_mode", None)

    layer = _foldable_layer(input_of(node, 0))
    weight, bias = (None, None) if layer is None else (layer.inputs[1], optional_input(layer, BIAS))
    if layer is not None and weight is not None:
        layer.op_type = "Gemm" if is_op(layer, "MatMul") else layer.op_type
        factor = array_of(gamma) / np.sqrt(array_of(variance) + np.float32(epsilon))
        shift = ((0 if bias is None else array_of(bias)) - array_of(mean)) * factor + array_of(beta)
        layout = MatrixLayout.of(layer, array_of(weight).shape)
        folded = array_of(weight).reshape(layout.grouped) * factor.reshape(layout.per_output)
        _set_input(op, layer, 1, folded.reshape(array_of(weight).shape), keep=weight)
        _set_input(op, layer, BIAS, shift, keep=bias or beta)
        _bypass(op, node, layer)
    statistics = (gamma, beta, mean, variance, epsilon, momentum)
    return BatchNorm(node.name or "", layer or node, weight, bias, *statistics)


def _set_input(op: Builder, layer: ir.Node, index: int, array: Array, keep: ir.Value) -> None:
    """Give the layer a new initializer named after `keep`, which stays as it is."""
    layer.resize_inputs(max(len(layer.inputs), index + 1))
    layer.replace_input_with(index, op.initializer(f"{keep.name}{FOLDED}", array))


def _bypass(op: Builder, node: ir.Node, layer: ir.Node) -> None:
    """Remove the node after the layer. The layer's output takes over the name of the node's."""
    name = node.outputs[0].name
    node.replace_input_with(0, None)
    node.replace_input_with(1, None)
    replace_value(op, node.outputs[0], layer.outputs[0])
    op.graph.remove(node, safe=True)
    layer.outputs[0].name = name
