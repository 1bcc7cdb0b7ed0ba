"""Block-wise granularity: a matrix with a range for each block of its inputs.

Standard nodes around a per-channel quantizer make each block one of its channels:

    weight -> [Transpose] -> [Pad] -> Reshape -> quantizer -> Reshape -> [Slice] -> [Transpose] -> joined
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.topology import only_reader
from rewrites.values import Array, array_of, constant_of, input_of, is_op, producer_of

# Node metadata of the quantizer: the axis of the matrix that holds the output channels.
_MARK = "onnx_qat.blocks"


def split_into_blocks(op: Builder, weight: ir.Value, channel_axis: int, size: int) -> ir.Value:
    """Reshape the weight to one row for each block. Each channel's last block is padded with zeros."""
    channels, inputs = _channels_and_inputs(weight, channel_axis)
    missing = -inputs % size
    rows = op.Transpose(weight, perm=[1, 0]) if channel_axis else weight
    if missing:
        rows = op.Pad(rows, [0, 0, 0, missing])
    rows = op.Reshape(rows, [-1, size])
    rows.shape = ir.Shape([channels * (inputs + missing) // size, size])
    return rows


def join_blocks(op: Builder, quantizer: ir.Node, weight: ir.Value, channel_axis: int, size: int) -> None:
    """Bring the quantizer's output back to the weight's shape."""
    quantizer.metadata_props[_MARK] = str(channel_axis)
    channels, inputs = _channels_and_inputs(weight, channel_axis)
    rows = op.Reshape(quantizer.outputs[0], [channels, -1])
    if inputs % size:
        rows = op.Slice(rows, [0], [inputs], [1])
    if channel_axis:
        op.Transpose(rows, perm=[1, 0])


def _channels_and_inputs(weight: ir.Value, channel_axis: int) -> tuple[int, int]:
    shape = array_of(weight).shape
    return shape[channel_axis], shape[1 - channel_axis]


def has_blocks(quantizer: ir.Node) -> bool:
    return _MARK in quantizer.metadata_props


@dataclass(frozen=True)
class Blocks:
    """A view of the nodes around a block-wise quantizer, as `Quantizer.blocks` returns it."""

    # The weight is an initializer, or is computed from one by a live batch normalization.
    weight: ir.Value
    joined: ir.Value
    channel_axis: int
    size: int
    channels: int
    inputs: int

    @classmethod
    def around(cls, quantizer: ir.Node, count: int) -> Self:
        """Find the nodes around a quantizer that `has_blocks` and has `count` ranges."""
        channel_axis = int(quantizer.metadata_props[_MARK])
        first, last = producer_of(input_of(quantizer, 0)), _reader(quantizer.outputs[0])
        size, channels = _constant(first, 1)[1], _constant(last, 1)[0]
        inputs = count // channels * size
        if is_op(input_of(first, 0).producer(), "Pad"):
            first, last = producer_of(input_of(first, 0)), _reader(last.outputs[0])
            (inputs,) = _constant(last, 2)
        if channel_axis:
            first, last = producer_of(input_of(first, 0)), _reader(last.outputs[0])
        return cls(input_of(first, 0), last.outputs[0], channel_axis, size, channels, inputs)

    def rows(self, matrix: Array) -> Array:
        """What `split_into_blocks` makes of an array in the weight's shape."""
        channels = matrix.T if self.channel_axis else matrix
        return np.pad(channels, [(0, 0), (0, -self.inputs % self.size)]).reshape(-1, self.size)

    def matrix(self, rows: Array) -> Array:
        """The reverse of `rows`."""
        matrix = rows.reshape(self.channels, -1)[:, : self.inputs]
        return np.ascontiguousarray(matrix.T if self.channel_axis else matrix)

    def table(self, by_block: Array) -> Array:
        """Arrange one number for each block as a matrix whose axes are in the weight's order."""
        table = by_block.reshape(self.channels, -1)
        return np.ascontiguousarray(table.T if self.channel_axis else table)


def _reader(value: ir.Value) -> ir.Node:
    node = only_reader(value)
    assert node is not None
    return node


def _constant(node: ir.Node, index: int) -> list[int]:
    array = constant_of(node.inputs[index])
    assert array is not None
    return list(map(int, array))
