"""Edits a model so that its outputs can be held against those of a related model, element by element.

Its selections become inputs, its noise repeatable, and the tensors before a selection or inside a map or a
sequence become outputs.
"""

import sys
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from quantize.graph.record import model_outputs
from quantize.graph.selections import Selection, computed_by_layers
from rewrites.builder import Builder
from rewrites.editing import prune, replace_value
from rewrites.noise import is_random, key_of, repeatable
from rewrites.topology import reads
from rewrites.values import (
    attribute,
    find_values,
    input_of,
    is_float,
    is_op,
    name_of,
    optional_input,
    producer_of,
    required_inputs,
    values_by_name,
)

# These mark a pinned input, the node of an added output with what that holds, and a node that `unpin` needs.
PINNED, EXPOSED, _LINK = "onnx_qat.pinned", "onnx_qat.exposed", "onnx_qat.link"
_CONTAINER_OPS = ("Identity", "Optional", "SequenceConstruct", "SequenceInsert", "SplitToSequence", "ZipMap")


def pinned_name(selection: Selection) -> str:
    return f"{selection.name}/pinned"


def pinned_selections(graph: ir.Graph) -> list[str]:
    return [value.metadata_props[PINNED] for value in graph.inputs if PINNED in value.metadata_props]


def containers_in(graph: ir.Graph) -> list[ir.Value]:
    """The outputs that are maps or sequences."""
    outputs = model_outputs(graph)
    return [y for y in outputs if _is_container(y) or (y.type is None and _zips(y))]


def _is_container(value: ir.Value) -> bool:
    return isinstance(value.type, ir.SequenceType | ir.OptionalType)


def _zips(value: ir.Value) -> bool:
    node = value.producer()
    return node is not None and (
        node.op_type == "ZipMap" or (is_op(node, "Identity") and _zips(input_of(node, 0)))
    )


def pin(model: ir.Model, selections: Iterable[Selection], reversible: bool = False) -> None:
    """Edit a model with types in place. A selection that it does not have is left out."""
    graph, values = model.graph, values_by_name(model.graph)
    op, smooth = Builder(graph, "pinned"), computed_by_layers(graph)
    for output in containers_in(graph):
        for index, tensor in enumerate(_contents(op, output, smooth)):
            _expose(op, f"{output.name}[{index}]", tensor, "contents")
    substitutes = _noise_in(op)
    for selection in (each for each in selections if (each.loop or each.name) in values):
        if selection.loop is not None:
            substitutes |= _given_steps(op, selection, producer_of(values[selection.loop]))
            continue
        chosen = values[selection.name]
        for place in selection.causes:
            cause = reads(producer_of(chosen))[place]
            assert cause is not None
            kind = "lengths" if selection.rounds_lengths else "cause"
            _expose(op, f"{selection.name}/input_{place}", cause, kind)
        substitutes[chosen] = _input_for(op, selection, chosen)
    for own, substitute in substitutes.items():
        replace_value(op, own, substitute)
        if own.graph is not graph:
            # Nothing edits or prunes a body meanwhile, so a name is enough there.
            producer_of(own).metadata_props[f"{_LINK}.{own.index()}"] = name_of(substitute)
        elif reversible:
            # Reading both shapes keeps the two in the graph, under whatever names they get.
            link = op.output("link", op.Concat(op.Shape(own), op.Shape(substitute), axis=0))
            producer_of(link).metadata_props[_LINK] = "1"
    if not reversible:
        prune(graph, keep=graph.initializers)
    graph.sort()


def selected_value(op: Builder, selection: Selection) -> ir.Value:
    """The tensor that holds the selection. A Loop gets an output for it."""
    (value,) = find_values(op.graph, [selection.loop or selection.name])
    if selection.loop is None:
        return value
    loop = producer_of(value)
    body = attribute(loop, "body")
    with op.beside(body[0]) as inner:
        inner.output("step", inner.Identity(0))
    loop.resize_outputs(len(loop.outputs) + 1)
    loop.outputs[-1].name = op.names.fresh("steps")
    return op.Size(loop.outputs[-1])


def _given_steps(op: Builder, selection: Selection, loop: ir.Node) -> dict[ir.Value, ir.Value]:
    """Return substitutes for the Loop's limit and its conditions, with which it takes the steps that it is fed."""
    limit, start = op.Identity(optional_input(loop, 0) or sys.maxsize), op.Identity(input_of(loop, 1))
    loop.replace_input_with(0, limit)
    loop.replace_input_with(1, start)
    body = attribute(loop, "body")
    with op.beside(body[0]) as inner:
        body.outputs[0] = goes_on = inner.Identity(body.outputs[0])
        always = inner.Identity(np.True_)
    return {limit: _input_for(op, selection, op.constant(0)), start: op.Identity(np.True_), goes_on: always}


def _input_for(op: Builder, selection: Selection, chosen: ir.Value) -> ir.Value:
    """A float selection is fed as float32, as one of two related models may compute in float16."""
    given = op.input(pinned_name(selection), like=chosen)
    given.metadata_props[PINNED] = selection.name
    if chosen.shape is not None:
        given.shape = ir.Shape([size if isinstance(size, int) else None for size in chosen.shape])
    if chosen.dtype is None or is_float(chosen):
        given.dtype = ir.DataType.FLOAT
    return op.Cast(given, to=chosen.dtype or ir.DataType.FLOAT)


def _expose(op: Builder, name: str, tensor: ir.Value, kind: str) -> None:
    producer_of(op.output(name, tensor)).metadata_props[EXPOSED] = kind


def _contents(op: Builder, value: ir.Value, smooth: set[ir.Value]) -> Iterator[ir.Value]:
    node = value.producer()
    if isinstance(value.type, ir.TensorType):
        yield value
    elif node is not None and node.op_type in _CONTAINER_OPS:
        for x in node.inputs:
            if x is not None and x in smooth:
                yield from _contents(op, x, smooth)
    elif isinstance(value.type, ir.SequenceType):
        yield op.SequenceAt(value, 0)
    else:
        yield value


def _noise_in(op: Builder) -> dict[ir.Value, ir.Value]:
    """Return a repeatable substitute for each output of a random node."""
    substitutes: dict[ir.Value, ir.Value] = {}
    if nodes := list(filter(is_random, op.graph.all_nodes())):
        key = key_of(op, required_inputs(op.graph)[0])
    for node in nodes:
        with op.beside(node) as inner:
            substitutes |= dict(zip(node.outputs, repeatable(inner, node, key), strict=True))
    return substitutes


def unpin(model: ir.Model) -> None:
    """Undo a reversible `pin`, in place."""
    graph, op = model.graph, Builder(model.graph)
    added = [
        y for y in graph.outputs if (node := y.producer()) and node.metadata_props.keys() & {EXPOSED, _LINK}
    ]
    for output in added:
        graph.outputs.remove(output)
        if _LINK in producer_of(output).metadata_props:
            shapes = producer_of(input_of(producer_of(output), 0)).inputs
            own, substitute = (input_of(producer_of(shape), 0) for shape in shapes if shape is not None)
            replace_value(op, substitute, own)
    for body in list(graph.subgraphs()):
        values = values_by_name(body)
        for node in list(body):
            for index, own in enumerate(node.outputs):
                if substitute_name := node.metadata_props.pop(f"{_LINK}.{index}", None):
                    replace_value(op, values[substitute_name], own)
        prune(body)
    prune(graph, keep=graph.initializers)
    for given in [value for value in graph.inputs if PINNED in value.metadata_props]:
        graph.inputs.remove(given)
    graph.sort()
