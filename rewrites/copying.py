"""Copies the part of a model that some values need. For a small part, that is much faster than pruning a clone."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.editing import replace_value
from rewrites.topology import reads
from rewrites.values import name_of, values_by_name


def copy_behind(
    model: ir.Model, outputs: Sequence[ir.Value], bypasses: Mapping[ir.Value, ir.Value]
) -> ir.Model:
    """Return a model with all the inputs and these outputs, in which each key of `bypasses` gives way to its value.

    The graph must be sorted. Outputs keep their names.
    """
    graph, needed, pending = model.graph, set(), list(outputs)
    nodes: set[ir.Node] = set()
    while pending:
        value = pending.pop()
        if value in needed:
            continue
        needed.add(value)
        if value in bypasses:
            pending.append(bypasses[value])
        elif (node := value.producer()) is not None and node not in nodes:
            nodes.add(node)
            pending += filter(None, reads(node))
    # A bypassed value is an input of the copy until its readers are rewired.
    skipped = [value for value in bypasses if value in needed and value.producer() not in nodes]
    view = ir.GraphView(
        [*graph.inputs, *skipped],
        outputs,
        nodes=[node for node in graph if node in nodes],
        initializers=[
            value for value in graph.initializers.values() if value in needed or value.is_graph_input()
        ],
        doc_string=graph.doc_string,
        opset_imports=graph.opset_imports,
        name=graph.name,
        metadata_props=graph.metadata_props,
    )
    copy = view.clone()
    twins, op = values_by_name(copy), Builder(copy)
    del copy.inputs[len(graph.inputs) :]
    for value in filter(needed.__contains__, bypasses):
        replace_value(op, twins[name_of(value)], twins[name_of(followed(value, bypasses))])
    return ir.Model(
        copy,
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        domain=model.domain,
        model_version=model.model_version,
        doc_string=model.doc_string,
        functions=[function.clone() for function in model.functions.values()],
        metadata_props=dict(model.metadata_props),
    )


def followed(value: ir.Value, bypasses: Mapping[ir.Value, ir.Value]) -> ir.Value:
    while value in bypasses:
        value = bypasses[value]
    return value
