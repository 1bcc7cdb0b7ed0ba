"""A layer of either model in one form, whatever was folded into it or split off it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import onnx_ir as ir

from quantize.diagnosis.stored_tensors import StoredTensor, floats_of, sources_of, stored_of
from rewrites.layers import BIAS, LINEAR_OPS, MatrixLayout
from rewrites.topology import only_reader
from rewrites.values import Array, attribute, input_of, is_op, optional_input, rank_of


class Affine(NamedTuple):
    """A node after a layer that only scales and shifts each channel. It reads the layer at `position`."""

    node: ir.Node
    position: int
    gain: Array
    shift: Array


@dataclass(eq=False)
class FoldedLayer:
    node: ir.Node
    weight_shape: tuple[int, ...]
    tail: list[Affine] = field(default_factory=list)
    # How many nodes at the start of the tail only undo the rescaling of the node's quantized result.
    restoring: int = 0

    @classmethod
    def of(cls, node: ir.Node) -> Self | None:
        if not is_op(node, "Gather", *LINEAR_OPS):
            return None
        layer = cls(node, ())
        if not sources_of(node.inputs[layer.weight_index]) or (layer.is_table and attribute(node, "axis", 0)):
            return None
        weight = stored_of(input_of(node, layer.weight_index))
        layer.weight_shape = weight.levels.shape
        is_float = weight.scale is not None or weight.dtype.is_floating_point()
        if not is_float or not weight.levels.size or not (layer.is_spatial or weight.levels.ndim == 2):
            return None
        while not layer.is_table and (affine := layer._affine_after(layer.end)) is not None:
            layer.tail.append(affine)
        return layer

    @property
    def is_table(self) -> bool:
        return self.node.op_type == "Gather"

    @property
    def is_spatial(self) -> bool:
        return self.node.op_type.startswith("Conv")

    @property
    def weight_index(self) -> int:
        return 0 if self.is_table else 1

    @property
    def data(self) -> ir.Value:
        return input_of(self.node, 1 - self.weight_index)

    @property
    def end(self) -> ir.Value:
        return (self.tail[-1].node if self.tail else self.node).outputs[0]

    @property
    def layout(self) -> MatrixLayout:
        return MatrixLayout.of(self.node, self.weight_shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """The weight's shape as [groups, outputs, inputs, taps], with outputs and inputs counted per group."""
        return self.layout.shape

    @property
    def channel_shape(self) -> tuple[int, ...]:
        """The shape of a vector that broadcasts along the output's channels."""
        return self.layout.output_channels, *[1] * (len(self.weight_shape) - 2)

    def stored(self) -> StoredTensor:
        """Return the weight, rearranged to `shape`."""
        return stored_of(input_of(self.node, self.weight_index)).rearranged(self.layout.as_matrices)

    def gain_and_bias(self) -> tuple[Array, Array]:
        """For each channel, `end` is the gain times the product with the weight, plus the bias."""
        channels = self.channel_shape[0]
        gain, bias = (
            np.full(channels, attribute(self.node, "alpha", 1), np.float32),
            np.zeros(channels, np.float32),
        )
        own = floats_of(optional_input(self.node, BIAS))
        if own is not None and own.shape[:-1] in ((), (1,)):
            bias += own.ravel() * attribute(self.node, "beta", 1)
        for affine in self.tail:
            gain, bias = gain * affine.gain, bias * affine.gain + affine.shift
        return gain, bias

    def tail_gain(self) -> Array:
        """The factor by which a change of the node's own output reaches `end`."""
        return math.prod((affine.gain for affine in self.tail), start=np.ones(1, np.float32))

    @property
    def has_bias(self) -> bool:
        shifts = any(not is_op(affine.node, "Mul") for affine in self.tail)
        return shifts or optional_input(self.node, BIAS) is not None

    def bias_step(self) -> Array:
        """For each channel, the step to which the bias is rounded at `end`. It is 0 for a float bias."""
        step = _step_of(optional_input(self.node, BIAS), self.channel_shape[0])
        for affine in self.tail:
            addend = affine.node.inputs[1 - affine.position] if is_op(affine.node, "Add") else None
            step = step * np.abs(affine.gain) + _step_of(addend, len(step))
        return step

    def by_row(self, vector: Array) -> Array:
        """Reshape a vector over the output channels to broadcast against `shape`."""
        return vector.reshape(self.shape[0], -1, 1, 1)

    def by_column(self, vector: Array) -> Array:
        return vector.reshape(self.shape[0], 1, -1, 1)

    def _affine_after(self, value: ir.Value) -> Affine | None:
        while (node := only_reader(value)) is not None and _keeps_the_meaning(node):
            value = node.outputs[0]
        if node is None or not is_op(node, "Add", "Mul", "BatchNormalization"):
            return None
        index = node.inputs.index(value)
        others = [floats_of(each) for each in node.inputs if each is not value]
        constants = [each for each in others if each is not None]
        if len(constants) < len(others):
            return None
        if is_op(node, "BatchNormalization"):
            gamma, beta, mean, variance = constants
            if len(gamma) != self.channel_shape[0] or not (self.is_spatial or rank_of(value) in (None, 2)):
                return None
            gain = gamma / np.sqrt(variance + np.float32(attribute(node, "epsilon", 1e-5)))
            return Affine(node, index, gain, beta - mean * gain)
        (vector,), wanted = constants, self.channel_shape
        if vector.size != 1 and (vector.size, vector.shape[-len(wanted) :]) != (wanted[0], wanted):
            return None
        if is_op(node, "Mul"):
            return Affine(node, index, vector.ravel(), np.zeros(1, np.float32))
        return Affine(node, index, np.ones(1, np.float32), vector.ravel())


def _step_of(value: ir.Value | None, channels: int) -> Array:
    scale = stored_of(value).scale if value is not None and sources_of(value) else None
    if scale is None or scale.size not in (1, channels):
        return np.zeros(channels, np.float32)
    return np.broadcast_to(scale.ravel(), channels)


def _keeps_the_meaning(node: ir.Node) -> bool:
    return is_op(node, "QuantizeLinear", "DequantizeLinear") or (is_op(node, "Sum") and len(node.inputs) == 1)


def folded_layers(graph: ir.Graph) -> dict[ir.Node, FoldedLayer]:
    return {node: layer for node in graph if (layer := FoldedLayer.of(node)) is not None}
