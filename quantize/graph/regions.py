"""The tensors whose channels can only be rescaled together, as cross-layer equalization does.

Calibration looks for them to equalize a model, and the diagnosis to recognize what any tool has equalized.
"""

from collections.abc import Callable, Collection, Container
from dataclasses import dataclass

import networkx as nx
import onnx_ir as ir

from quantize.graph.dataflow import clamp_bounds
from quantize.graph.quantizer import Quantizer, is_quantizer
from rewrites.values import attribute, input_of, is_op

POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
# Whether these commute with a per-channel factor depends on their attributes, their shapes or their data.
_SOMETIMES_COMMUTING = (
    "Clip",
    "Flatten",
    "Identity",
    "Pad",
    "PRelu",
    "ReduceMean",
    "Reshape",
    "Resize",
    "Squeeze",
)


@dataclass(eq=False)
class Region:
    # The tensors are in the order of the graph.
    tensors: list[ir.Value]
    # Whether only layers write into them and only layers read out of them, so that weights can undo a factor.
    is_closed: bool


def commutes_with_scaling(node: ir.Node) -> bool:
    """Whether scaling an input channel scales that output channel, if a Clip's upper bound is ignored."""
    if is_quantizer(node):
        quantizer = Quantizer(node)
        return not quantizer.is_fixed and not quantizer.is_weight and quantizer.axis is None
    if is_op(node, "Flatten"):
        shape = input_of(node, 0).shape
        return attribute(node, "axis", 1) == 1 and shape is not None and all(size == 1 for size in shape[2:])
    if is_op(node, "Add"):
        return not any(x.is_initializer() for x in scaled_inputs(node))
    bounds = clamp_bounds(node)
    return is_op(node, "LeakyRelu", *POOLS) or (bounds is not None and bounds[0] == 0)


def may_commute_with_scaling(node: ir.Node) -> bool:
    """Whether the node commutes with scaling, or could with suitable attributes, shapes or data."""
    return commutes_with_scaling(node) or is_op(node, *_SOMETIMES_COMMUTING)


def scaled_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs whose factor a commuting node passes on."""
    return [input_of(node, index) for index in range(2 if is_op(node, "Add") else 1)]


def regions_in(
    graph: ir.Graph,
    commutes: Callable[[ir.Node], bool],
    written: Collection[ir.Value],
    readers: Container[ir.Node],
) -> list[Region]:
    """Group the tensors that must share their per-channel factors.

    Layers can scale the `written` tensors, and the `readers` can absorb any factor on their first input.
    """
    passing = {node: scaled_inputs(node) for node in graph if commutes(node)}
    links: nx.Graph[ir.Value] = nx.Graph()
    links.add_edges_from((x, node.outputs[0]) for node, inputs in passing.items() for x in inputs)
    links.add_nodes_from([*written, *(input_of(node, 0) for node in graph if node in readers)])
    position = {value: index for index, node in enumerate(graph) for value in node.outputs}

    def is_enclosed(tensor: ir.Value) -> bool:
        if tensor.is_graph_output() or not (tensor in written or tensor.producer() in passing):
            return False
        return all(
            tensor in passing.get(node, ()) or (node in readers and index == 0)
            for node, index in tensor.uses()
        )

    return [
        Region(sorted(tensors, key=lambda tensor: position.get(tensor, -1)), all(map(is_enclosed, tensors)))
        for tensors in nx.connected_components(links)
    ]
