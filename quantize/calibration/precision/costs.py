"""A model of onnxruntime's time on a CPU, in units of one multiplication and addition in a float layer.

The constants were measured on chains of single layers, on one thread, with AVX2 and with AVX-512 and VNNI.
Where the two differ, they lean to AVX2, on which integers gain less. Nothing is timed, so a choice is repeatable.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from quantize.calibration.options import Form
from quantize.calibration.precision.structure import (
    IntegerLayer,
    Junction,
    Structure,
    activation_quantizers,
    is_written_as_integers,
)
from quantize.graph.dataflow import data_inputs, only_moves_values, quantizer_behind
from quantize.graph.quantizer import Quantizer
from quantize.targets.target import Target
from rewrites.layers import LINEAR_OPS, is_depthwise
from rewrites.values import attribute, input_of, is_op, name_of

Shapes = Mapping[str, tuple[int, ...]]

# An integer kernel's time for each product, and what it spends on each result beyond a float kernel.
_INTEGER_PRODUCT, _INTEGER_RESULT = 0.5, 6
# A float layer also reads four bytes for each weight, which shows when it has few rows.
_FLOAT_WEIGHT = 1.0
# Windows over fewer channels than this are slower in integers, as are depthwise ones, by this for each result.
_FEWEST_CHANNELS, _DEPTHWISE_LOSS = 16, 8
# For each element: a QuantizeLinear or DequantizeLinear; a change of layout between a float and an integer
# convolution; an elementwise operator; and what an integer one takes beyond that.
_CONVERSION, _LAYOUT, _ELEMENTWISE, _INTEGER_ELEMENTWISE = 12, 12, 8, 6
# What a conversion beside an AveragePool adds, as the pool then lacks the layout that float layers give it.
_BESIDE_POOL = 18
# Finding and applying the row scales of a dynamic quantizer, for each element of the input and of the result.
_DYNAMIC_INPUT, _DYNAMIC_RESULT = 30, 25
# Starting any node, and what an integer kernel takes to start beyond a float one.
_NODE, _INTEGER_START = 5000, 5000
# onnxruntime's time for each product with a 16-bit input.
_WIDE_PRODUCT = 1.35
# A model with less work than this takes a few microseconds however it is quantized.
_LEAST_TIMED_WORK = 2e5


def tensors_to_size(graph: ir.Graph, structure: Structure) -> list[str]:
    """Return the tensors whose shapes the model needs."""
    layers = [node for node in graph if node.name in structure.layers]
    values = [value for node in layers for value in (input_of(node, 0), input_of(node, 1), node.outputs[0])]
    return list(
        dict.fromkeys(map(name_of, (*values, *(each.x for each in activation_quantizers(graph).values()))))
    )


def dynamic_product_pays(depth: int, width: int) -> bool:
    """Whether a dynamic quantizer and an integer kernel take less time for a row than a float product does."""
    overhead = (_CONVERSION + _DYNAMIC_INPUT) * depth + (_INTEGER_RESULT + _DYNAMIC_RESULT) * width
    return (1 - _INTEGER_PRODUCT) * depth * width > overhead


@dataclass(frozen=True)
class _Work:
    products: float
    results: float
    weights: float
    is_conv: bool
    # An integer kernel's time less a float kernel's, for each result, if the usual gain does not apply.
    loss: float | None


def _is_narrow(conv: ir.Node, weight: tuple[int, ...]) -> bool:
    """Whether an integer kernel spends more on gathering the windows than it gains. Groups and volumes cost more."""
    groups = attribute(conv, "group", 1)
    fewest = _FEWEST_CHANNELS * (2 if groups > 1 or len(weight) > 4 else 1)
    return bool(min(weight[0] // groups, 4 * weight[1]) < fewest)


def _work_of(node: ir.Node, shapes: Shapes) -> _Work:
    x, weight, y = (
        shapes[name_of(value)] for value in (input_of(node, 0), input_of(node, 1), node.outputs[0])
    )
    results, loss = math.prod(y), None
    if is_op(node, "Gemm", "MatMul"):
        depth = x[0] if attribute(node, "transA") else x[-1]
    else:
        depth = math.prod(weight[1:])
        if is_depthwise(node, weight):
            loss = _DEPTHWISE_LOSS
        elif math.prod(weight[2:]) > 1 and _is_narrow(node, weight):
            loss = _INTEGER_RESULT * math.prod(weight[4:])
    return _Work(results * depth, results, math.prod(weight), not is_op(node, "Gemm", "MatMul"), loss)


class Costs:
    """For the batch that had these shapes, which holds that many `rows`."""

    def __init__(
        self, graph: ir.Graph, structure: Structure, target: Target, shapes: Shapes, rows: int
    ) -> None:
        self._structure, self._target, self._rows = structure, target, rows
        self._quantizers = activation_quantizers(graph)
        self._elements = {
            name: math.prod(shapes.get(name_of(q.x), ())) for name, q in self._quantizers.items()
        }
        self._work = {node.name: _work_of(node, shapes) for node in graph if node.name in structure.layers}
        # What the layers take in float.
        self.float_time = sum(work.products + _FLOAT_WEIGHT * work.weights for work in self._work.values())
        # Other runtimes are taken to convert for free, so that only the error moves a layer out of integers.
        self._is_timed = (
            target.conventions.runs_in_onnxruntime and self.float_time >= _LEAST_TIMED_WORK * rows
        )

    def saving(self, layer: IntegerLayer) -> float:
        """Return the time that the layer's integer kernel saves, which may be negative."""
        work = self._work[layer.name]
        gain = (1 - _INTEGER_PRODUCT) * (work.products + _FLOAT_WEIGHT * work.weights)
        if not self._is_timed:
            return gain + 1
        saving = gain - _INTEGER_RESULT * work.results if work.loss is None else -work.loss * work.results
        return saving - _INTEGER_START * self._rows

    def _pass(self, name: str, cost: float) -> float:
        return cost * self._elements[name] + _NODE * self._rows if self._is_timed else 0.0

    def _conversion(self, name: str) -> float:
        quantizer = self._quantizers[name]
        beside = (quantizer.x.producer(), *quantizer.y.consumers())
        return self._pass(
            name, _CONVERSION + _BESIDE_POOL * any(is_op(node, "AveragePool") for node in beside)
        )

    def edge(self, name: str, form: Form, layers: list[str]) -> float:
        """Return the time of a quantizer between a float junction and these integer layers."""
        works, time = [self._work[layer] for layer in layers], self._conversion(name)
        products = sum(work.products for work in works)
        # Where nothing is timed, a small price keeps a form from being taken without need.
        time += 0 if form == "static" else products / 100 + 0.1
        if form == "rescaled":
            writes = any(self._structure.layers[layer].output == name for layer in layers)
            time += (1 + writes) * self._pass(name, _ELEMENTWISE)
        elif form == "dynamic" and self._is_timed:
            time += _DYNAMIC_INPUT * self._elements[name] + _DYNAMIC_RESULT * sum(
                work.results for work in works
            )
            time += (4 + len(layers)) * _NODE * self._rows
        elif form == "16-bit":
            slowdown = (
                _WIDE_PRODUCT - _INTEGER_PRODUCT if self._target.conventions.runs_in_onnxruntime else 0.2
            )
            time += slowdown * products
        return time

    def layout(self, name: str, layers: list[str]) -> float:
        """Return the time of the change of layout that a convolution's edge needs beside float layers."""
        return self._pass(name, _LAYOUT) if any(self._work[layer].is_conv for layer in layers) else 0.0

    def as_planned(self, junction: Junction) -> float:
        """Return the time of the junction's conversions, and what its integer operators take beyond float ones."""
        time = 0.0
        for name in junction.quantizers:
            quantizer = self._quantizers[name]
            written_by_layer = any(
                self._structure.layers[each].output == name for each in junction.edges.get(name, ())
            )
            if not is_written_as_integers(quantizer, self._target):
                time += self._conversion(name)
            elif not written_by_layer and self._is_timed:
                time += _INTEGER_ELEMENTWISE * self._elements[name]
            if self._has_float_reader(quantizer):
                time += self._conversion(name)
        return time

    def _has_float_reader(self, quantizer: Quantizer) -> bool:
        def reads_integers(node: ir.Node) -> bool:
            if is_op(node, *LINEAR_OPS):
                return node.name in self._structure.layers
            has_kernel = is_op(node, "Relu", *self._target.integer_ops) or only_moves_values(node)
            return has_kernel and all(quantizer_behind(x) for x in data_inputs(node))

        return quantizer.y.is_graph_output() or not all(map(reads_integers, quantizer.y.consumers()))
