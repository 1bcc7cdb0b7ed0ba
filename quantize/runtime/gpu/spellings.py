"""Other spellings for the operators that a GPU's provider would hand to the CPU, or run in more kernels than needed."""

import functools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import onnx_ir as ir

from rewrites.autodiff.convolution_ops import Convolution, tap_positions
from rewrites.autodiff.shapes import dims
from rewrites.builder import Builder
from rewrites.topology import only_reader
from rewrites.values import attribute, constant_of, input_of, is_op, optional_input

# It gets the names of the variables too, and returns None to leave the node as it is.
Spelling = Callable[[Builder, ir.Node, Collection[str]], Sequence[ir.Value] | None]

_FLOAT = ir.DataType.FLOAT
# A float32 of this size has no digits after the point, so adding it rounds to the nearest integer, ties to even.
_ROUNDER = 1.5 * 2**23
# WebGPU grants a shader eight buffers.
_MOST_PARTS = 7


def _histogram(op: Builder, node: ir.Node) -> list[ir.Value]:
    """Count all but the zeros, as our kernel does."""
    x, (low, high, bins) = (
        op.Reshape(input_of(node, 0), [-1]),
        (attribute(node, a) for a in ("min", "max", "bins")),
    )
    places = op.Clip(op.Floor(op.Mul(op.Sub(x, low), bins / ((high - low) or 1))), 0.0, bins - 1.0)
    ones = op.Where(op.Equal(x, 0.0), 0.0, op.constant(1.0))
    counts = op.ScatterElements(
        np.zeros(bins, np.float32), op.Cast(places, to=ir.DataType.INT32), ones, reduction="add"
    )
    return [op.Cast(counts, to=ir.DataType.INT64)]


def _depthwise_weight_gradient(op: Builder, node: ir.Node) -> list[ir.Value] | None:
    """One row of dy times the windows, for each sample and channel. The body has four nodes for each tap."""
    conv, (x, dy) = Convolution.of(node), (input_of(node, index) for index in (0, 1))
    if not conv.depthwise:
        return None
    window, taps = conv.window, math.prod(conv.window.kernel_shape)
    before, after = window.pads[: window.rank], window.pads[window.rank :]
    x = op.Pad(x, [0, 0, *before, 0, 0, *after]) if any(window.pads) else x
    places = op.Reshape(tap_positions(op, window, dims(op, x, 2), dims(op, dy, 2)), [-1, taps])
    windows = op.Gather(op.Reshape(x, [0, 0, -1]), places, axis=2)
    sums = op.reduce("ReduceSum", op.MatMul(op.Reshape(dy, [0, 0, 1, -1]), windows), [0])
    return [op.Reshape(sums, [-1, 1, *window.kernel_shape])]


def _is_fixed_number(value: ir.Value | None, variables: Collection[str]) -> bool:
    constant = None if value is None or value.name in variables else constant_of(value)
    return constant is not None and constant.shape == ()


def _clamp(op: Builder, node: ir.Node, variables: Collection[str]) -> list[ir.Value] | None:
    """Max(Min(x, high), low) is one Clip, if the bounds are in order."""
    inner = input_of(node, 0).producer()
    if inner is None or not is_op(inner, "Min") or only_reader(inner.outputs[0]) is not node:
        return None
    bounds = [*node.inputs[1:], *inner.inputs[1:]]
    if len(bounds) != 2 or not all(_is_fixed_number(each, variables) for each in bounds):
        return None
    low, high = (np.asarray(constant_of(each)) for each in bounds)
    return [op.Clip(inner.inputs[0], *bounds)] if low <= high and low.dtype == np.float32 else None


def _masked(op: Builder, node: ir.Node, _: Collection[str]) -> list[ir.Value] | None:
    """x * Cast(condition) is one Where."""
    x, cast = input_of(node, 0), input_of(node, 1).producer()
    if cast is None or not is_op(cast, "Cast") or x.dtype != _FLOAT or not only_reader(cast.outputs[0]):
        return None
    return [op.Where(cast.inputs[0], x, 0.0)] if input_of(cast, 0).dtype == ir.DataType.BOOL else None


def _quotient(op: Builder, node: ir.Node, variables: Collection[str]) -> list[ir.Value] | None:
    """x * a / b has one factor if both are numbers, and none in the gradient of a bias, where both are its scale."""
    product, divisor = input_of(node, 0).producer(), input_of(node, 1)
    if product is None or not is_op(product, "Mul") or divisor.dtype != _FLOAT:
        return None
    x, factor = input_of(product, 0), input_of(product, 1)
    if _is_fixed_number(factor, variables) and _is_fixed_number(divisor, variables):
        return [op.Mul(x, np.asarray(constant_of(factor)) / constant_of(divisor))]
    return [x] if factor is divisor and x.shape is not None and x.shape == node.outputs[0].shape else None


def _difference(op: Builder, node: ir.Node, _: Collection[str]) -> list[ir.Value] | None:
    """x + Neg(y) is one Sub."""
    negation = input_of(node, 1).producer()
    return [op.Sub(node.inputs[0], negation.inputs[0])] if negation and is_op(negation, "Neg") else None


def _clip(op: Builder, node: ir.Node, variables: Collection[str]) -> list[ir.Value] | None:
    """WebGPU reads a Clip's bounds on the host."""
    x, low, high = (optional_input(node, index) for index in range(3))
    if x is None or all(each is None or _is_fixed_number(each, variables) for each in (low, high)):
        return None
    x = x if low is None else op.Max(x, low)
    return [x if high is None else op.Min(x, high)]


def _for_floats(spell: Callable[[Builder, ir.Node, ir.Value], ir.Value]) -> Spelling:
    def spelling(op: Builder, node: ir.Node, _: Collection[str]) -> list[ir.Value] | None:
        x = input_of(node, 0)
        return [spell(op, node, x)] if x.dtype in (_FLOAT, None) else None

    return spelling


def _sum(op: Builder, node: ir.Node, _: ir.Value) -> ir.Value:
    return op.Identity(functools.reduce(op.Add, filter(None, node.inputs)))


def _log_softmax(op: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    axes = [attribute(node, "axis", -1)]
    shifted = op.Sub(x, op.reduce("ReduceMax", x, axes, keepdims=True))
    return op.Sub(shifted, op.Log(op.reduce("ReduceSum", op.Exp(shifted), axes, keepdims=True)))


def _sign(op: Builder, _: ir.Node, x: ir.Value) -> ir.Value:
    return op.Sub(op.Cast(op.Greater(x, 0.0), to=_FLOAT), op.Cast(op.Less(x, 0.0), to=_FLOAT))


def _either(op: Builder, node: ir.Node, _: Collection[str]) -> list[ir.Value]:
    return [op.Not(op.And(*map(op.Not, node.inputs)))]


def _without_doubles(op: Builder, node: ir.Node, _: Collection[str]) -> list[ir.Value] | None:
    """Cast(Pow(Cast(a), Cast(b))) in float32. WebGPU has no doubles."""
    power = input_of(node, 0).producer()
    if power is None or not is_op(power, "Pow") or power.outputs[0].dtype != ir.DataType.DOUBLE:
        return None
    casts = [input_of(power, index).producer() for index in (0, 1)]
    operands = (
        op.Cast(x, to=_FLOAT) if cast is None else cast.inputs[0]
        for x, cast in zip(power.inputs, casts, strict=True)
    )
    is_plain = attribute(node, "to") == _FLOAT and all(cast is None or is_op(cast, "Cast") for cast in casts)
    return [op.Pow(*operands)] if is_plain else None


def _size(op: Builder, node: ir.Node, _: Collection[str]) -> list[ir.Value]:
    """WebGPU has no Size, and the CPU's would fetch the whole tensor."""
    return [op.ReduceProd(op.Shape(node.inputs[0]), keepdims=False)]


def _split(op: Builder, node: ir.Node, _: Collection[str]) -> list[ir.Value] | None:
    axis = attribute(node, "axis", 0)
    sizes = [None if y.shape is None else y.shape[axis] for y in node.outputs]
    known = [size for size in sizes if isinstance(size, int)]
    if len(sizes) <= _MOST_PARTS or len(known) < len(sizes):
        return None
    ends = np.cumsum(known).tolist()
    return [
        op.Slice(node.inputs[0], [end - size], [end], [axis]) for size, end in zip(known, ends, strict=True)
    ]


def _evenly_padded(op: Builder, node: ir.Node, _: Collection[str]) -> list[ir.Value] | None:
    """cuDNN crops a ConvTranspose equally at both ends of an axis. A Slice takes off the rest."""
    before, after = np.split(np.array(attribute(node, "pads", ()), np.int64), 2)
    if np.array_equal(before, after) or "output_shape" in node.attributes:
        return None
    both = np.minimum(before, after)
    attributes = {name: each.value for name, each in node.attributes.items()} | {"pads": both.tolist() * 2}
    ends = np.where(after > both, both - after, np.iinfo(np.int64).max)
    axes = list(range(2, 2 + len(both)))
    return [
        op.Slice(op.ConvTranspose(*node.inputs, **attributes), (before - both).tolist(), ends.tolist(), axes)
    ]


FOR_OUR_DOMAIN = {"ConvGradWeight": _depthwise_weight_gradient, "Histogram": _histogram}
FOR_ANY_GPU: dict[str, Spelling] = {"Add": _difference, "Div": _quotient, "Max": _clamp, "Mul": _masked}
FOR_CUDA: dict[str, Spelling] = {"ConvTranspose": _evenly_padded}
FOR_WEBGPU: dict[str, Spelling] = {
    "Cast": _without_doubles,
    "Clip": _clip,
    "LogSoftmax": _for_floats(_log_softmax),
    "Or": _either,
    "Round": _for_floats(lambda op, _, x: op.Sub(op.Add(x, _ROUNDER), _ROUNDER)),
    "Sign": _for_floats(_sign),
    "Size": _size,
    "Split": _split,
    "Sum": _for_floats(_sum),
}
