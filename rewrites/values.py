"""Small accessors for values and nodes, which return None only where their names or types say so."""

from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from rewrites.errors import QuantizeError, suggest

Array = npt.NDArray[Any]


def name_of(value: ir.Value) -> str:
    assert value.name, "every value in a loaded model has a name"
    return value.name


def input_of(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def producer_of(value: ir.Value) -> ir.Node:
    """The node that computes a value which is known to have one."""
    node = value.producer()
    assert node is not None
    return node


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether the node is one of these standard operators."""
    return node is not None and node.domain == "" and node.op_type in op_types


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor of an initializer or a Constant node, unless a caller can feed another."""
    if value is None or value.is_graph_input():
        return None
    node = value.producer()
    if value.const_value is None and node is not None and is_op(node, "Constant"):
        # `get_const_tensor` checks the tensor against a protocol, which is slow before Python 3.12.
        tensor = attribute(node, "value")
        if isinstance(tensor, ir.Tensor):
            tensor.name = value.name
            return tensor
    return ir.convenience.get_const_tensor(value)


def constant_of(value: ir.Value | None) -> Array | None:
    tensor = constant_tensor(value)
    return None if tensor is None else tensor.numpy()


def array_of(initializer: ir.Value) -> Array:
    assert initializer.const_value is not None
    return initializer.const_value.numpy()


def assign(initializer: ir.Value, array: npt.ArrayLike) -> None:
    """Replace an initializer's tensor. Clones of a model share tensors, so none is edited in place."""
    tensor = ir.Tensor(np.asarray(array), name=initializer.name)
    initializer.const_value = tensor
    initializer.type, initializer.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())


def rank_of(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def static_shape(value: ir.Value) -> tuple[int, ...] | None:
    return value.shape.numpy() if value.shape is not None and value.shape.is_static() else None


def is_float(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()


def copy_type(target: ir.Value, source: ir.Value) -> None:
    """Declare that `target` has the element type and the shape of `source`, as far as they are known."""
    if source.dtype is not None:
        target.type = ir.TensorType(source.dtype)
    if source.shape is not None:
        target.shape = source.shape.copy()


def values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    """The graph's own values, without those of nested bodies."""
    values = [*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)]
    return {value.name: value for value in values if value.name}


def find_values(graph: ir.Graph, names: list[str]) -> list[ir.Value]:
    known = values_by_name(graph)
    for name in names:
        if name not in known:
            raise QuantizeError(f"the model has no tensor named '{name}'; {suggest(name, known)}")
    return [known[name] for name in names]


def required_inputs(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if not value.is_initializer()]
