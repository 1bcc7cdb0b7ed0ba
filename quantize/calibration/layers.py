"""A training graph's layers as matrices: which weights and biases a correction may change, and their layout."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from quantize.graph.bias import rounded_biases
from quantize.graph.quantizer import Quantizer, quantizers_in
from rewrites.layers import BIAS, MatrixLayout, is_learned, is_parameter
from rewrites.topology import only_reader
from rewrites.values import Array, array_of, attribute, input_of, is_op, optional_input, rank_of


@dataclass(frozen=True)
class CorrectableLayer:
    """A Conv, Gemm or MatMul that shares neither its weight nor its bias with another layer."""

    node: ir.Node
    weight: Quantizer
    bias: ir.Value | None
    # For a MatMul with a bias, this is the output of the Add.
    output: ir.Value
    # Whether its weight is also a table of embeddings.
    is_tied: bool = False

    @property
    def parameter(self) -> ir.Value:
        return self.weight.source

    @property
    def block_size(self) -> int | None:
        return None if (blocks := self.weight.blocks) is None else blocks.size

    @property
    def is_conv(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def layout(self) -> MatrixLayout:
        layout = MatrixLayout.of(self.node, array_of(self.parameter).shape)
        return replace(layout, output_axis=1) if self.is_tied else layout

    @property
    def channel_shape(self) -> tuple[int, ...]:
        """The shape in which a vector broadcasts along the channels of its input or output."""
        return -1, *[1] * (len(self.layout.weight_shape) - 2)

    def matrices(self) -> Array:
        return self.layout.as_matrices(array_of(self.parameter))

    def pixels(self, x: Array) -> Array:
        """Return the input as [pixels, channels]."""
        x = np.moveaxis(x, 1, -1) if self.is_conv else x
        return np.ascontiguousarray(x, np.float32).reshape(-1, x.shape[-1])

    def places(self, shape: tuple[int, ...]) -> Array:
        """Return the pixels that each output position of one sample reads, as [positions, taps]. Padding is -1."""
        if not self.is_conv:
            return np.zeros((1, 1), np.int64)
        kernel, sizes = array_of(self.parameter).shape[2:], shape[2:]
        strides, dilations = (
            attribute(self.node, name, [1] * len(kernel)) for name in ("strides", "dilations")
        )
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
        numbers = np.arange(math.prod(sizes), dtype=np.int64).reshape(sizes)
        padded = np.pad(numbers, self._pads(sizes, spans, strides), constant_values=-1)
        every = tuple(slice(None, None, step) for step in (*strides, *dilations))
        return sliding_window_view(padded, tuple(spans))[every].reshape(-1, math.prod(kernel))

    def _pads(self, sizes: tuple[int, ...], spans: list[int], strides: list[int]) -> list[tuple[int, int]]:
        mode = attribute(self.node, "auto_pad", "NOTSET")
        if not mode.startswith("SAME"):
            pads = attribute(self.node, "pads", [0] * 2 * len(sizes))
            return list(zip(pads[: len(sizes)], pads[len(sizes) :], strict=True))
        triples = zip(sizes, spans, strides, strict=True)
        totals = [max((size - 1) // stride * stride + span - size, 0) for size, span, stride in triples]
        firsts = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
        return [(first, total - first) for first, total in zip(firsts, totals, strict=True)]


def correctable_layers(graph: ir.Graph, with_tied: bool = False) -> list[CorrectableLayer]:
    unrounded = {each.rounded: each.bias for each in rounded_biases(graph)}
    by_result = {each.result: each for each in quantizers_in(graph) if not each.is_fixed}
    layers = []
    for node in graph:
        weight = by_result.get(input_of(node, 1)) if is_op(node, "Conv", "Gemm", "MatMul") else None
        table = _tied_table(node, by_result) if with_tied else None
        weight = table or weight
        if weight is None or attribute(node, "transA"):
            continue
        stored, rounded = weight.source, weight.result
        if not (is_parameter(stored) and only_reader(stored) and (table or only_reader(rounded))):
            continue
        if node.op_type == "Conv" or rank_of(stored) == 2:
            given = optional_input(node, BIAS)
            layer = CorrectableLayer(node, weight, None, node.outputs[0], is_tied=table is not None)
            if given is None:
                layers.append(_with_added_bias(layer))
            elif given in unrounded:
                layers.append(replace(layer, bias=unrounded[given]))
            elif is_learned(given) and only_reader(given) and rank_of(given) == 1:
                layers.append(replace(layer, bias=given))
    return layers


def _tied_table(node: ir.Node, by_result: dict[ir.Value, Quantizer]) -> Quantizer | None:
    """Return the table that a product reads transposed, if all its other readers look up rows."""
    if not is_op(node, "Gemm", "MatMul"):
        return None
    table, before = input_of(node, 1), input_of(node, 1).producer()
    if not attribute(node, "transB"):
        if table in by_result or before is None or not is_op(before, "Transpose") or not only_reader(table):
            return None
        table, node = input_of(before, 0), before
    others = [each for each in table.consumers() if each is not node]
    return by_result.get(table) if others and all(is_op(each, "Gather") for each in others) else None


def _with_added_bias(layer: CorrectableLayer) -> CorrectableLayer:
    add = only_reader(layer.output)
    if add is None or not is_op(add, "Add") or layer.is_conv:
        return layer
    bias = input_of(add, int(add.inputs[0] is layer.output))
    if is_parameter(bias) and only_reader(bias) and array_of(bias).shape == (layer.layout.output_channels,):
        return replace(layer, bias=bias, output=add.outputs[0])
    return layer
