"""The rules that swap a layer for a kernel on channels-last images. They decline what no kernel covers."""

from collections.abc import Sequence

import onnx_ir as ir

from quantize.runtime.cpu.channels_last import RANKS, Rules, native, nhwc_of, nhwc_rank, to_first, to_last
from rewrites.autodiff.shapes import known_dims
from rewrites.autodiff.windows import Window, with_explicit_pads
from rewrites.builder import DOMAIN, Builder
from rewrites.values import attribute, input_of, optional_input, static_shape

# The kernel runs a product for each group and vectorizes it over the filters, so it needs at least this many.
_FEWEST_FILTERS_IN_A_GROUP = 4

Results = Sequence[ir.Value] | None


def _convolution_window(node: ir.Node, w: ir.Value) -> Window | None:
    shape, group = static_shape(w), attribute(node, "group", 1)
    if w.dtype != ir.DataType.FLOAT or shape is None or len(shape) not in RANKS or 0 in shape:
        return None
    if group > 1 and shape[:2] != (group, 1) and shape[0] < group * _FEWEST_FILTERS_IN_A_GROUP:
        return None
    window = with_explicit_pads(Window.of(node, w), node, input_of(node, 0))
    return window if window is not None and min(window.pads) >= 0 else None


def _convolution(op: Builder, node: ir.Node, window: Window, *inputs: ir.Value | None) -> ir.Value:
    group = attribute(node, "group", 1)
    return native(op, f"ChannelsLast{node.op_type}", *inputs, group=group, **window.attributes())


def conv_or_input_gradient(op: Builder, node: ir.Node) -> Results:
    """The rule for Conv and ConvGradInput, which both take images, the weight and a vector."""
    images, w = input_of(node, 0), input_of(node, 1)
    if (window := _convolution_window(node, w)) is None:
        return None
    rank = window.rank + 2
    nhwc = _convolution(op, node, window, to_last(op, images, rank), w, optional_input(node, 2))
    return [to_first(op, nhwc, node.outputs[0], rank)]


def weight_gradient(op: Builder, node: ir.Node) -> Results:
    if (window := _convolution_window(node, node.outputs[0])) is None:
        return None
    x, dy = (to_last(op, input_of(node, index), window.rank + 2) for index in (0, 1))
    return [_convolution(op, node, window, x, dy)]


def max_pool_window(node: ir.Node) -> Window | None:
    """The window of a MaxPool that the kernels cover."""
    x, plain = input_of(node, 0), Window.of(node)
    window = with_explicit_pads(plain, node, x)
    if window is None or x.dtype != ir.DataType.FLOAT or len(node.outputs) > 1:
        return None
    per_axis = list(zip(window.kernel_shape, window.strides, strict=True))
    # With gaps between the windows, onnxruntime may shift them by a negative pad.
    shifted = window is not plain and any(length < stride for length, stride in per_axis)
    fits = all(0 <= pad < length for pad, length in zip(window.pads, window.kernel_shape * 2, strict=True))
    if shifted or not fits or window.rank + 2 not in RANKS or max(window.dilations) > 1:
        return None
    if not attribute(node, "ceil_mode"):
        return window
    if attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return None
    # ceil_mode allows one window more, as long as that starts within the input.
    ends = zip(per_axis, window.pads[window.rank :], strict=True)
    after = [min(pad + stride - 1, length - 1) for (length, stride), pad in ends]
    return Window(window.kernel_shape, window.strides, window.dilations, window.pads[: window.rank] + after)


def max_pool(op: Builder, node: ir.Node) -> Results:
    nhwc = nhwc_of(node.inputs[0])
    if nhwc is None or (window := max_pool_window(node)) is None:
        return None
    y = native(op, "ChannelsLastMaxPool", nhwc, **window.attributes())
    return [to_first(op, y, node.outputs[0], window.rank + 2)]


def batch_normalization(op: Builder, node: ir.Node) -> Results:
    """Lower a batch normalization with stored statistics to a scale and a shift."""
    x, gamma, beta, mean, variance = (input_of(node, index) for index in range(5))
    rank, is_float = nhwc_rank(x), all(each.dtype == ir.DataType.FLOAT for each in (x, gamma, mean))
    if rank is None or not is_float or len(node.outputs) > 1 or attribute(node, "training_mode"):
        return None
    scale = op.Div(gamma, op.Sqrt(op.Add(variance, attribute(node, "epsilon", 1e-5))))
    y = native(op, "ScaleAndShift", nhwc_of(x), scale, op.Sub(beta, op.Mul(mean, scale)))
    return [to_first(op, y, node.outputs[0], rank)]


def per_channel_arithmetic(op: Builder, node: ir.Node) -> Results:
    """Lower an Add, Sub or Mul by one number per channel, which onnxruntime would run a pixel at a time."""
    x, other = input_of(node, 0), input_of(node, 1)
    if node.op_type != "Sub" and nhwc_of(x) is None:
        x, other = other, x
    rank, channels, shape = nhwc_rank(x), known_dims(x, 1, 2), static_shape(other)
    if rank is None or channels is None or shape is None or other.dtype != ir.DataType.FLOAT:
        return None
    if [1] * (rank - len(shape)) + list(shape) != [1, *channels] + [1] * (rank - 2):
        return None
    vector = op.Reshape(op.Neg(other) if node.op_type == "Sub" else other, [-1])
    scale_and_shift = [vector] if node.op_type == "Mul" else [None, vector]
    y = native(op, "ScaleAndShift", nhwc_of(x), *scale_and_shift)
    return [to_first(op, y, node.outputs[0], rank)]


LAYER_RULES: Rules = {
    ("", "Conv"): conv_or_input_gradient,
    (DOMAIN, "ConvGradInput"): conv_or_input_gradient,
    (DOMAIN, "ConvGradWeight"): weight_gradient,
    ("", "MaxPool"): max_pool,
    ("", "BatchNormalization"): batch_normalization,
}
