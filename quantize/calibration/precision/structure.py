"""The parts of a training graph whose precision can be chosen, by name, so that they also serve copies of it.

Layers are the nodes that would get an integer kernel. All other nodes form junctions between them. A junction
keeps the quantizers that were planned for it only if all its layers are integer ones. Otherwise it computes in
float, and only the quantizers remain that an integer layer reads or writes.
"""

from dataclasses import dataclass, field
from functools import cached_property

import networkx as nx
import onnx_ir as ir

from quantize.calibration.options import Form, Precision
from quantize.graph.dataflow import (
    after_clamps,
    clamp_bounds,
    data_inputs,
    only_moves_values,
    quantizer_behind,
)
from quantize.graph.quantizer import Quantizer, is_quantizer, quantizers_in
from quantize.graph.regions import may_commute_with_scaling
from quantize.targets.target import Target
from rewrites.layers import LINEAR_OPS
from rewrites.topology import only_reader, reads
from rewrites.values import input_of, is_op, required_inputs


@dataclass(frozen=True)
class IntegerLayer:
    name: str
    # The quantizers of the activations that its kernel reads, and of the one that it writes, if it does.
    inputs: tuple[str, ...]
    output: str | None
    is_product: bool

    @property
    def quantizers(self) -> tuple[str, ...]:
        return self.inputs if self.output is None else (*self.inputs, self.output)


@dataclass(eq=False)
class Junction:
    # All its quantizers, and for those at its edge the layers that read or write them.
    quantizers: list[str] = field(default_factory=list)
    edges: dict[str, list[str]] = field(default_factory=dict)
    # Whether it has an operator or an output that cross-layer equalization cannot pass.
    blocks_equalization: bool = False

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(layer for layers in self.edges.values() for layer in layers))


@dataclass(frozen=True)
class Structure:
    layers: dict[str, IntegerLayer]
    junctions: list[Junction]


@dataclass(frozen=True)
class Choice:
    integer_layers: frozenset[str]
    # For each junction that computes in float, by its number, the form of each quantizer that remains.
    float_junctions: dict[int, dict[str, Form]]
    # For a chip without floats, which has no such junctions, the quantizers that get 16 bits.
    widened: frozenset[str] = frozenset()

    @cached_property
    def forms(self) -> dict[str, Form]:
        return {name: form for forms in self.float_junctions.values() for name, form in forms.items()}

    def form_of(self, quantizer: str) -> Form:
        return "16-bit" if quantizer in self.widened else self.forms.get(quantizer, "static")

    def precisions(self, structure: Structure) -> dict[str, Precision]:
        """Return each layer's precision: that of its first quantizer which is not plainly static."""
        found: dict[str, Precision] = {}
        for name, layer in structure.layers.items():
            special = (form for form in map(self.form_of, layer.quantizers) if form != "static")
            found[name] = next(special, "static") if name in self.integer_layers else "float"
        return found


def name_of_quantizer(quantizer: Quantizer) -> str:
    return quantizer.node.name or ""


def activation_quantizers(graph: ir.Graph) -> dict[str, Quantizer]:
    return {name_of_quantizer(each): each for each in quantizers_in(graph) if not each.is_weight}


def structure_of(graph: ir.Graph, target: Target) -> Structure:
    layers = {layer.name: layer for node in graph if (layer := _integer_layer(node, target)) is not None}
    junction_of: dict[ir.Value, Junction] = {}
    for tensors in nx.connected_components(_links(graph)):
        junction = Junction(blocks_equalization=any(map(_blocks_equalization, tensors)))
        junction_of |= dict.fromkeys(tensors, junction)
    quantizers = {name: each for name, each in activation_quantizers(graph).items() if each.y in junction_of}
    for name, quantizer in quantizers.items():
        junction_of[quantizer.y].quantizers.append(name)
    layers = {
        name: layer for name, layer in layers.items() if all(each in quantizers for each in layer.quantizers)
    }
    for layer in layers.values():
        for name in layer.quantizers:
            junction_of[quantizers[name].y].edges.setdefault(name, []).append(layer.name)
    return Structure(layers, list(dict.fromkeys(junction_of[each.y] for each in quantizers.values())))


def _integer_layer(node: ir.Node, target: Target) -> IntegerLayer | None:
    if not is_op(node, *target.layers):
        return None
    operands = [quantizer_behind(input_of(node, index)) for index in (0, 1)]
    inputs = [each for each in operands if each is not None and not each.is_weight]
    if None in operands or not inputs:
        return None
    reader = only_reader(after_clamps(node.outputs[0]))
    writes = reader is not None and is_quantizer(reader) and is_op(node, *target.integer_outputs)
    output = reader.name if reader is not None and writes else None
    names = tuple(dict.fromkeys(map(name_of_quantizer, inputs)))
    return IntegerLayer(node.name or "", names, output, is_product=is_op(node, "Gemm", "MatMul"))


def _links(graph: ir.Graph) -> "nx.Graph[ir.Value]":
    """Link the tensors that depend on the inputs through each node that is no layer. Shapes link nothing."""
    links: nx.Graph[ir.Value] = nx.Graph()
    links.add_nodes_from(required_inputs(graph))
    for node in graph:
        varying = [x for x in reads(node) if x is not None and x in links]
        if not varying:
            continue
        outputs = node.outputs[:1] if is_quantizer(node) else node.outputs
        links.add_nodes_from(outputs)
        if not is_op(node, *LINEAR_OPS, "Shape", "Size"):
            links.add_edges_from((x, y) for x in varying if x.dtype != ir.DataType.INT64 for y in outputs)
    return links


def _blocks_equalization(tensor: ir.Value) -> bool:
    node = tensor.producer()
    if node is None or is_op(node, *LINEAR_OPS):
        return tensor.is_graph_output()
    passes = (
        is_quantizer(node)
        or only_moves_values(node)
        or is_op(node, "Concat")
        or may_commute_with_scaling(node)
    )
    return tensor.is_graph_output() or not passes


def is_written_as_integers(quantizer: Quantizer, target: Target) -> bool:
    """Whether, as planned, an integer kernel writes the quantizer's levels, so that no conversion is needed."""
    node = quantizer.x.producer()
    while node is not None and clamp_bounds(node):
        node = input_of(node, 0).producer()
    if node is None or is_op(node, *target.layers):
        return node is not None
    return is_op(node, *target.integer_ops) and all(map(quantizer_behind, data_inputs(node)))
