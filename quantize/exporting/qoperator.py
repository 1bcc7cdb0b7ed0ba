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
from rewrites.builder import Builder
from rewrites.editing import prune, replace_value
from rewrites.layers import BIAS
from rewrites.topology import only_reader
from rewrites.values import attribute, constant_of, input_of, is_op, optional_input

_MICROSOFT = "com.microsoft"
_BYTES = (ir.DataType.UINT8, ir.DataType.INT8)
# onnxruntime has no kernel for these on 8 bits, or they would fill in a level other than the zero point.
_FLOAT_MOVES = ("GlobalMaxPool", "SpaceToDepth", "DepthToSpace", "Pad")


@dataclass(frozen=True)
class _Integers:
    """The integer side of a QuantizeLinear or DequantizeLinear node."""

    node: ir.Node
    levels: ir.Value

    @classmethod
    def behind(cls, x: ir.Value | None, dtypes: tuple[ir.DataType, ...] = _BYTES) -> Self | None:
        node = None if x is None else x.producer()
        usable = node is not None and is_op(node, "DequantizeLinear") and _type_of(node) in dtypes
        return cls(node, input_of(node, 0)) if usable and node and not attribute(node, "block_size") else None

    @classmethod
    def after(cls, y: ir.Value) -> Self | None:
        node = only_reader(y)
        usable = node is not None and is_op(node, "QuantizeLinear") and _type_of(node) in _BYTES
        return cls(node, node.outputs[0]) if usable and node else None

    @property
    def grid(self) -> list[ir.Value]:
        return [input_of(self.node, 1), input_of(self.node, 2)]

    @property
    def operands(self) -> list[ir.Value]:
        return [self.levels, *self.grid]

    @property
    def per_tensor(self) -> bool:
        return self.grid[0].shape == ()

    def has_axis(self, *allowed: int) -> bool:
        return self.per_tensor or attribute(self.node, "axis", 1) in allowed


def _type_of(node: ir.Node) -> ir.DataType | None:
    zero_point = optional_input(node, 2)
    return None if zero_point is None else zero_point.dtype


def _alike(*tensors: _Integers | None) -> list[_Integers] | None:
    """The tensors, if all are per tensor and of one type."""
    found = [each for each in tensors if each is not None and each.per_tensor]
    return found if len(found) == len(tensors) and len({_type_of(each.node) for each in found}) == 1 else None


def _attributes(node: ir.Node) -> dict[str, Any]:
    return {name: each.value for name, each in node.attributes.items()}


def _write(
    op: Builder, node: ir.Node, op_type: str, inputs: list[Any], y: _Integers | None, **extra: Any
) -> None:
    """An operator of onnxruntime's in the node's place, under its name."""
    op.graph.opset_imports[_MICROSOFT] = 1
    old = node.outputs[0] if y is None else y.levels
    new = ir.node(op_type, inputs, _attributes(node) | extra, domain=_MICROSOFT)
    new.outputs[0].name, new.outputs[0].type = op.names.fresh(f"{node.name}/{op_type}:0"), old.type
    op.graph.append(new)
    _take_over(op, node, old, new.outputs[0])


def _take_over(op: Builder, node: ir.Node, old: ir.Value, new: ir.Value, heir: ir.Node | None = None) -> None:
    heir = heir or new.producer()
    assert heir is not None
    heir.name, node.name = node.name, op.names.fresh(f"{node.name}/float")
    if not old.is_graph_output():
        old.name, new.name = new.name, old.name
    replace_value(op, old, new)


def _operands_of_layer(
    node: ir.Node, weight_axis: int
) -> tuple[_Integers, _Integers, ir.Value | None] | None:
    x, weight = (_Integers.behind(node.inputs[index]) for index in (0, 1))
    given = optional_input(node, BIAS)
    bias = _Integers.behind(given, (ir.DataType.INT32,))
    if x is None or weight is None or not x.per_tensor or not weight.has_axis(weight_axis):
        return None
    if _type_of(x.node) == ir.DataType.INT8 != _type_of(weight.node):
        return None
    if given is not None and (bias is None or not _is_product(bias, x, weight)):
        return None
    return x, weight, None if bias is None else bias.levels


def _is_product(bias: _Integers, x: _Integers, weight: _Integers) -> bool:
    own, of_x, of_weight = (constant_of(each.grid[0]) for each in (bias, x, weight))
    return not (own is None or of_x is None or of_weight is None) and np.allclose(
        own, of_x * of_weight, 1e-5, 0
    )


def _conv(op: Builder, node: ir.Node) -> None:
    if operands := _operands_of_layer(node, weight_axis=0):
        x, weight, bias = operands
        if both := _alike(x, _Integers.after(node.outputs[0])):
            levels = op.QLinearConv(*x.operands, *weight.operands, *both[1].grid, bias, **_attributes(node))
            _take_over(op, node, both[1].levels, levels)


def _gemm(op: Builder, node: ir.Node) -> None:
    operands = _operands_of_layer(node, weight_axis=0 if attribute(node, "transB") else 1)
    if operands and attribute(node, "beta", 1.0) == attribute(node, "alpha", 1.0) == 1.0:
        x, weight, bias = operands
        both = _alike(x, _Integers.after(node.outputs[0]))
        inputs = [*x.operands, *weight.operands, *([bias, *both[1].grid] if both else [bias] if bias else [])]
        _write(op, node, "QGemm", inputs, both[1] if both else None, beta=None)


def _matmul(op: Builder, node: ir.Node) -> None:
    if not (operands := _operands_of_layer(node, weight_axis=len(input_of(node, 1).shape or ()) - 1)):
        return
    x, weight, _ = operands
    if both := _alike(x, _Integers.after(node.outputs[0])):
        _take_over(op, node, both[1].levels, op.QLinearMatMul(*x.operands, *weight.operands, *both[1].grid))
    else:
        _write(
            op,
            node,
            "MatMulIntegerToFloat",
            [x.levels, weight.levels, x.grid[0], weight.grid[0], x.grid[1], weight.grid[1]],
            None,
        )


def _elementwise(op: Builder, node: ir.Node) -> None:
    if tensors := _alike(*map(_Integers.behind, data_inputs(node)), _Integers.after(node.outputs[0])):
        *inputs, y = tensors
        operands = [operand for x in inputs for operand in x.operands]
        ordered = [*y.grid, *operands] if is_op(node, "Concat") else [*operands, *y.grid]
        _write(op, node, f"QLinear{node.op_type}", ordered, y)


def _move(op: Builder, node: ir.Node) -> None:
    used = [y for y in node.outputs if y.uses() or y.is_graph_output()]
    tensors = _alike(_Integers.behind(node.inputs[0]), *map(_Integers.after, used))
    if tensors is None or is_op(node, *_FLOAT_MOVES) or any(each.grid != tensors[0].grid for each in tensors):
        return
    node.replace_input_with(0, tensors[0].levels)
    for y, each in zip(used, tensors[1:], strict=True):
        y.dtype = _type_of(each.node) or ir.DataType.UINT8
        replace_value(op, each.levels, y)


_RULES: dict[str, Callable[[Builder, ir.Node], None]] = {"Conv": _conv, "Gemm": _gemm, "MatMul": _matmul}
_RULES |= dict.fromkeys(
    ("Add", "Mul", "Concat", "LeakyRelu", "Sigmoid", "AveragePool", "GlobalAveragePool"), _elementwise
)


def to_qoperator(model: ir.Model) -> None:
    """Convert a QDQ model in place."""
    op = Builder(model.graph)
    for node in list(model.graph):
        if rule := _move if only_moves_values(node) else None if node.domain else _RULES.get(node.op_type):
            with op.scope(node.name or ""):
                rule(op, node)
    prune(model.graph)
    model.graph.sort()
