"""Gathers and scatters."""

import math

import numpy as np
import onnx_ir as ir

from rewrites.autodiff.engine import GradientBuilder, Gradients, gradient
from rewrites.autodiff.operands import (
    attributes_of,
    masked,
    operands,
)
from rewrites.autodiff.shapes import (
    add_at,
    dims,
    dims_after,
    filled,
    positions_in,
    scatter_add,
)
from rewrites.builder import Builder
from rewrites.values import (
    Array,
    attribute,
    constant_of,
    input_of,
)


@gradient("Gather")
def gather(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """Each slice of x gets the sum of dy over the indices that name it."""
    x, indices = operands(node)
    axis, given = attribute(node, "axis", 0), constant_of(indices)
    if given is not None and axis >= 0 and (count := _repeats(given)) > 1:
        # A sum is much faster than a scatter, which then has only one term for each run.
        split = op.Concat(dims(op, x, 0, axis), [len(given) // count, count], dims_after(op, x, axis), axis=0)
        dy = op.reduce("ReduceSum", op.Reshape(dy, split, allowzero=True), [axis + 1])
        indices = op.constant(given[::count])
    return [add_slices(op, dy, indices, axis, like=x)]


def _repeats(indices: Array) -> int:
    """How often a vector names each slice in a row, as grouped attention names its heads. Else 1."""
    if indices.ndim != 1 or not indices.size:
        return 1
    return math.gcd(len(indices), *(np.flatnonzero(np.diff(indices)) + 1).tolist())


def add_slices(op: Builder, slices: ir.Value, indices: ir.Value, axis: int, like: ir.Value) -> ir.Value:
    """The transpose of `Gather(like, indices, axis)`."""
    indices, after = op.Reshape(indices, [-1]), dims_after(op, like, axis)
    shape = op.Concat(dims(op, like, 0, axis), op.shape(indices), after, axis=0)
    column = op.Reshape(indices, op.Concat([-1], filled(op, after, 1), axis=0))
    terms = op.Reshape(slices, shape, allowzero=True)
    return scatter_add(op, op.zeros_like(like), op.Expand(column, shape), terms, axis)


@gradient("GatherElements")
def gather_elements(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """Each element of x gets the sum of dy over the indices that name it."""
    x, indices = operands(node)
    return [scatter_add(op, op.zeros_like(x), indices, dy, attribute(node, "axis", 0))]


@gradient("GatherND", "Compress")
def gather_anywhere(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """The same selection from a tensor of positions tells where each element of dy belongs."""
    x, selector = operands(node)
    (positions,) = op.node(node.op_type, positions_in(op, x), selector, **attributes_of(node)).outputs
    return [add_at(op, dy, positions, like=x)]


@gradient("TopK")
def top_k(op: GradientBuilder, node: ir.Node, dy: ir.Value, *_: ir.Value | None) -> Gradients:
    """The chosen elements get dy."""
    zeros = op.zeros_like(input_of(node, 0))
    return [op.ScatterElements(zeros, node.outputs[1], dy, axis=attribute(node, "axis", -1))]


@gradient("ScatterElements", "ScatterND")
def scatter(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """Each element of y is a reduction over one element of the data and the updates that name it.

    A sum hands dy to all of them, an extremum shares it among the winners, and a product weighs it by the
    other factors. With no reduction the update gets it all.
    """
    (data, indices, updates), (y,) = operands(node), node.outputs
    axis, reduction = attribute(node, "axis"), attribute(node, "reduction", "none")

    def take(source: ir.Value) -> ir.Value:
        return op.node(node.op_type.replace("Scatter", "Gather"), source, indices, axis=axis).outputs[0]

    def put(target: ir.Value, terms: ir.Value, how: str) -> ir.Value:
        return op.node(node.op_type, target, indices, terms, axis=axis, reduction=how).outputs[0]

    if reduction == "none":
        return put(dy, op.zeros_like(updates), "none"), None, take(dy)
    if reduction == "add":
        return dy, None, take(dy)
    if reduction == "mul":
        is_zero = op.Equal(updates, 0.0)
        nonzero, count = op.Where(is_zero, 1.0, updates), op.cast(is_zero, like=dy)
        no_other_zero = op.Equal(take(put(op.zeros_like(data), count, "add")), count)
        others = masked(op, op.Div(take(put(data, nonzero, "mul")), nonzero), no_other_zero)
        return put(dy, updates, "mul"), None, op.Mul(take(dy), others)
    data_wins, update_wins = op.cast(op.Equal(data, y), like=dy), op.cast(op.Equal(updates, take(y)), like=dy)
    share = op.Div(dy, op.Max(put(data_wins, update_wins, "add"), 1.0))
    return op.Mul(share, data_wins), None, op.Mul(take(share), update_wins)
