"""Enclosures: Scan nodes of one step, which compute just what their bodies do.

An execution provider that has no Scan leaves all that is in one to the CPU, and shapes are still inferred through it.
"""

from collections.abc import Container, Sequence

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.editing import hand_over_output, prune, replace_uses, replace_value
from rewrites.topology import only_reader, reads, with_inner_nodes
from rewrites.values import array_of, attribute, constant_of, copy_type, input_of, is_op, name_of, producer_of

# A Scan adds one axis to each result. With this many, no accelerator takes the Squeeze that removes them.
_ADDED_AXES = list(range(6))


def enclose(op: Builder, nodes: Sequence[ir.Node], captured: Container[ir.Value]) -> None:
    """Move these sorted nodes into an enclosure. No path may leave them and come back. Sort the graph afterwards.

    Providers overlook what a body captures, so every value that is not in `captured` enters as a state.
    """
    inside = with_inner_nodes(nodes)
    made = dict.fromkeys(y for node in nodes for y in node.outputs if y.name)
    read = dict.fromkeys(x for node in nodes for x in reads(node) if x is not None)
    states = [x for x in read if x not in made and x not in captured]
    results = [y for y in made if y.is_graph_output() or not inside.issuperset(y.consumers())]
    inner, one_step = op.body("body"), op.constant(np.zeros(1, np.float32))
    for x in states:
        uses = [use for use in x.uses() if use.node in inside]
        replace_uses(uses, state := inner.input("state", like=x))
        inner.graph.outputs.append(inner.Identity(state))
    inner.input("step", like=ir.val("", ir.DataType.FLOAT, []))
    count = len(states) + len(results)
    scan = op.node("Scan", *states, one_step, outputs=count, body=inner.graph, num_scan_inputs=1)
    for value, like in zip(scan.outputs, (*states, *results), strict=True):
        value.type = like.type
    for y, stacked in zip(results, scan.outputs[len(states) :], strict=True):
        outer = op.Squeeze(stacked, _ADDED_AXES)
        replace_uses([use for use in y.uses() if use.node not in inside], outer)
        if y.is_graph_output():
            hand_over_output(op, y, outer)
        else:
            copy_type(outer, y)
            outer.name, y.name = y.name, op.names.fresh(f"{y.name}/inner")
    op.graph.remove(nodes)
    inner.graph.extend(nodes)
    inner.graph.outputs.extend(inner.Unsqueeze(y, _ADDED_AXES[:-1]) for y in results)


class OpenEnclosuresPass(ir.passes.InPlacePass):
    """Undo `enclose`, so that the nodes can be matched, pinned and quantized like any others."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        found = list(filter(_is_enclosure, model.graph))
        if found:
            op = Builder(model.graph)
            for scan in found:
                _open(op, scan)
            prune(model.graph)
            model.graph.sort()
        return ir.passes.PassResult(model, bool(found))


def _is_enclosure(node: ir.Node) -> bool:
    if not is_op(node, "Scan") or set(node.attributes) != {"body", "num_scan_inputs"}:
        return False
    body, steps, states = attribute(node, "body"), constant_of(node.inputs[-1]), len(node.inputs) - 1
    if attribute(node, "num_scan_inputs") != 1 or steps is None or steps.shape != (1,):
        return False
    if body.inputs[-1].uses() or body.inputs[-1].is_graph_output():
        return False
    has_final_states = any(y.uses() or y.is_graph_output() for y in node.outputs[:states])
    return not has_final_states and all(
        _has_axes(inner.producer(), "Unsqueeze", _ADDED_AXES[:-1])
        and _has_axes(only_reader(y), "Squeeze", _ADDED_AXES)
        for inner, y in zip(body.outputs[states:], node.outputs[states:], strict=True)
    )


def _has_axes(node: ir.Node | None, op_type: str, wanted: list[int]) -> bool:
    axes = constant_of(node.inputs[-1]) if node is not None and is_op(node, op_type) else None
    return axes is not None and axes.tolist() == wanted


def _open(op: Builder, scan: ir.Node) -> None:
    body, states = attribute(scan, "body"), len(scan.inputs) - 1
    results, nodes = [input_of(producer_of(y), 0) for y in body.outputs[states:]], list(body)
    body.outputs.clear()
    body.remove(nodes)
    op.graph.extend(nodes)
    for stored in list(body.initializers.values()):
        replace_uses(tuple(stored.uses()), op.initializer(name_of(stored), array_of(stored)))
    for index in range(states):
        replace_uses(tuple(body.inputs[index].uses()), input_of(scan, index))
    for y, stacked in zip(results, scan.outputs[states:], strict=True):
        outer = stacked.consumers()[0].outputs[0]
        name, is_output = name_of(outer), outer.is_graph_output()
        replace_value(op, outer, y)
        if not is_output:
            y.name = name


def enclosed_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for scan in graph if _is_enclosure(scan) for node in attribute(scan, "body")]
