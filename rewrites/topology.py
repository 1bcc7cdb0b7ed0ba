"""Which nodes read which values. Nothing here recurses along the graph, so its depth has no limit."""

from collections.abc import Callable, Collection, Container, Iterable, Iterator

import networkx as nx
import onnx_ir as ir


def bodies_of(node: ir.Node) -> list[ir.Graph]:
    """The graphs that an If, Loop or Scan node holds."""
    if not node.attributes:
        return []
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def captured_by(node: ir.Node) -> list[ir.Value]:
    """The outer values that the node's bodies read."""
    captured: dict[ir.Value, None] = {}
    for body in bodies_of(node):
        own = {*body.inputs, *body.initializers.values(), *(v for inner in body for v in inner.outputs)}
        read = [v for inner in body for v in reads(inner)]
        captured.update((v, None) for v in read if v is not None and v not in own)
    return list(captured)


def reads(node: ir.Node) -> list[ir.Value | None]:
    """The node's inputs, followed by the values that its bodies capture."""
    return [*node.inputs, *captured_by(node)]


def nodes_behind(values: Iterable[ir.Value], stop_at: Container[ir.Value] = ()) -> set[ir.Node]:
    """The nodes that must run to compute these values, if those in `stop_at` are known."""
    found: set[ir.Node] = set()
    pending = [value.producer() for value in values if value not in stop_at]
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found.add(node)
            pending += [
                value.producer() for value in reads(node) if value is not None and value not in stop_at
            ]
    return found


def value_flow(graph: ir.Graph, through: Callable[[ir.Node], bool]) -> "nx.DiGraph[ir.Value]":
    """A read-only view with an edge from each input to each output of the nodes that `through` accepts.

    Shapes and indices steer a node without flowing through it, so int64 inputs have no edge.
    """
    flow: nx.DiGraph[ir.Value] = nx.DiGraph()
    for node in filter(through, graph):
        data = [x for x in reads(node) if x is not None and x.dtype != ir.DataType.INT64]
        flow.add_edges_from((x, y) for x in data for y in node.outputs)
    return flow


def downstream(flow: "nx.DiGraph[ir.Value]", sources: Iterable[ir.Value]) -> set[ir.Value]:
    """The sources, and all that the flow reaches from them."""
    reached = set(sources)
    layers: Iterator[list[ir.Value]] = nx.bfs_layers(flow, [value for value in reached if value in flow])
    return reached.union(*layers)


def upstream(flow: "nx.DiGraph[ir.Value]", targets: Iterable[ir.Value]) -> set[ir.Value]:
    """The targets, and all that reaches them along the flow."""
    return downstream(flow.reverse(copy=False), targets)


def only_reader(value: ir.Value) -> ir.Node | None:
    """The node that alone sees this value, if there is one."""
    uses = value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return None
    reader = next(iter(uses)).node
    return reader if reader.graph is value.graph else None


def depths_in(graph: ir.Graph) -> dict[ir.Value, int]:
    """For each value that a node of the sorted graph makes, the most nodes on any way to it."""
    depths: dict[ir.Value, int] = {}
    for node in graph:
        depth = 1 + max((depths.get(x, 0) for x in node.inputs if x is not None), default=0)
        depths |= dict.fromkeys(node.outputs, depth)
    return depths


def with_inner_nodes(nodes: Collection[ir.Node]) -> set[ir.Node]:
    """These nodes and all that are in their bodies."""
    return {*nodes, *(inner for node in nodes for body in bodies_of(node) for inner in body.all_nodes())}
