"""The three pooling operators in standard operators, as kernels/core/max_pool.h has them in C++.

They gather each window's cells. ONNX's own MaxPool lacks most types, and onnxruntime's reports no valid
index for a window that holds only -inf.
"""

import onnx_ir as ir

from rewrites.argmax_pool import FORWARD, GRAD, GRAD_GRAD, SPATIAL_AXES, Pool
from rewrites.bodies import body
from rewrites.builder import Builder
from rewrites.guards import narrowed, require_shape, widened
from rewrites.values import input_of


class _Geometry:
    """The sizes of one node's input and windows. Each is a vector of length one."""

    def __init__(self, op: Builder, node: ir.Node) -> None:
        self._op, self.pool = op, Pool.of(node)
        shape = op.Shape(input_of(node, 0))
        self.shape = op.require(op.Equal(op.Size(shape), 4), shape, "the input must have 4 axes")
        self.sizes = [op.Gather(self.shape, [axis]) for axis in range(4)]
        self.images, self.height, self.width, self.channels = self.sizes
        self.image_size = op.Mul(op.Mul(self.height, self.width), self.channels)
        self._windows = {axis: self._windows_along(axis) for axis in SPATIAL_AXES}
        self.pooled_shape = op.Concat(self.images, *self._windows.values(), self.channels, axis=0)

    def count_to(self, size: ir.Value) -> ir.Value:
        return self._op.Range(0, self._op.Squeeze(size, [0]), 1)

    def image_starts(self) -> ir.Value:
        return self._op.along_axis(self._op.Mul(self.count_to(self.images), self.image_size), 0, 4)

    def cells_along(self, axis: int) -> ir.Value:
        """The cells' indices, as [windows, taps]. A window cut short by the edge repeats its last cell."""
        op, pool, size, windows = self._op, self.pool, self.sizes[axis], self._windows[axis]
        length, stride = pool.ksize[axis], pool.strides[axis]
        pad: ir.Value | int = pool.pads_along(axis)[0]
        if pool.padding == "SAME":
            pad = op.Div(op.Max(op.Sub(op.Add(op.Mul(windows, stride), length - stride), size), 0), 2)
        starts = op.Unsqueeze(op.Sub(op.Mul(self.count_to(windows), stride), pad), [1])
        taps = self.count_to(op.Max(op.Min(size, length), 1))
        return op.Min(op.Add(op.Max(starts, 0), taps), op.Sub(op.Min(op.Add(starts, length), size), 1))

    def positions_of(self, argmax: ir.Value) -> ir.Value:
        """The argmax as positions in the flattened input, but the run fails if any lies outside it."""
        op = self._op
        indices = op.Cast(require_shape(op, argmax, self.pooled_shape, "argmax"), to=ir.DataType.INT64)
        counts_batch = self.pool.include_batch_in_index
        limit = op.Mul(self.images, self.image_size) if counts_batch else self.image_size
        inside = op.And(op.GreaterOrEqual(indices, 0), op.Less(indices, limit))
        indices = op.require(inside, indices, "argmax is out of range")
        return indices if counts_batch else op.Add(indices, self.image_starts())

    def _windows_along(self, axis: int) -> ir.Value:
        op, size, stride = self._op, self.sizes[axis], self.pool.strides[axis]
        if self.pool.padding == "SAME":
            return op.Div(op.Add(size, stride - 1), stride)
        slack = op.Add(size, sum(self.pool.pads_along(axis)) - self.pool.ksize[axis])
        fits = op.And(op.GreaterOrEqual(slack, 0), op.Greater(size, 0))
        return op.Add(op.Div(op.require(fits, slack, "the window is larger than the input"), stride), 1)


def _reshaped(op: Builder, x: ir.Value, *sizes: ir.Value) -> ir.Value:
    return op.Reshape(x, op.Concat(*sizes, axis=0), allowzero=True)


@body(FORWARD)
def max_pool_with_argmax(op: Builder, node: ir.Node) -> list[ir.Value]:
    at, x = _Geometry(op, node), widened(op, input_of(node, 0))
    rows, columns = at.cells_along(1), at.cells_along(2)
    pixels = op.Add(op.Unsqueeze(op.Mul(rows, at.width), [1, 3]), op.Unsqueeze(columns, [1]))
    pixels = op.require(op.Equal(x, x), pixels, "the input holds NaN")
    taps = op.ReduceProd(op.Shape(pixels, start=2))
    pixels = _reshaped(op, pixels, op.Shape(pixels, end=2), taps)
    patches = op.Gather(_reshaped(op, x, at.images, op.Mul(at.height, at.width), at.channels), pixels, axis=1)
    winning_taps = _reshaped(op, op.ArgMax(patches, axis=3), at.pooled_shape)
    windows = op.Shape(pixels, end=2)
    first_taps = _reshaped(op, op.Mul(at.count_to(op.ReduceProd(windows)), taps), windows, op.constant([1]))
    winners = op.Gather(op.Reshape(pixels, [-1]), op.Add(first_taps, winning_taps))
    within_image = op.Add(op.Mul(winners, at.channels), at.count_to(at.channels))
    positions = op.Add(within_image, at.image_starts())
    y = op.Gather(op.Reshape(input_of(node, 0), [-1]), positions)
    return [y, positions if at.pool.include_batch_in_index else within_image]


@body(GRAD)
def max_pool_grad_with_argmax(op: Builder, node: ir.Node) -> list[ir.Value]:
    at, dy = _Geometry(op, node), input_of(node, 1)
    terms = op.Reshape(require_shape(op, widened(op, dy), at.pooled_shape, "grad"), [-1])
    positions = op.Reshape(at.positions_of(input_of(node, 2)), [-1])
    zeros = op.Expand(op.constant(0.0, like=terms), op.Mul(at.images, at.image_size))
    dx = op.ScatterElements(zeros, positions, terms, reduction="add")
    return [narrowed(op, _reshaped(op, dx, at.shape), like=dy)]


@body(GRAD_GRAD)
def max_pool_grad_grad_with_argmax(op: Builder, node: ir.Node) -> list[ir.Value]:
    at = _Geometry(op, node)
    ddx = require_shape(op, input_of(node, 1), at.shape, "grad")
    return [op.Gather(op.Reshape(ddx, [-1]), at.positions_of(input_of(node, 2)))]
