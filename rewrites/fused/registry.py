"""The table of definitions."""

from collections.abc import Callable, Sequence

import onnx
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.values import optional_input, rank_of

MICROSOFT = "com.microsoft"

# It returns one value for each of the operator's outputs. None stands for one that onnxruntime's CPU leaves unset.
Definition = Callable[[Builder, ir.Node], Sequence[ir.Value | None]]
_DEFINITIONS: dict[tuple[str, str], Definition] = {}


class UnsupportedFormError(Exception):
    """The definition does not cover this form of its operator, for the reason given."""


def definition(*op_types: str, domain: str = MICROSOFT) -> Callable[[Definition], Definition]:
    def register(function: Definition) -> Definition:
        _DEFINITIONS.update({(domain, op_type): function for op_type in op_types})
        return function

    return register


def lacks_schema(node: ir.Node, opset: int) -> bool:
    """Whether the node sits in the default domain, but is no operator of this opset."""
    if node.domain:
        return False
    return not onnx.defs.has(node.op_type, opset) or onnx.defs.get_schema(node.op_type, opset).deprecated


def defined_in(domain: str) -> list[str]:
    return [op_type for own, op_type in _DEFINITIONS if own == domain]


def has_definition(node: ir.Node) -> bool:
    return (node.domain, node.op_type) in _DEFINITIONS


def define(op: Builder, node: ir.Node) -> list[ir.Value | None]:
    """Emit the node's definition on its own inputs, and return a value for each output that is used."""
    results = [*_DEFINITIONS[node.domain, node.op_type](op, node), *[None] * len(node.outputs)]
    for output, result in zip(node.outputs, results, strict=False):
        if result is None and (output.uses() or output.is_graph_output()):
            raise UnsupportedFormError(f"its output '{output.name}' has no definition")
    return results[: len(node.outputs)]


def inputs_of(node: ir.Node, count: int) -> list[ir.Value | None]:
    """The first `count` inputs, with None for those left out. Any further input is unsupported."""
    if extra := [value for value in node.inputs[count:] if value is not None]:
        raise UnsupportedFormError(f"its input '{extra[0].name}' has no definition")
    return [optional_input(node, index) for index in range(count)]


def known_rank(value: ir.Value) -> int:
    if (rank := rank_of(value)) is None:
        raise UnsupportedFormError(f"the rank of its input '{value.name}' is unknown")
    return rank


def plus(op: Builder, x: ir.Value, addend: ir.Value | None) -> ir.Value:
    return x if addend is None else op.Add(x, addend)


def size_of(op: Builder, x: ir.Value, axis: int) -> ir.Value:
    return op.Gather(op.Shape(x), axis)
