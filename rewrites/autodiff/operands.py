"""Helpers that gradient rules share: a node's operands and attributes, and small elementwise idioms."""

from typing import Any

import numpy as np
import onnx_ir as ir

from rewrites.autodiff.engine import NoGradientError
from rewrites.builder import Builder
from rewrites.values import rank_of


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs of a node that leaves none out in the middle."""
    return [value for value in node.inputs if value is not None]


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: each.value for name, each in node.attributes.items()}


def required_rank(node: ir.Node, value: ir.Value) -> int:
    rank = rank_of(value)
    if rank is None:
        raise NoGradientError(node, f"the rank of '{value.name}' is unknown; declare its shape in the model")
    return rank


def masked(op: Builder, value: ir.Value, keep: ir.Value) -> ir.Value:
    """A finite value where `keep` holds, and zero elsewhere. onnxruntime's Where is several times slower."""
    return op.Mul(value, op.cast(keep, like=value))


def divisor(op: Builder, value: ir.Value, usable: ir.Value | None = None) -> ir.Value:
    """The value, but infinite where it is zero or not `usable`, so that quotients are zero there.

    A branch that a Where did not take gets a zero gradient, which 0 / 0 would turn into NaN.
    """
    if usable is None:
        return op.Where(op.Equal(value, 0.0), np.inf, value)
    return op.Where(usable, value, np.inf)


def positive_divisor(op: Builder, value: ir.Value) -> ir.Value:
    """A `divisor` that also treats negative numbers and NaN as unusable."""
    return divisor(op, value, usable=op.Greater(value, 0.0))


def without_overflow(op: Builder, value: ir.Value) -> ir.Value:
    """The value with the largest finite number in place of infinity, so that zero times it is zero."""
    return op.Min(value, float((value.dtype or ir.DataType.FLOAT).max))
