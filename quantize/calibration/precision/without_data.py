"""Chooses precisions that need no ranges of activations: dynamic where that saves time, and else float."""

import onnx_ir as ir

from quantize.calibration.precision.chooser import can_be_dynamic
from quantize.calibration.precision.costs import dynamic_product_pays
from quantize.calibration.precision.structure import Choice, Structure, activation_quantizers
from quantize.graph.dataflow import quantizer_behind
from quantize.targets.registry import target_of
from rewrites.values import array_of, attribute, input_of


def choice_without_data(graph: ir.Graph, structure: Structure) -> Choice:
    target, quantizers = target_of(graph), activation_quantizers(graph)
    nodes = {node.name: node for node in graph}
    dynamic: dict[str, list[str]] = {}
    for name, layers in (edge for junction in structure.junctions for edge in junction.edges.items()):
        # A layer whose kernel writes integers would need a range for those.
        readers = [
            layer
            for layer in layers
            if structure.layers[layer].quantizers == (name,)
            and can_be_dynamic(quantizers[name], [layer], target)
        ]
        shapes = [_depth_and_width(nodes[layer]) for layer in readers]
        if readers and dynamic_product_pays(shapes[0][0], sum(width for _, width in shapes)):
            dynamic[name] = readers
    return Choice(
        frozenset(layer for layers in dynamic.values() for layer in layers),
        {
            number: {name: "dynamic" for name in junction.edges if name in dynamic}
            for number, junction in enumerate(structure.junctions)
        },
    )


def _depth_and_width(product: ir.Node) -> tuple[int, int]:
    weight = quantizer_behind(input_of(product, 1))
    assert weight is not None
    depth, width = array_of(weight.x).shape
    is_transposed = bool(attribute(product, "transB")) != (input_of(product, 1) is not weight.y)
    return (width, depth) if is_transposed else (depth, width)
