"""Turns each DequantizeLinear, operator and QuantizeLinear of a QDQ model into one integer operator.

Layers become standard operators. Sums, pools and activations exist for integers only in onnxruntime's domain.
What has no integer operator, such as a layer on 16 bits, keeps its pairs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from quantize.graph.dataflow import data_inputs, only_moves_values
from quantize.graph.qdq import BYTES, ONNXRUNTIME_DOMAIN, QdqParameters
from rewrites.builder import Builder
from rewrites.editing import prune, replace_value
from rewrites.layers import BIAS
from rewrites.topology import only_reader
from rewrites.values import attribute, input_of, is_op, optional_input

# onnxruntime has no kernel for these on 8 bits, or they would fill in a level other than the zero point.
_FLOAT_MOVES = ("GlobalMaxPool", "SpaceToDepth", "DepthToSpace", "Pad")


@dataclass(frozen=True)
class _Integers:
    """The integer side of a QuantizeLinear or DequantizeLinear node."""

    node: ir.Node
    levels: ir.Value
    parameters: QdqParameters

    @classmethod
    def behind(cls, x: ir.Value | None, dtypes: tuple[ir.DataType, ...] = BYTES) -> Self | None:
        node = None if x is None else x.producer()
        if node is None or not is_op(node, "DequantizeLinear"):
            return None
        return cls._of(node, input_of(node, 0), dtypes)

    @classmethod
    def after(cls, y: ir.Value) -> Self | None:
        node = only_reader(y)
        if node is None or not is_op(node, "QuantizeLinear"):
            return None
        return cls._of(node, node.outputs[0], BYTES)

    @classmethod
    def _of(cls, node: ir.Node, levels: ir.Value, dtypes: tuple[ir.DataType, ...]) -> Self | None:
        parameters = QdqParameters.of(node)
        if parameters is None or parameters.dtype not in dtypes or parameters.block_size is not None:
            return None
        return None if optional_input(node, 2) is None else cls(node, levels, parameters)

    @property
    def scale_and_zero_point(self) -> list[ir.Value]:
        return [input_of(self.node, 1), input_of(self.node, 2)]

    @property
    def operands(self) -> list[ir.Value]:
        return [self.levels, *self.scale_and_zero_point]

    @property
    def dtype(self) -> ir.DataType:
        return self.parameters.dtype

    @property
    def per_tensor(self) -> bool:
        return self.parameters.axis is None


def _alike(*tensors: _Integers | None) -> list[_Integers] | None:
    """Return the tensors if all exist, are quantized per tensor and have the same type. Otherwise return None."""
    found = [each for each in tensors if each is not None and each.per_tensor]
    return found if len(found) == len(tensors) and len({each.dtype for each in found}) == 1 else None


def _attributes(node: ir.Node) -> dict[str, Any]:
    return {name: each.value for name, each in node.attributes.items()}


def _write(
    op: Builder, node: ir.Node, op_type: str, inputs: list[Any], y: _Integers | None, **extra: Any
) -> None:
    """Replace the node with an operator of onnxruntime's domain, under the same name."""
    op.graph.opset_imports[ONNXRUNTIME_DOMAIN] = 1
    old = node.outputs[0] if y is None else y.levels
    new = ir.node(op_type, inputs, _attributes(node) | extra, domain=ONNXRUNTIME_DOMAIN)
    new.outputs[0].name, new.outputs[0].type = op.names.fresh(f"{node.name}/{op_type}:0"), old.type
    op.graph.append(new)
    _take_over(op, node, old, new.outputs[0])


def _take_over(
    op: Builder, node: ir.Node, old: ir.Value, new: ir.Value, successor: ir.Node | None = None
) -> None:
    successor = successor or new.producer()
    assert successor is not None
    successor.name, node.name = node.name, op.names.fresh(f"{node.name}/float")
    if not old.is_graph_output():
        old.name, new.name = new.name, old.name
    replace_value(op, old, new)


def _operands_of_layer(
    node: ir.Node, weight_axis: int
) -> tuple[_Integers, _Integers, ir.Value | None] | None:
    x, weight = (_Integers.behind(node.inputs[index]) for index in (0, 1))
    given = optional_input(node, BIAS)
    bias = _Integers.behind(given, (ir.DataType.INT32,))
    if x is None or weight is None or not x.per_tensor or weight.parameters.axis not in (None, weight_axis):
        return None
    if x.dtype == ir.DataType.INT8 != weight.dtype:
        return None
    if given is not None and (bias is None or not _is_product(bias, x, weight)):
        return None
    return x, weight, None if bias is None else bias.levels


def _is_product(bias: _Integers, x: _Integers, weight: _Integers) -> bool:
    return np.allclose(bias.parameters.scale, x.parameters.scale * weight.parameters.scale, 1e-5, 0)


def _conv(op: Builder, node: ir.Node) -> None:
    if operands := _operands_of_layer(node, weight_axis=0):
        x, weight, bias = operands
        if both := _alike(x, _Integers.after(node.outputs[0])):
            levels = op.QLinearConv(
                *x.operands, *weight.operands, *both[1].scale_and_zero_point, bias, **_attributes(node)
            )
            _take_over(op, node, both[1].levels, levels)


def _gemm(op: Builder, node: ir.Node) -> None:
    operands = _operands_of_layer(node, weight_axis=0 if attribute(node, "transB") else 1)
    if operands and attribute(node, "beta", 1.0) == attribute(node, "alpha", 1.0) == 1.0:
        x, weight, bias = operands
        both = _alike(x, _Integers.after(node.outputs[0]))
        inputs: list[ir.Value | None] = [*x.operands, *weight.operands]
        if both:
            inputs += [bias, *both[1].scale_and_zero_point]
        elif bias:
            inputs.append(bias)
        _write(op, node, "QGemm", inputs, both[1] if both else None, beta=None)


def _matmul(op: Builder, node: ir.Node) -> None:
    if not (operands := _operands_of_layer(node, weight_axis=len(input_of(node, 1).shape or ()) - 1)):
        return
    x, weight, _ = operands
    if both := _alike(x, _Integers.after(node.outputs[0])):
        _take_over(
            op,
            node,
            both[1].levels,
            op.QLinearMatMul(*x.operands, *weight.operands, *both[1].scale_and_zero_point),
        )
    else:
        _write(
            op,
            node,
            "MatMulIntegerToFloat",
            [operand for pair in zip(x.operands, weight.operands, strict=True) for operand in pair],
            None,
        )


def _elementwise(op: Builder, node: ir.Node) -> None:
    if tensors := _alike(*map(_Integers.behind, data_inputs(node)), _Integers.after(node.outputs[0])):
        *inputs, y = tensors
        operands = [operand for x in inputs for operand in x.operands]
        ordered = (
            [*y.scale_and_zero_point, *operands]
            if is_op(node, "Concat")
            else [*operands, *y.scale_and_zero_point]
        )
        _write(op, node, f"QLinear{node.op_type}", ordered, y)


def _move(op: Builder, node: ir.Node) -> None:
    used = [y for y in node.outputs if y.uses() or y.is_graph_output()]
    tensors = _alike(_Integers.behind(node.inputs[0]), *map(_Integers.after, used))
    if (
        tensors is None
        or is_op(node, *_FLOAT_MOVES)
        or any(each.scale_and_zero_point != tensors[0].scale_and_zero_point for each in tensors)
    ):
        return
    node.replace_input_with(0, tensors[0].levels)
    for y, each in zip(used, tensors[1:], strict=True):
        # Setting `dtype` would edit a type that copies of the graph share.
        y.type = ir.TensorType(each.dtype)
        replace_value(op, each.levels, y)


_Rule = Callable[[Builder, ir.Node], None]
_RULES: dict[str, _Rule] = {"Conv": _conv, "Gemm": _gemm, "MatMul": _matmul}
_RULES |= dict.fromkeys(
    ("Add", "Mul", "Concat", "LeakyRelu", "Sigmoid", "AveragePool", "GlobalAveragePool"), _elementwise
)


def _rule_for(node: ir.Node) -> _Rule | None:
    if only_moves_values(node):
        return _move
    return None if node.domain else _RULES.get(node.op_type)


def to_qoperator(model: ir.Model) -> None:
    """Convert a QDQ model in place."""
    op = Builder(model.graph)
    for node in list(model.graph):
        if rule := _rule_for(node):
            with op.scope(node.name or ""):
                rule(op, node)
    prune(model.graph)
    model.graph.sort()
