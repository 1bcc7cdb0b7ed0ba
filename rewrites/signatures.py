"""What the operators of our domain take and give, and the completion of nodes that were written by hand.

A kernel sees only the attributes on its node, and a body is generated from the types of its inputs. So
defaults are written on the node, and types on its outputs, before a model is run, saved or differentiated.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import onnx_ir as ir

from rewrites.builder import DOMAIN, DOMAIN_VERSION, Names
from rewrites.errors import QuantizeError, describe, suggest
from rewrites.inference import infer_shapes
from rewrites.values import optional_input

Types = tuple[ir.DataType, ...]
FLOAT32: Types = (ir.DataType.FLOAT,)
FLOATS: Types = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

Templates = Callable[[ir.Node], Sequence[ir.Value | None]]


@dataclass(frozen=True)
class OperatorSignature:
    # Inputs that allow the same types must have the same type.
    inputs: Mapping[str, Types]
    # For each output, a value of its type and shape.
    outputs: Templates
    # Each with its default, or with its class if it is required. A tuple holds integers.
    attributes: Mapping[str, Any]
    # Refuses bad attributes.
    check: Callable[[ir.Node], object]
    optional_inputs: int = 0
    # A node may leave these last outputs out. The others are added where it does.
    optional_outputs: int = 0
    # This is the lowest opset that the operator's body needs.
    opset: int = 13
    # Rewrites a form of the node that its kernel cannot have.
    lower: Callable[[ir.Node, Names], None] | None = None


SIGNATURES: dict[str, OperatorSignature] = {}


def like_inputs(*indices: int) -> Templates:
    return lambda node: [optional_input(node, index) for index in indices]


def opset_for_bodies(graph: ir.Graph) -> int:
    return max((signature.opset for _, signature in _signed_nodes(graph)), default=0)


def complete_nodes(model: ir.Model) -> None:
    """Check our nodes, and give them all their attributes and typed outputs, in place."""
    signed = _signed_nodes(model.graph)
    if not signed:
        return
    model.opset_imports[DOMAIN] = DOMAIN_VERSION
    names = Names(model.graph)
    for node, signature in signed:
        try:
            _check_inputs(node, signature)
            for each in complete_attributes(signature, {a.name: a.value for a in node.attributes.values()}):
                node.attributes[each.name] = each
            signature.check(node)
            _complete_outputs(node, signature, names)
        except QuantizeError as error:
            raise QuantizeError(f"{describe(node)}: {error}") from None
        if signature.lower is not None:
            signature.lower(node, names)
    _declare_outputs(model, signed)
    for node, signature in signed:
        _check_types(node, signature)


def complete_attributes(signature: OperatorSignature, given: Mapping[str, Any]) -> list[ir.Attr]:
    """The given attributes in their proper types, and the defaults of those that are missing or None."""
    for name in given:
        if name not in signature.attributes:
            raise QuantizeError(f"there is no attribute '{name}'; {suggest(name, signature.attributes)}")
    attributes = []
    for name, default in signature.attributes.items():
        value = default if given.get(name) is None else given[name]
        if value is default and isinstance(default, type):
            raise QuantizeError(f"the attribute '{name}' is missing; it has no default")
        # An empty list is the same as none, and not every tool can store one.
        if value is not default or default != ():
            attributes.append(
                _attribute(name, value, default if isinstance(default, type) else type(default))
            )
    return attributes


def _attribute(name: str, value: Any, kind: type) -> ir.Attr:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if kind is int and _is_int64(value):
        return ir.AttrInt64(name, int(value))
    if kind is float and isinstance(value, Real):
        return ir.AttrFloat32(name, float(value))
    if kind is str and isinstance(value, str | bytes):
        return ir.AttrString(name, value if isinstance(value, str) else value.decode(errors="replace"))
    if kind is tuple and isinstance(value, list | tuple) and all(map(_is_int64, value)):
        return ir.AttrInt64s(name, tuple(map(int, value)))
    wanted = {int: "a whole number", float: "a number", str: "a string", tuple: "a list of whole numbers"}
    raise QuantizeError(f"{name} is {value!r}; pass {wanted[kind]}")


def _is_int64(value: object) -> bool:
    return isinstance(value, Integral) and -(2**63) <= int(value) < 2**63


def _signed_nodes(graph: ir.Graph) -> list[tuple[ir.Node, OperatorSignature]]:
    ours = (node for node in graph.all_nodes() if node.domain == DOMAIN)
    return [(node, SIGNATURES[node.op_type]) for node in ours if node.op_type in SIGNATURES]


def _check_inputs(node: ir.Node, signature: OperatorSignature) -> None:
    names = list(signature.inputs)
    if len(node.inputs) > len(names):
        raise QuantizeError(f"it has {len(node.inputs)} inputs; give it only {names}")
    for index, name in enumerate(names[: len(names) - signature.optional_inputs]):
        if optional_input(node, index) is None:
            raise QuantizeError(f"the input '{name}' is missing; its inputs are {names}")


def _complete_outputs(node: ir.Node, signature: OperatorSignature, names: Names) -> None:
    most = len(signature.outputs(node))
    if len(node.outputs) > most:
        raise QuantizeError(f"it has {len(node.outputs)} outputs; give it at most {most}")
    node.resize_outputs(max(len(node.outputs), most - signature.optional_outputs))
    for index, value in enumerate(node.outputs):
        value.name = value.name or names.fresh(f"{node.name or node.op_type}:{index}")


def _declare_outputs(model: ir.Model, signed: list[tuple[ir.Node, OperatorSignature]]) -> None:
    """ONNX's inference stops at our nodes, and ours at the standard ones, so the two take turns."""
    pending = signed
    while True:
        for node, signature in pending:
            for value, template in zip(node.outputs, signature.outputs(node), strict=False):
                _fill_in(value, template)
        pending = [(node, signature) for node, signature in pending if _untyped_inputs(node)]
        untyped = sum(_untyped_inputs(node) for node, _ in pending)
        if not untyped:
            return
        infer_shapes(model)
        if untyped == sum(_untyped_inputs(node) for node, _ in pending):
            return


def _untyped_inputs(node: ir.Node) -> int:
    return sum(value is not None and value.dtype is None for value in node.inputs)


def _fill_in(value: ir.Value, template: ir.Value | None) -> None:
    if template is None or template.dtype is None:
        return
    if value.dtype is None:
        value.type = ir.TensorType(template.dtype)
    if value.shape is None and template.shape is not None:
        value.shape = template.shape.copy()


def _check_types(node: ir.Node, signature: OperatorSignature) -> None:
    chosen: dict[Types, ir.DataType] = {}
    for value, (name, allowed) in zip(node.inputs, signature.inputs.items(), strict=False):
        if value is None or value.dtype is None:
            continue
        wanted = (chosen[allowed],) if allowed in chosen else allowed
        if value.dtype not in wanted:
            listed = " or ".join(dtype.name for dtype in wanted)
            raise QuantizeError(f"{describe(node)}: '{name}' holds {value.dtype.name}; cast it to {listed}")
        chosen[allowed] = value.dtype
