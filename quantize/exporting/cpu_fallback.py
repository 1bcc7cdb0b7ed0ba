"""Keeps from a chip without floats all that it cannot compute in integers.

onnxruntime's provider claims such nodes, and then the whole session fails to compile. It leaves an enclosure alone.
"""

import networkx as nx
import onnx_ir as ir

from quantize.graph.dataflow import data_inputs, only_moves_values
from quantize.graph.qdq import QdqParameters
from quantize.targets import htp
from quantize.targets.target import Target
from rewrites.builder import Builder
from rewrites.editing import prune, replace_uses
from rewrites.enclosures import enclose
from rewrites.layers import LINEAR_OPS
from rewrites.noise import is_random
from rewrites.topology import bodies_of, only_reader, reads, with_inner_nodes
from rewrites.values import input_of, is_float, is_op, static_shape

_QDQ = ("QuantizeLinear", "DequantizeLinear")
# The provider moves a QuantizeLinear ahead of these, or runs them without arithmetic.
_INPUT_FORMS = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def is_integer_group(node: ir.Node, target: Target) -> bool:
    """Whether the chip has a kernel for the node, and pairs stand all around it."""
    has_kernel = is_op(node, "Relu", *target.layers, *target.integer_ops) or only_moves_values(node)
    if not has_kernel or htp.refusal(node) is not None:
        return False
    operands = list(filter(None, node.inputs)) if is_op(node, *LINEAR_OPS) else data_inputs(node)
    results = [y for y in node.outputs if y.uses() or y.is_graph_output()]
    return all(is_op(x.producer(), "DequantizeLinear") for x in operands) and all(
        is_op(only_reader(y), "QuantizeLinear") for y in results
    )


def leave_floats_to_cpu(op: Builder, target: Target) -> None:
    """Enclose the float nodes of a sorted QDQ graph."""
    graph = op.graph
    folded = _known_at_load(graph)
    on_cpu: set[ir.Node] = set()
    for node in reversed(graph):
        if is_op(node, *_QDQ, "Shape", "Size") or node.outputs[0] in folded or not _has_only_tensors(node):
            continue
        if any(map(is_float, filter(None, (*reads(node), *node.outputs)))) or bodies_of(node):
            if not (is_integer_group(node, target) or _reshapes_input(node, on_cpu)):
                on_cpu.add(node)
        elif on_cpu.issuperset(_readers_of(node)) and not any(y.is_graph_output() for y in node.outputs):
            # Otherwise the chip would be started just for the indices or the mask that the CPU needs.
            on_cpu.add(node)
    for nodes in _regions(graph, on_cpu):
        with op.scope(f"{nodes[0].name}/on_cpu"):
            _fold_weights(op, nodes, folded)
            enclose(op, nodes, captured=folded | set(graph.inputs))
    prune(graph)
    graph.sort()


def _known_at_load(graph: ir.Graph) -> set[ir.Value]:
    """The values that onnxruntime turns into constants once the inputs have fixed shapes."""
    known = set(graph.initializers.values())
    for node in graph:
        is_foldable = not (is_op(node, "DequantizeLinear") or is_random(node) or bodies_of(node))
        if is_op(node, "Shape", "Size") or (is_foldable and known.issuperset(filter(None, node.inputs))):
            known.update(node.outputs)
    return known


def _has_only_tensors(node: ir.Node) -> bool:
    """A Scan takes no sequences and no maps, and neither does the chip."""
    values = filter(None, (*reads(node), *node.outputs))
    return all(value.type is None or isinstance(value.type, ir.TensorType) for value in values)


def _readers_of(node: ir.Node) -> list[ir.Node]:
    return [reader for y in node.outputs for reader in y.consumers()]


def _reshapes_input(node: ir.Node, on_cpu: set[ir.Node]) -> bool:
    """Whether it only reshapes an input on the way to a QuantizeLinear."""
    if not is_op(node, *_INPUT_FORMS) or node.outputs[0].is_graph_output():
        return False
    x = input_of(node, 0)
    while (before := x.producer()) is not None and is_op(before, *_INPUT_FORMS):
        x = input_of(before, 0)
    return x.is_graph_input() and on_cpu.isdisjoint(_readers_of(node))


def _regions(graph: ir.Graph, on_cpu: set[ir.Node]) -> list[list[ir.Node]]:
    """Group the nodes, so that no path leaves a group and comes back. Each group is sorted."""
    # A node's turn counts how often the way to it has left the CPU.
    turns: dict[ir.Node, int] = {}
    links: nx.Graph[ir.Node] = nx.Graph()
    for node in graph:
        before = [each for x in reads(node) if x is not None and (each := x.producer()) is not None]
        turns[node] = max(
            (turns[each] + (each in on_cpu and node not in on_cpu) for each in before), default=0
        )
        if node in on_cpu:
            links.add_node(node)
            links.add_edges_from(
                (node, each) for each in before if each in on_cpu and turns[each] == turns[node]
            )
    place = {node: index for index, node in enumerate(graph)}
    return [sorted(nodes, key=place.__getitem__) for nodes in nx.connected_components(links)]


def _fold_weights(op: Builder, nodes: list[ir.Node], folded: set[ir.Value]) -> None:
    """Let the nodes read their weights through a Cast and a Mul, which onnxruntime folds at load.

    It would fail to load a body whose DequantizeLinear reads an outer initializer.
    """
    inside = with_inner_nodes(nodes)
    for x in dict.fromkeys(x for node in nodes for x in reads(node) if x is not None):
        node = x.producer()
        if node is None or not is_op(node, "DequantizeLinear") or node.inputs[0] not in folded:
            continue
        levels, parameters = input_of(node, 0), QdqParameters.of(node)
        if parameters is not None and (shape := static_shape(levels)) is not None:
            scale, zero_point = parameters.against(shape)
            steps = op.Cast(levels, to=ir.DataType.FLOAT)
            weight = op.Mul(op.Sub(steps, zero_point) if zero_point.any() else steps, scale)
            replace_uses([use for use in x.uses() if use.node in inside], weight)
            folded.add(weight)
