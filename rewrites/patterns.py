"""Finds functions that an exporter spelled out in several operators: Gelu, and normalizations over the last axis."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.polynomial import Polynomial

from rewrites.layers import is_learned
from rewrites.topology import only_reader
from rewrites.values import attribute, constant_of, input_of, is_op, optional_input, rank_of

_GELU_ARGUMENTS = {
    "Erf": Polynomial([0, math.sqrt(0.5)]),
    "Tanh": Polynomial([0, 1, 0, 0.044715]) * math.sqrt(2 / math.pi),
}
_HALF_OF_X = Polynomial([0, 0.5])
# No spelling of those polynomials has more nodes in a row.
_DEEPEST_POLYNOMIAL = 6


@dataclass(frozen=True)
class GeluMatch:
    """y = x * (1 + f(p(x))) / 2, where f is Erf or Tanh and p a polynomial."""

    x: ir.Value
    y: ir.Value


def match_gelu(function: ir.Node, variables: Collection[str] = ()) -> GeluMatch | None:
    """The Gelu that this Erf or Tanh is part of. The initializers named in `variables` are no constants."""
    addition = only_reader(function.outputs[0])
    if addition is None or not is_op(addition, "Add"):
        return None
    if _scalar(_other_input(addition, function.outputs[0]), variables) != 1:
        return None
    argument = input_of(function, 0)
    for x in _terms_behind(argument, _DEEPEST_POLYNOMIAL):
        if x.dtype != ir.DataType.FLOAT:
            continue
        if not _is_close(_polynomial(argument, x, variables), _GELU_ARGUMENTS[function.op_type]):
            continue
        y, factor = addition.outputs[0], Polynomial([1])
        while (product := only_reader(y)) is not None and is_op(product, "Mul"):
            if (other := _polynomial(_other_input(product, y), x, variables)) is None:
                break
            y, factor = product.outputs[0], factor * other
            if _is_close(factor, _HALF_OF_X):
                return GeluMatch(x, y)
    return None


def _other_input(node: ir.Node, value: ir.Value) -> ir.Value:
    return input_of(node, int(node.inputs[0] is value))


def _scalar(value: ir.Value, variables: Collection[str] = ()) -> float | None:
    constant = None if value.name in variables else constant_of(value)
    return float(constant) if constant is not None and constant.shape == () else None


def _terms_behind(value: ir.Value, depth: int) -> list[ir.Value]:
    """The computed values that arithmetic makes this one from, with the nearest first."""
    node = value.producer()
    if node is None or not depth or not is_op(node, "Add", "Div", "Mul", "Pow"):
        return []
    operands = [x for x in node.inputs if x is not None and constant_of(x) is None]
    return list(dict.fromkeys([*operands, *(each for x in operands for each in _terms_behind(x, depth - 1))]))


def _polynomial(
    value: ir.Value, x: ir.Value, variables: Collection[str], depth: int = _DEEPEST_POLYNOMIAL
) -> Polynomial | None:
    """The value as a polynomial in x, if it is one."""
    if value is x:
        return Polynomial([0, 1])
    if (number := _scalar(value, variables)) is not None:
        return Polynomial([number])
    node = value.producer()
    if node is None or not depth or not is_op(node, "Add", "Div", "Mul", "Pow"):
        return None
    a, b = (_polynomial(input_of(node, index), x, variables, depth - 1) for index in (0, 1))
    if a is None or b is None:
        return None
    if is_op(node, "Add", "Mul"):
        return a + b if is_op(node, "Add") else a * b
    number = float(b.coef[0]) if b.degree() == 0 else 0.0
    if is_op(node, "Div"):
        return a / number if number else None
    return a ** int(number) if number in (2, 3) else None


def _is_close(found: Polynomial | None, wanted: Polynomial) -> bool:
    return (
        found is not None
        and found.degree() == wanted.degree()
        and np.allclose(found.coef, wanted.coef, rtol=1e-6, atol=0)
    )


@dataclass(frozen=True)
class NormalizationMatch:
    """y = d / sqrt(mean(d * d) + epsilon) * scale + bias, where d is x, less its mean if `is_centred`."""

    x: ir.Value
    y: ir.Value
    is_centred: bool
    epsilon: float
    scale: ir.Value
    bias: ir.Value | None


def match_normalization(root: ir.Node) -> NormalizationMatch | None:
    """The normalization that this Sqrt is part of."""
    addition = input_of(root, 0).producer()
    if addition is None or not is_op(addition, "Add"):
        return None
    variance, constant = sorted((input_of(addition, 0), input_of(addition, 1)), key=ir.Value.is_initializer)
    epsilon, squares = _scalar(constant), _averaged(variance)
    d = None if squares is None else _squared(squares)
    y = None if d is None else _divided(d, root.outputs[0])
    scaled = None if y is None else _with_vector(y, "Mul")
    if epsilon is None or d is None or d.dtype != ir.DataType.FLOAT or scaled is None:
        return None
    (y, scale), bias, difference = scaled, None, d.producer()
    if difference is None or not is_op(difference, "Sub"):
        return NormalizationMatch(d, y, False, epsilon, scale, None)
    x = input_of(difference, 0)
    if _averaged(input_of(difference, 1)) is not x:
        return NormalizationMatch(d, y, False, epsilon, scale, None)
    y, bias = _with_vector(y, "Add") or (y, None)
    return NormalizationMatch(x, y, True, epsilon, scale, bias)


def _averaged(value: ir.Value) -> ir.Value | None:
    """x, if the value is its mean over the last axis."""
    node = value.producer()
    if node is None or not is_op(node, "ReduceMean") or not attribute(node, "keepdims", 1):
        return None
    x, given = input_of(node, 0), constant_of(optional_input(node, 1))
    axes = list(attribute(node, "axes", ()) if given is None else given)
    return x if axes in ([-1], [(rank_of(x) or 0) - 1]) else None


def _squared(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    if node is None or not is_op(node, "Mul", "Pow"):
        return None
    a, b = input_of(node, 0), input_of(node, 1)
    return a if (a is b if is_op(node, "Mul") else _scalar(b) == 2) else None


def _divided(d: ir.Value, divisor: ir.Value) -> ir.Value | None:
    """The quotient of the two, which may be a product with the reciprocal."""
    node = only_reader(divisor)
    if node is None or not is_op(node, "Div", "Reciprocal") or node.inputs[-1] is not divisor:
        return None
    if node.inputs[0] is d:
        return node.outputs[0]
    product = only_reader(node.outputs[0])
    is_reciprocal = is_op(node, "Reciprocal") or _scalar(input_of(node, 0)) == 1
    if is_reciprocal and product is not None and is_op(product, "Mul") and d in product.inputs:
        return product.outputs[0]
    return None


def _with_vector(value: ir.Value, op_type: str) -> tuple[ir.Value, ir.Value] | None:
    """The result and the stored vector of the operator that alone reads the value."""
    node = only_reader(value)
    if node is None or not is_op(node, op_type):
        return None
    vector = _other_input(node, value)
    is_vector = is_learned(vector) and rank_of(vector) == 1 and vector.shape != [1]
    return (node.outputs[0], vector) if is_vector else None
