"""Layers with an activation or a transposition built in, and the activations themselves.

Each is spelled in the pattern that onnxruntime fuses again at load.
"""

import math
from typing import Any

import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.fused.registry import definition, inputs_of, known_rank, plus
from rewrites.values import attribute, input_of, optional_input


def _attributes_of_layer(node: ir.Node) -> dict[str, Any]:
    return {name: each.value for name, each in node.attributes.items() if not name.startswith("activation")}


@definition("FusedConv")
def fused_conv(op: Builder, node: ir.Node) -> list[ir.Value]:
    x, weight, bias, addend = inputs_of(node, 4)
    y = plus(op, op.Conv(x, weight, bias, **_attributes_of_layer(node)), addend)
    activation, parameters = attribute(node, "activation"), attribute(node, "activation_params", ())
    if activation == "Clip":
        return [op.Clip(y, *parameters)]
    named = dict(zip(("alpha", "beta"), parameters, strict=False))
    return [getattr(op, activation)(y, **named) if activation else y]


@definition("FusedGemm")
def fused_gemm(op: Builder, node: ir.Node) -> list[ir.Value]:
    y = op.Gemm(*node.inputs, **_attributes_of_layer(node))
    named = {name: attribute(node, f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    activation = attribute(node, "activation")
    return [getattr(op, activation)(y, **named) if activation else y]


@definition("FusedMatMul", "TransposeMatMul")
def fused_matmul(op: Builder, node: ir.Node) -> list[ir.Value]:
    def operand(index: int, letter: str) -> ir.Value:
        x = input_of(node, index)
        moves_batch, swaps = attribute(node, f"transBatch{letter}"), attribute(node, f"trans{letter}")
        if not (moves_batch or swaps) or known_rank(x) < 2:
            return x
        order = list(range(known_rank(x)))
        if moves_batch:
            order = [*order[1:-1], 0, order[-1]]
        return op.Transpose(x, perm=[*order[:-2], order[-1], order[-2]] if swaps else order)

    y, alpha = op.MatMul(operand(0, "A"), operand(1, "B")), attribute(node, "alpha", 1.0)
    return [y if alpha == 1 else op.Mul(y, alpha)]


@definition("Gelu", "BiasGelu")
def gelu(op: Builder, node: ir.Node) -> list[ir.Value]:
    x = plus(op, input_of(node, 0), optional_input(node, 1))
    return [op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0)), 0.5)]


@definition("FastGelu")
def fast_gelu(op: Builder, node: ir.Node) -> list[ir.Value]:
    x = plus(op, input_of(node, 0), optional_input(node, 1))
    inner = op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return [op.Mul(op.Mul(x, 0.5), op.Add(op.Tanh(inner), 1.0))]


@definition("QuickGelu")
def quick_gelu(op: Builder, node: ir.Node) -> list[ir.Value]:
    x, alpha = input_of(node, 0), attribute(node, "alpha", 1.702)
    return [op.Mul(x, op.Sigmoid(x if alpha == 1 else op.Mul(x, alpha)))]
