"""Function bodies for the operators of our domain, so that any onnxruntime can run a saved file.

A body is generated for each combination of attributes, input types and ranks in use, as an overload.
"""

import hashlib
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from rewrites.builder import DOMAIN, DOMAIN_VERSION, Builder, Operand
from rewrites.errors import QuantizeError, describe, one_line
from rewrites.signatures import complete_nodes
from rewrites.values import rank_of

_FIRST_IR_WITH_OVERLOADS = 10
_MOST_REMEMBERED = 128

Body = Callable[[Builder, ir.Node], Sequence[ir.Value] | None]
_BODIES: dict[str, Body] = {}
_remembered: dict[tuple[str, str, int], ir.Function | None] = {}


def body(*op_types: str) -> Callable[[Body], Body]:
    """Register `generate(op, node)`, which computes the node's outputs from its inputs in standard ops.

    It may use the node's attributes and its inputs' types and ranks, but no dimension. Outputs beyond those
    that the node has are dropped. It returns None where standard ops cannot do the job.
    """

    def register(generate: Body) -> Body:
        _BODIES.update(dict.fromkeys(op_types, generate))
        return generate

    return register


def expand(op: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
    """Emit the node's body in line, on the node's own inputs."""
    if node.op_type not in _BODIES:
        raise QuantizeError(f"{describe(node)} is unknown to this release of onnx-qat; upgrade it")
    outputs = _BODIES[node.op_type](op, node)
    return None if outputs is None else outputs[: len(node.outputs)]


def detach_bodies(model: ir.Model) -> None:
    for identifier in [key for key in model.functions if key[0] == DOMAIN]:
        del model.functions[identifier]
    for node in model.graph.all_nodes():
        if node.domain == DOMAIN:
            node.overload = ""


def attach_bodies(model: ir.Model, except_for: Collection[str] = (), *, private: bool = False) -> None:
    """Give the model the bodies that its nodes need, and no others, in place. Nodes are completed first.

    A `private` model, whose functions nobody will edit, shares them with others instead of getting copies.
    """
    detach_bodies(model)
    complete_nodes(model)
    for node in model.graph.all_nodes():
        if node.domain != DOMAIN or node.op_type in except_for:
            continue
        model.opset_imports[DOMAIN] = DOMAIN_VERSION
        overload = _overload_of(node)
        if (DOMAIN, node.op_type, overload) not in model.functions:
            function = _function_for(node, overload, model.opset_imports[""])
            if function is None:
                continue
            model.functions[function.identifier()] = function if private else function.clone()
        node.overload = overload
        model.ir_version = max(model.ir_version, _FIRST_IR_WITH_OVERLOADS)


def _overload_of(node: ir.Node) -> str:
    attributes = sorted((a.name, repr(a.value)) for a in node.attributes.values())
    inputs = [None if value is None else (value.dtype, rank_of(value)) for value in node.inputs]
    return hashlib.sha256(repr((attributes, inputs, len(node.outputs))).encode()).hexdigest()[:12]


def _function_for(node: ir.Node, overload: str, opset: int) -> ir.Function | None:
    key = (node.op_type, overload, opset)
    if key not in _remembered:
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        try:
            _remembered[key] = _generate(node, overload, opset)
        except onnx.shape_inference.InferenceError as error:
            raise QuantizeError(
                f"{describe(node)} has an input of the wrong shape or type ({one_line(error)})"
            ) from error
    return _remembered[key]


class MergingBuilder(Builder):
    """A builder that emits each computation once, as several formulas may need one term, such as the scale."""

    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph)
        self._emitted: dict[Hashable, ir.Node] = {}

    def node(self, op_type: str, *inputs: Operand, outputs: int = 1, **attributes: Any) -> ir.Node:
        # Each output needs an Identity of its own, and the text of an array or a graph may leave things out.
        plain = all(isinstance(each, int | float | str | list | None) for each in attributes.values())
        if op_type == "Identity" or not plain or any(isinstance(each, np.ndarray) for each in inputs):
            return super().node(op_type, *inputs, outputs=outputs, **attributes)
        operands = (each if isinstance(each, ir.Value) else repr(each) for each in inputs)
        key = (self.graph, op_type, outputs, repr(attributes), *operands)
        if key not in self._emitted:
            self._emitted[key] = super().node(op_type, *inputs, outputs=outputs, **attributes)
        return self._emitted[key]


def _generate(node: ir.Node, overload: str, opset: int) -> ir.Function | None:
    formals = [_formal(index, value) for index, value in enumerate(node.inputs)]
    op = MergingBuilder(ir.Graph(formals, [], nodes=[], opset_imports={"": opset}, name=node.op_type))
    present = [None if value is None else formal for value, formal in zip(node.inputs, formals, strict=True)]
    call = ir.Node(
        DOMAIN, node.op_type, present, node.attributes.values(), num_outputs=len(node.outputs), name=node.name
    )
    outputs = expand(op, call)
    if outputs is None:
        return None
    for index, value in enumerate(outputs):
        op.output(f"output_{index}", value)
    for inner in reversed(op.graph):
        if not any(value.uses() or value.is_graph_output() for value in inner.outputs):
            op.graph.remove(inner, safe=True)
    # Declared shapes would clash with those of each call once a runtime inlines the body.
    for value in (*formals, *(v for inner in op.graph for v in inner.outputs)):
        value.type = value.shape = None
    declared = [ir.Attr(a.name, a.type, None) for a in node.attributes.values()]
    return ir.Function(DOMAIN, node.op_type, overload, graph=op.graph, attributes=declared)


def _formal(index: int, actual: ir.Value | None) -> ir.Value:
    formal = ir.Value(name=f"input_{index}")
    if actual is not None:
        formal.type = actual.type
        formal.shape = None if actual.shape is None else ir.Shape([None] * len(actual.shape))
    return formal
