"""ConvGradInput and ConvGradWeight, the two transposes of y = Conv(x, w), and their function bodies.

    ConvGradInput(dy, w, size) -> dx        size: the spatial dimensions of x, as an int64 vector
    ConvGradWeight(x, dy) -> dw

Both always carry Conv's `kernel_shape`, `strides`, `dilations`, `pads` and `group`, and never `auto_pad`.
`depthwise` is 1 if each group is known to have one channel in and one out. It only picks the faster body.
"""

import dataclasses
import math
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from rewrites.autodiff.shapes import dim, dims
from rewrites.autodiff.windows import Window
from rewrites.bodies import body
from rewrites.builder import Builder
from rewrites.values import attribute, input_of

_PAST_THE_START = np.iinfo(np.int64).min


@dataclasses.dataclass(frozen=True)
class Convolution:
    """One set of attributes, from which it emits any of the three operators."""

    window: Window
    group: int = 1
    depthwise: bool = False

    @classmethod
    def of(cls, node: ir.Node) -> Self:
        """The attributes of a ConvGradInput or ConvGradWeight node."""
        return cls(Window.of(node), attribute(node, "group"), bool(attribute(node, "depthwise")))

    def forward(self, op: Builder, x: ir.Value, w: ir.Value) -> ir.Value:
        return op.Conv(x, w, group=self.group, **self.window.attributes())

    def grad_input(
        self, op: Builder, dy: ir.Value, w: ir.Value, like: ir.Value, size: ir.Value | None = None
    ) -> ir.Value:
        size = size or dims(op, like, 2)
        return op.custom("ConvGradInput", dy, w, size, like=[like], **self._attributes()).outputs[0]

    def grad_weight(self, op: Builder, x: ir.Value, dy: ir.Value, like: ir.Value) -> ir.Value:
        return op.custom("ConvGradWeight", x, dy, like=[like], **self._attributes()).outputs[0]

    def _attributes(self) -> dict[str, Any]:
        return {**self.window.attributes(), "group": self.group, "depthwise": self.depthwise}


@body("ConvGradInput")
def conv_grad_input(op: Builder, node: ir.Node) -> list[ir.Value]:
    dy, w, size = (input_of(node, index) for index in range(3))
    conv = Convolution.of(node)
    window = conv.window
    opposite_pads = [span - 1 - pad for span, pad in zip(window.spans * 2, window.pads, strict=True)]
    if not window.is_strided and min(opposite_pads) >= 0:
        mirrored = dataclasses.replace(conv, window=dataclasses.replace(window, pads=opposite_pads))
        return [mirrored.forward(op, dy, _mirror(op, conv, w))]
    # Up to stride - 1 rows at the end lie in no window. Make room for that many, then cut off the excess.
    room = [stride - 1 for stride in window.strides]
    dx = op.ConvTranspose(dy, w, group=conv.group, output_padding=room, **window.attributes())
    return [op.Slice(dx, [0] * window.rank, size, _spatial_axes(window))]


def _mirror(op: Builder, conv: Convolution, w: ir.Value) -> ir.Value:
    """The weight with each kernel reversed, and with the inputs and outputs of each group swapped."""
    taps, axes = math.prod(conv.window.kernel_shape), _spatial_axes(conv.window)
    if conv.group == 1 or conv.depthwise:
        starts, ends = [-1] * len(axes), [_PAST_THE_START] * len(axes)
        flipped = w if taps == 1 else op.Slice(w, starts, ends, axes, starts)
        return flipped if conv.depthwise else op.Transpose(flipped, perm=[1, 0, *axes])
    grouped = op.Reshape(w, op.Concat([conv.group, -1], dim(op, w, 1), [taps], axis=0))
    swapped = op.Transpose(op.Slice(grouped, [-1], [_PAST_THE_START], [3], [-1]), perm=[0, 2, 1, 3])
    return op.Reshape(swapped, op.Concat([-1], dim(op, swapped, 2), conv.window.kernel_shape, axis=0))


@body("ConvGradWeight")
def conv_grad_weight(op: Builder, node: ir.Node) -> list[ir.Value]:
    x, dy = input_of(node, 0), input_of(node, 1)
    conv = Convolution.of(node)
    window = conv.window
    if conv.depthwise:
        return [_depthwise_grad_weight(op, window, x, dy)]
    rows = _channel_rows(op, dy, conv.group)
    is_pointwise = max(window.kernel_shape) == 1 and not window.is_strided and not any(window.pads)
    if is_pointwise and conv.group == 1:
        axes = _spatial_axes(window)
        pixels = op.Flatten(op.Transpose(x, perm=[0, *axes, 1]), axis=-1)
        dw = op.MatMul(op.Flatten(op.Transpose(dy, perm=[1, 0, *axes])), pixels)
    elif is_pointwise:
        dw = op.MatMul(rows, op.Transpose(_channel_rows(op, x, conv.group), perm=[0, 2, 1]))
    else:
        taps_first = op.MatMul(rows, _patches(op, conv, x, dims(op, dy, 2)))
        split = op.Reshape(taps_first, [0, 0, math.prod(window.kernel_shape), -1])
        dw = op.Transpose(split, perm=[0, 1, 3, 2])
    return [op.Reshape(dw, op.Concat(dim(op, dy, 1), [-1, *window.kernel_shape], axis=0))]


def _channel_rows(op: Builder, x: ir.Value, group: int) -> ir.Value:
    """x as [group, channels of the group, samples * positions]."""
    channels_first = op.Transpose(op.Reshape(x, [0, 0, -1]), perm=[1, 0, 2])
    return op.Reshape(channels_first, op.Concat([group], op.Div(dim(op, x, 1), group), [-1], axis=0))


def _patches(op: Builder, conv: Convolution, x: ir.Value, output_size: ir.Value) -> ir.Value:
    """What each window sees, as [group, samples * windows, taps * channels of the group].

    Channels are moved last, so that Gather copies runs of them rather than single numbers.
    """
    window = conv.window
    channels = op.Div(dim(op, x, 1), conv.group)
    if conv.group > 1:
        grouped = op.Reshape(x, [0, conv.group, -1])
        stacked = op.Concat([-1], channels, dims(op, x, 2), axis=0)
        x = op.Reshape(op.Transpose(grouped, perm=[1, 0, 2]), stacked)
    x = _padded_channels_last(op, window, x)
    pixels = op.Reshape(x, op.Concat([0, -1], channels, axis=0))
    patches = op.Gather(pixels, tap_positions(op, window, dims(op, x, 1, -1), output_size), axis=1)
    width = op.Mul(channels, math.prod(window.kernel_shape))
    return op.Reshape(patches, op.Concat([conv.group, -1], width, axis=0))


def tap_positions(op: Builder, window: Window, padded_size: ir.Value, output_size: ir.Value) -> ir.Value:
    """The row-major position that each tap of each window reads, shaped as output_size + kernel_shape."""
    positions = op.constant(0)
    for axis in range(window.rank):
        starts = op.Mul(op.Range(0, op.Gather(output_size, axis), 1), window.strides[axis])
        taps = op.constant(np.arange(window.kernel_shape[axis], dtype=np.int64) * window.dilations[axis])
        coordinates = op.Add(
            op.along_axis(starts, axis, 2 * window.rank), op.along_axis(taps, axis, window.rank)
        )
        positions = op.Add(op.Mul(positions, op.Gather(padded_size, axis)), coordinates)
    return positions


def _depthwise_grad_weight(op: Builder, window: Window, x: ir.Value, dy: ir.Value) -> ir.Value:
    """Each tap is the sum of dy times a shifted x. A matrix product per channel would be one row wide."""
    reach = op.Add(op.Mul(op.Sub(dims(op, dy, 2), 1), window.strides), 1)
    x, dy = _padded_channels_last(op, window, x), _padded_channels_last(op, window.unpadded(), dy)
    axes = list(range(1, 1 + window.rank))
    taps = []
    for tap in np.ndindex(*window.kernel_shape):
        start = [index * dilation for index, dilation in zip(tap, window.dilations, strict=True)]
        seen = op.Slice(x, start, op.Add(reach, start), axes, window.strides)
        taps.append(op.reduce("ReduceSum", op.Mul(seen, dy), [0, *axes]))
    return op.Reshape(
        op.Concat(*(op.Unsqueeze(tap, [1]) for tap in taps), axis=1), [-1, 1, *window.kernel_shape]
    )


def _padded_channels_last(op: Builder, window: Window, x: ir.Value) -> ir.Value:
    x = op.Transpose(x, perm=[0, *_spatial_axes(window), 1])
    before, after = window.pads[: window.rank], window.pads[window.rank :]
    return op.Pad(x, [0, *before, 0, 0, *after, 0]) if any(window.pads) else x


def _spatial_axes(window: Window) -> list[int]:
    return list(range(2, 2 + window.rank))
