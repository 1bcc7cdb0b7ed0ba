"""Edits that keep a graph's interface: rewiring values and removing what nothing needs."""

from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.topology import bodies_of, nodes_behind
from rewrites.values import copy_type, name_of


def replace_uses(uses: Iterable[tuple[ir.Node, int]], new: ir.Value) -> None:
    """Let these uses read `new`. List them before making `new` from the old value, or it would read itself."""
    for reader, index in uses:
        reader.replace_input_with(index, new)


def replace_value(op: Builder, old: ir.Value, new: ir.Value) -> None:
    """Let all that read `old` read `new`. A graph output keeps its name."""
    replace_uses(tuple(old.uses()), new)
    if old.is_graph_output():
        hand_over_output(op, old, new)


def replace_node(op: Builder, node: ir.Node, results: Sequence[ir.Value | None]) -> None:
    """Put new values in the place of the node's outputs, under their names, and remove the node."""
    for old, new in zip(node.outputs, results, strict=True):
        if new is None or not old.name:
            continue
        if not old.is_graph_output() and new.producer() is not None:
            new.name, old.name = old.name, op.names.fresh(f"{old.name}/before")
        replace_value(op, old, new)
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def hand_over_output(op: Builder, old: ir.Value, new: ir.Value) -> None:
    """Make `new` the graph output that `old` is, under the same name."""
    graph, name = old.graph, name_of(old)
    assert graph is not None
    if new.producer() is None or new.is_graph_output() or new.graph is not graph:
        new = op.Identity(new)
    old.name = op.names.fresh(f"{name}/before")
    new.name = name
    copy_type(new, old)
    while old.is_graph_output():
        graph.outputs[graph.outputs.index(old)] = new


def prune(graph: ir.Graph, keep: Collection[str] = ()) -> None:
    """Remove the nodes, and the initializers not named in `keep`, that no output needs."""
    live = nodes_behind(graph.outputs)
    dead = [node for node in graph if node not in live]
    for node in dead:
        nested = [inner for body in bodies_of(node) for inner in body.all_nodes()]
        for reader in (node, *nested):
            for index in range(len(reader.inputs)):
                reader.replace_input_with(index, None)
    graph.remove(dead)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_output() or value.is_graph_input() or name in keep):
            del graph.initializers[name]


def keep_outputs(graph: ir.Graph, outputs: Sequence[ir.Value]) -> None:
    """Make these the graph's only outputs, and remove what they do not need."""
    kept = list(dict.fromkeys(outputs))
    graph.outputs.clear()
    graph.outputs.extend(kept)
    prune(graph)
