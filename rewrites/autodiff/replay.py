"""Emits the nodes of another graph again: a branch, a loop's body, or ONNX's definition of an operator."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.inference import infer_node, schema_of
from rewrites.topology import bodies_of
from rewrites.values import array_of, copy_type, is_op


def replay(
    op: Builder,
    graph: ir.Graph,
    arguments: Sequence[ir.Value | None] = (),
    attributes: Mapping[str, ir.Attr] | None = None,
) -> list[ir.Value]:
    """The graph's outputs for these inputs. `attributes` are those that a function's nodes refer to."""
    padded = [*arguments, *[None] * (len(graph.inputs) - len(arguments))]
    return _Replay(dict(zip(graph.inputs, padded, strict=True)), attributes or {}).run(op, graph)


class _Replay:
    def __init__(self, copies: dict[ir.Value, ir.Value | None], attributes: Mapping[str, ir.Attr]) -> None:
        self._copies = copies
        self._attributes = attributes

    def run(self, op: Builder, graph: ir.Graph) -> list[ir.Value]:
        self._copies.update((value, op.constant(array_of(value))) for value in graph.initializers.values())
        for node in graph:
            self._copy_node(op, node)
        return [self._copies.get(value) or value for value in graph.outputs]

    def _copy_node(self, op: Builder, node: ir.Node) -> None:
        name = op.names.fresh(f"{node.name or node.op_type}/again")
        inputs = [None if value is None else self._copies.get(value, value) for value in node.inputs]
        attributes = [self._copy_attribute(op, each) for each in node.attributes.values()]
        outputs = [ir.Value(name=op.names.fresh(f"{name}:{index}")) for index in range(len(node.outputs))]
        copy = ir.Node(
            node.domain, node.op_type, inputs, filter(None, attributes), outputs=outputs, name=name
        )
        copy.metadata_props.update(node.metadata_props)
        op.graph.append(copy)
        if node.domain == "":
            infer_node(copy, op.opset)
        if is_op(copy, "If"):
            for output, result in zip(outputs, bodies_of(copy)[0].outputs, strict=True):
                output.type = result.type
        for original, output in zip(node.outputs, outputs, strict=True):
            if output.shape is None:
                copy_type(output, original)
            self._copies[original] = output

    def _copy_attribute(self, op: Builder, attribute: ir.Attr) -> ir.Attr | None:
        if attribute.ref_attr_name is not None:
            given = self._attributes.get(attribute.ref_attr_name)
            return None if given is None else ir.Attr(attribute.name, given.type, given.value)
        if attribute.type != ir.AttributeType.GRAPH:
            return attribute
        inner, graph = op.body(attribute.name), attribute.as_graph()
        self._copies.update((value, inner.input("input", like=value)) for value in graph.inputs)
        for original, output in zip(graph.outputs, self.run(inner, graph), strict=True):
            copy_type(inner.output("output", output), original)
        return ir.AttrGraph(attribute.name, inner.graph)


def has_definition(node: ir.Node, opset: int) -> bool:
    """Whether ONNX defines this operator as a function of others."""
    if node.domain != "" or not onnx.defs.has(node.op_type, opset):
        return False
    schema: Any = schema_of(node.op_type, opset)
    return bool(schema.has_function or schema.has_context_dependent_function)


def definition_of(node: ir.Node, opset: int) -> ir.Function | None:
    """That function, with the node's attributes bound. None if ONNX needs types or ranks that are unknown."""
    schema = schema_of(node.op_type, opset)
    serialized = _serialized_definition(schema, node, opset)
    if not serialized:
        return None
    proto = onnx.FunctionProto.FromString(serialized)
    # It lists the optional outputs that this node lacks, but computes none of them.
    computed = {name for inner in proto.node for name in inner.output}
    proto.output[:] = [name if name in computed else proto.output[0] for name in proto.output]
    function = ir.serde.deserialize_function(proto)
    function.attributes.clear()
    for name, declared in schema.attributes.items():
        if declared.default_value.type != onnx.AttributeProto.UNDEFINED:
            function.attributes[name] = ir.serde.deserialize_attribute(declared.default_value)
    function.attributes.update(node.attributes)
    return function


def _serialized_definition(schema: Any, node: ir.Node, opset: int) -> Any:
    """The serialized function, or None. `schema` is untyped because onnx's stubs lack these members."""
    if versions := [version for version in schema.function_opset_versions if version <= opset]:
        return schema.get_function_with_opset_version(max(versions))
    versions = [version for version in schema.context_dependent_function_opset_versions if version <= opset]
    if not versions or any(value is not None and value.type is None for value in node.inputs):
        return None
    types = [onnx.TypeProto() if v is None else ir.serde.serialize_value(v).type for v in node.inputs]
    return schema.get_context_dependent_function_with_opset_version(
        max(versions),
        ir.serde.serialize_node(node).SerializeToString(),
        [t.SerializeToString() for t in types],
    )
