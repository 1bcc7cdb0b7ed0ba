"""Type and shape inference, for one new node or for a whole model."""

import functools
from collections.abc import Hashable

import onnx
import onnx_ir as ir

from rewrites.map_types import hide_map_types
from rewrites.skeleton import skeleton_of
from rewrites.topology import bodies_of
from rewrites.values import constant_tensor, copy_type

# Inference reads the contents of shapes, axes and pads, which are short.
_LONGEST_SHAPE_OPERAND = 32
_MOST_REMEMBERED = 20_000
# ONNX does not know these operators of onnxruntime. Each one's first output has the shape of its first input,
# but for the size of this axis.
_RESIZED_AXIS = {"GroupQueryAttention": 2, "MultiHeadAttention": 2, "RotaryEmbedding": None}

_Inferred = tuple[ir.DataType, ir.Shape | None] | None
_remembered: dict[Hashable, list[_Inferred]] = {}


def infer_node(node: ir.Node, opset: int) -> None:
    """Set the types and shapes of a node's outputs, where its operator and its inputs' types are known."""
    if node.domain or not onnx.defs.has(node.op_type, opset):
        return _infer_foreign(node)
    if bodies_of(node) or any(v is not None and not isinstance(v.type, ir.TensorType) for v in node.inputs):
        return
    key = (opset, node.op_type, len(node.outputs), repr(node.attributes), *map(_signature, node.inputs))
    if key not in _remembered:
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = _ask_onnx(node, opset)
    for value, inferred in zip(node.outputs, _remembered[key], strict=True):
        if inferred is not None:
            dtype, shape = inferred
            value.type, value.shape = ir.TensorType(dtype), None if shape is None else shape.copy()


def _infer_foreign(node: ir.Node) -> None:
    if node.op_type in _RESIZED_AXIS and (x := node.inputs[0]) is not None:
        y = node.outputs[0]
        copy_type(y, x)
        if y.shape is not None and (axis := _RESIZED_AXIS[node.op_type]) is not None:
            y.shape = ir.Shape([None if each == axis else size for each, size in enumerate(y.shape)])


def _stand_in_for_foreign(graph: onnx.GraphProto) -> None:
    """Replace those operators by standard ones that give the same shapes."""
    for node in graph.node:
        for body in (a.g for a in node.attribute if a.HasField("g")):
            _stand_in_for_foreign(body)
        if node.domain and node.op_type in _RESIZED_AXIS:
            x, y, axis = node.input[0], node.output[0], _RESIZED_AXIS[node.op_type]
            make = onnx.helper.make_node
            node.CopyFrom(
                make("Identity", [x], [y]) if axis is None else make("Compress", [x, x], [y], axis=axis)
            )


def _shape_operand(value: ir.Value) -> ir.TensorProtocol | None:
    tensor = constant_tensor(value) if value.dtype == ir.DataType.INT64 else None
    return tensor if tensor is not None and tensor.size <= _LONGEST_SHAPE_OPERAND else None


def _signature(value: ir.Value | None) -> Hashable:
    if value is None:
        return None
    operand = _shape_operand(value)
    return value.dtype, str(value.shape), None if operand is None else operand.tobytes()


@functools.cache
def schema_of(op_type: str, opset: int) -> onnx.defs.OpSchema:
    return onnx.defs.get_schema(op_type, opset)


def _ask_onnx(node: ir.Node, opset: int) -> list[_Inferred]:
    types, operands = {}, {}
    for value in filter(None, node.inputs):
        info = ir.serde.serialize_value(value)
        types[info.name] = info.type
        if (operand := _shape_operand(value)) is not None:
            operands[info.name] = ir.serde.serialize_tensor(operand)
    found = onnx.shape_inference.infer_node_outputs(
        schema_of(node.op_type, opset),
        ir.serde.serialize_node(node),
        types,
        operands,
        opset_imports=[onnx.helper.make_opsetid("", opset)],
    )
    return [_read_type(found.get(value.name or "")) for value in node.outputs]


def _read_type(proto: onnx.TypeProto | None) -> _Inferred:
    if proto is None or not proto.tensor_type.elem_type:
        return None
    return ir.DataType(proto.tensor_type.elem_type), ir.serde.deserialize_type_proto_for_shape(proto)


def infer_shapes(model: ir.Model) -> None:
    """Fill in every type and shape that ONNX can work out, in place. Value names must be unique."""
    skeleton = skeleton_of(model)
    if len(skeleton.opset_import) > 1:
        _stand_in_for_foreign(skeleton.graph)
    inferred = onnx.shape_inference.infer_shapes(skeleton, data_prop=True)
    hide_map_types(inferred.graph)
    infos: dict[str, onnx.TypeProto] = {}
    graphs = [inferred.graph]
    for graph in graphs:
        infos.update((info.name, info.type) for info in (*graph.value_info, *graph.output))
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    declared = set(model.graph.outputs)
    for node in model.graph.all_nodes():
        for value in node.outputs:
            # An output's declared dimension names are part of the model's interface.
            if value.name in infos and not (value in declared and value.shape is not None):
                value.type = ir.serde.deserialize_type_proto_for_type(infos[value.name]) or value.type
                value.shape = ir.serde.deserialize_type_proto_for_shape(infos[value.name])


def forget_shapes(model: ir.Model) -> None:
    """Drop the shapes of inner values, which exporters and editors often leave stale."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None


def infer_shapes_afresh(model: ir.Model) -> None:
    """As `infer_shapes`, trusting only the inputs. An output's declared size stays unless it is plainly wrong."""
    forget_shapes(model)
    declared = {y: y.shape for y in model.graph.outputs if y.shape is not None and y.producer() is not None}
    for y in declared:
        y.shape = None
    infer_shapes(model)
    for y, shape in declared.items():
        found = y.shape if y.shape is not None and len(y.shape) == len(shape) else shape
        pairs = zip(shape, found, strict=True)
        y.shape = ir.Shape(
            [new if isinstance(old, int) and isinstance(new, int) else old for old, new in pairs]
        )
