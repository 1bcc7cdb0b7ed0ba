"""The rules by which the standard operators between two layers work on channels-last images too."""

import onnx_ir as ir

from quantize.runtime.cpu.channels_last import (
    RANKS,
    Rules,
    copy_node,
    first_order,
    last_order,
    native,
    nhwc_of,
    nhwc_rank,
    to_first,
    to_last,
)
from quantize.runtime.cpu.native_layers import Results, per_channel_arithmetic
from rewrites.builder import Builder
from rewrites.values import attribute, constant_of, input_of, optional_input, rank_of, static_shape

_ELEMENTWISE = """
    Abs And Cast Clip Div Elu Equal Erf Exp Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity LeakyRelu
    Less LessOrEqual Max Min Mish Neg Not Or PRelu Pow Reciprocal Relu Sigmoid Softplus Sqrt Sum Tanh Where
"""


def elementwise(op: Builder, node: ir.Node) -> Results:
    rank = nhwc_rank(*node.inputs)
    ranks = [0 if x is None or static_shape(x) == (1,) else rank_of(x) for x in node.inputs]
    if rank is None or any(each is None or each > rank for each in ranks):
        return None
    inputs = []
    for x, own_rank in zip(node.inputs, ranks, strict=True):
        if x is not None and own_rank:
            if own_rank < rank:
                x = op.Unsqueeze(x, list(range(rank - own_rank)))
            x = to_last(op, x, rank)
        inputs.append(x)
    return [to_first(op, copy_node(op, node, inputs).outputs[0], node.outputs[0], rank)]


def arithmetic(op: Builder, node: ir.Node) -> Results:
    return per_channel_arithmetic(op, node) or elementwise(op, node)


def concat(op: Builder, node: ir.Node) -> Results:
    if (rank := nhwc_rank(*node.inputs)) is None:
        return None
    parts = [to_last(op, x, rank) for x in node.inputs if x is not None]
    y = op.Concat(*parts, axis=first_order(rank)[attribute(node, "axis")])
    return [to_first(op, y, node.outputs[0], rank)]


def slice_(op: Builder, node: ir.Node) -> Results:
    rank, axes = nhwc_rank(node.inputs[0]), constant_of(optional_input(node, 3))
    if rank is None or axes is None:
        return None
    moved = op.constant([first_order(rank)[axis] for axis in axes.tolist()], like=node.inputs[3])
    y = op.Slice(nhwc_of(node.inputs[0]), *node.inputs[1:3], moved, optional_input(node, 4))
    return [to_first(op, y, node.outputs[0], rank)]


def expand(op: Builder, node: ir.Node) -> Results:
    rank, shape = nhwc_rank(node.inputs[0]), input_of(node, 1)
    if rank is None or static_shape(shape) != (rank,):
        return None
    y = op.Expand(nhwc_of(node.inputs[0]), op.Gather(shape, last_order(rank)))
    return [to_first(op, y, node.outputs[0], rank)]


def shape(op: Builder, node: ir.Node) -> Results:
    if (rank := nhwc_rank(node.inputs[0])) is None:
        return None
    axes = first_order(rank)[attribute(node, "start") : attribute(node, "end")]
    return [op.Gather(op.Shape(nhwc_of(node.inputs[0])), axes)] if axes else None


def layout_independent(op: Builder, node: ir.Node) -> Results:
    nhwc = nhwc_of(node.inputs[0])
    return None if nhwc is None else copy_node(op, node, [nhwc, *node.inputs[1:]]).outputs


def transpose(op: Builder, node: ir.Node) -> Results:
    x, order = input_of(node, 0), list(attribute(node, "perm", ()))
    if len(order) not in RANKS:
        return None
    if (nhwc := nhwc_of(x)) is not None:
        return [nhwc] if order == last_order(len(order)) else None
    # An image that is fed with its channels last can stay so.
    if x.is_graph_input() and order == first_order(len(order)):
        return [to_first(op, op.Identity(x), node.outputs[0], len(order))]
    return None


def global_average_pool(op: Builder, node: ir.Node) -> Results:
    nhwc, rank = nhwc_of(node.inputs[0]), nhwc_rank(node.inputs[0])
    if nhwc is None or rank is None:
        return None
    y = op.reduce("ReduceMean", nhwc, range(1, rank - 1), keepdims=True)
    return [to_first(op, y, node.outputs[0], rank)]


def reduction(op: Builder, node: ir.Node) -> Results:
    """Reductions over all axes but the last, such as the gradient of a bias, get a kernel in either layout."""
    x, keeps = input_of(node, 0), attribute(node, "keepdims", 1)
    nhwc, rank, given = nhwc_of(x), rank_of(x), constant_of(optional_input(node, 1))
    axes = attribute(node, "axes") if given is None else given.tolist()
    if axes is None and len(node.inputs) == 1 and not keeps and not attribute(node, "noop_with_empty_axes"):
        return layout_independent(op, node)
    if not rank or not axes:
        return None
    axes = sorted(axis % rank if nhwc is None else first_order(rank)[axis] for axis in axes)
    if x.dtype == ir.DataType.FLOAT and axes == list(range(rank - 1)):
        y = native(op, "ReduceRows", nhwc or x, reduction=node.op_type.removeprefix("Reduce"))
        y = op.Unsqueeze(y, axes) if keeps else y
    # Without the other spatial axes, those that remain are in the same order in both layouts.
    elif nhwc is not None and (keeps or rank - 1 in axes or set(axes) >= set(range(1, rank - 1))):
        y = op.reduce(node.op_type, nhwc, axes, keepdims=keeps)
    else:
        return None
    return [to_first(op, y, node.outputs[0], rank) if keeps and nhwc is not None else y]


FOLLOWING_RULES: Rules = {
    **{("", op_type): elementwise for op_type in _ELEMENTWISE.split()},
    **{("", op_type): arithmetic for op_type in ("Add", "Sub", "Mul")},
    **{("", f"Reduce{kind}"): reduction for kind in ("Sum", "SumSquare", "Mean", "Min", "Max")},
    ("", "Concat"): concat,
    ("", "Expand"): expand,
    ("", "GlobalAveragePool"): global_average_pool,
    ("", "Shape"): shape,
    ("", "Size"): layout_independent,
    ("", "Slice"): slice_,
    ("", "Transpose"): transpose,
}
