"""Adds nodes to a graph: `op.Mul(x, 0.5)` makes the constant, the names and the output's type."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from rewrites.inference import infer_node, schema_of
from rewrites.values import Array, assign, copy_type, static_shape

DOMAIN = "onnx_qat"
DOMAIN_VERSION = 1

Operand = ir.Value | Array | np.generic | float | Sequence[int] | Sequence[float] | None


@functools.cache
def _input_types(op_type: str, opset: int) -> tuple[str, ...]:
    """The type constraint of each formal input. Reading a schema's inputs copies them."""
    return tuple(parameter.type_str for parameter in schema_of(op_type, opset).inputs)


class Names:
    """Hands out names that nothing in a graph or its bodies has yet."""

    def __init__(self, graph: ir.Graph) -> None:
        self._taken: set[str | None] = set()
        self._suffixes: Counter[str] = Counter()
        for each in (graph, *graph.subgraphs()):
            self._taken.update(each.initializers, (value.name for value in each.inputs))
            for node in each:
                self._taken.update((node.name, *(value.name for value in node.outputs)))

    def __contains__(self, name: object) -> bool:
        return name in self._taken

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._taken.add(name)
        return name


class Builder:
    """Appends nodes to a graph. After rewiring earlier nodes to read them, call `graph.sort()`.

    A Python number or list takes the type that the operator's schema demands there, which is usually that
    of another operand. NumPy values keep their own type.
    """

    def __init__(self, graph: ir.Graph, prefix: str = "") -> None:
        self.graph = graph
        self.opset = graph.opset_imports[""]
        self.names = Names(graph)
        self._root = graph
        self._prefix = prefix
        self._constants: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        """Any standard operator with one output: inputs by position, attributes by keyword."""
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.node(op_type, *inputs, **attributes).outputs[0]

    def node(self, op_type: str, *inputs: Operand, outputs: int = 1, **attributes: Any) -> ir.Node:
        """A standard node with any number of outputs. Attributes that are None are left out."""
        operands = [self._operand(op_type, inputs, index) for index in range(len(inputs))]
        node = self._append("", op_type, operands, outputs, attributes)
        infer_node(node, self.opset)
        return node

    def custom(
        self, op_type: str, *inputs: ir.Value | None, like: Sequence[ir.Value], **attributes: Any
    ) -> ir.Node:
        """A node of our domain, with one output typed and shaped as each value of `like`."""
        self._root.opset_imports.setdefault(DOMAIN, DOMAIN_VERSION)
        node = self._append(DOMAIN, op_type, list(inputs), len(like), attributes)
        for output, source in zip(node.outputs, like, strict=True):
            copy_type(output, source)
        return node

    def foreign(
        self, domain: str, op_type: str, *inputs: ir.Value | None, outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        """A node of a domain that the model imports already."""
        node = self._append(domain, op_type, list(inputs), outputs, attributes)
        infer_node(node, self.opset)
        return node

    def constant(self, value: npt.ArrayLike, like: ir.Value | None = None) -> ir.Value:
        """A constant of the element type of `like`; without it, Python numbers are float32 or int64."""
        array = np.asarray(value)
        if like is not None and like.dtype is not None:
            array = array.astype(like.dtype.numpy())
        elif not isinstance(value, np.ndarray | np.generic) and array.dtype == np.float64:
            array = array.astype(np.float32 if array.size else np.int64)
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._constants:
            tensor = ir.Tensor(array)
            (output,) = self._append("", "Constant", [], 1, {"value": ir.AttrTensor("value", tensor)}).outputs
            output.type, output.shape = ir.TensorType(tensor.dtype), ir.Shape(array.shape)
            self._constants[key] = output
        return self._constants[key]

    def initializer(self, name: str, array: npt.ArrayLike) -> ir.Value:
        """A new initializer under this name, or under the next free one."""
        value = ir.Value(name=self.names.fresh(name))
        assign(value, array)
        self.graph.register_initializer(value)
        return value

    def input(self, name: str, like: ir.Value) -> ir.Value:
        """A new graph input under this name, or under the next free one."""
        value = ir.Value(name=self.names.fresh(name))
        copy_type(value, like)
        self.graph.inputs.append(value)
        return value

    def output(self, name: str, value: ir.Value) -> ir.Value:
        """Make a copy of the value a graph output under this name, or under the next free one."""
        result = self.Identity(value)
        result.name = self.names.fresh(name)
        self.graph.outputs.append(result)
        return result

    def body(self, name: str) -> Self:
        """A builder of a new, empty graph for an If, Loop or Scan node. It may read this graph's values."""
        inner = copy.copy(self)
        inner.graph = ir.Graph([], [], nodes=[], name=self.names.fresh(name))
        inner._constants = {}
        return inner

    @contextlib.contextmanager
    def beside(self, node: ir.Node) -> Iterator[Self]:
        """A builder for the graph or body that holds the node. New nodes are named after it."""
        assert node.graph is not None
        inner = self
        if node.graph is not self.graph:
            inner = copy.copy(self)
            inner.graph, inner._constants = node.graph, {}
        with inner.scope(node.name or ""):
            yield inner

    @contextlib.contextmanager
    def scope(self, prefix: str) -> Iterator[None]:
        """Name the nodes made meanwhile `prefix/OpType`."""
        outer, self._prefix = self._prefix, prefix
        try:
            yield
        finally:
            self._prefix = outer

    def reduce(
        self, op_type: str, x: ir.Value, axes: Sequence[int] | None = None, keepdims: bool = False
    ) -> ir.Value:
        """A reduction in the form that this opset wants. None means all axes, and no axes means none."""
        if axes is None:
            return self.node(op_type, x, keepdims=keepdims).outputs[0]
        if not axes:
            return x
        if self.opset >= 18 or op_type == "ReduceSum":
            return self.node(op_type, x, list(axes), keepdims=keepdims).outputs[0]
        return self.node(op_type, x, axes=list(axes), keepdims=keepdims).outputs[0]

    def shape(self, x: ir.Value) -> ir.Value:
        """The shape of x, as a constant if it is known."""
        known = static_shape(x)
        return self.Shape(x) if known is None else self.constant(np.array(known, np.int64))

    def cast(self, x: ir.Value, like: ir.Value) -> ir.Value:
        if like.dtype is None:
            return self.CastLike(x, like)
        return x if x.dtype == like.dtype else self.Cast(x, to=like.dtype)

    def zeros_like(self, x: ir.Value) -> ir.Value:
        # onnxruntime cannot expand bfloat16.
        zero = self.constant(0.0, like=None if x.dtype == ir.DataType.BFLOAT16 else x)
        zeros = self.Expand(zero, self.shape(x))
        zeros = zeros if x.dtype is None else self.cast(zeros, like=x)
        copy_type(zeros, x)
        return zeros

    def along_axis(self, vector: ir.Value, axis: int, rank: int) -> ir.Value:
        """Reshape a vector so that it broadcasts along this axis of a tensor of that rank."""
        trailing = rank - 1 - axis % rank
        return self.Unsqueeze(vector, list(range(1, trailing + 1))) if trailing else vector

    def require(self, condition: ir.Value, x: ir.Value, complaint: str) -> ir.Value:
        """Return x, with a check that fails the run unless every element of the condition holds.

        ONNX has no assertion. An index out of range does fail, and the error quotes the node's name.
        """
        failures = self.reduce("ReduceSum", self.Cast(self.Not(condition), to=ir.DataType.INT64))
        check = self.node("Gather", self.Unsqueeze(x, [0]), failures)
        check.name = self.names.fresh(complaint)
        return check.outputs[0]

    def _operand(self, op_type: str, inputs: Sequence[Operand], index: int) -> ir.Value | None:
        given = inputs[index]
        if given is None or isinstance(given, ir.Value):
            return given
        if isinstance(given, np.ndarray | np.generic):
            return self.constant(given)
        formal = _input_types(op_type, self.opset)
        formal += formal[-1:] * (len(inputs) - len(formal))
        peers = [v for v, type_str in zip(inputs, formal, strict=False) if type_str == formal[index]]
        return self.constant(given, like=next((v for v in peers if isinstance(v, ir.Value)), None))

    def _append(
        self,
        domain: str,
        op_type: str,
        inputs: list[ir.Value | None],
        outputs: int,
        attributes: dict[str, Any],
    ) -> ir.Node:
        while inputs and inputs[-1] is None:
            inputs.pop()
        name = self.names.fresh(f"{self._prefix}/{op_type}" if self._prefix else op_type)
        given = {k: int(v) if isinstance(v, int) else v for k, v in attributes.items() if v is not None}
        values = [ir.Value(name=self.names.fresh(f"{name}:{index}")) for index in range(outputs)]
        node = ir.Node(
            domain, op_type, inputs, ir.convenience.convert_attributes(given), outputs=values, name=name
        )
        self.graph.append(node)
        return node
