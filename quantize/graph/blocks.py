"""A matrix with a range for each block of its inputs. Standard nodes make each block a channel of a quantizer."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from quantize.graph.quantizer import Quantizer
from rewrites.builder import Builder
from rewrites.topology import only_reader
from rewrites.values import Array, array_of, input_of

# Node metadata of the quantizer: the axis of the matrix that holds the output channels.
_MARK = "onnx_qat.blocks"


def split_into_blocks(op: Builder, weight: ir.Value, channel_axis: int, size: int) -> ir.Value:
    """A row for each block. Zeros fill up each channel's last one."""
    missing = -array_of(weight).shape[1 - channel_axis] % size
    rows = op.Transpose(weight, perm=[1, 0]) if channel_axis else weight
    rows = op.Reshape(op.Pad(rows, [0, 0, 0, missing]) if missing else rows, [-1, size])
    rows.shape = ir.Shape([array_of(weight).shape[channel_axis] * _count(weight, channel_axis, size), size])
    return rows


def join_blocks(op: Builder, quantizer: Quantizer, weight: ir.Value, channel_axis: int) -> ir.Value:
    """The quantizer's output in the weight's shape."""
    quantizer.node.metadata_props[_MARK] = str(channel_axis)
    channels, inputs = array_of(weight).shape[:: -1 if channel_axis else 1]
    assert quantizer.x.shape is not None
    rows = op.Reshape(quantizer.y, [channels, -1])
    rows = op.Slice(rows, [0], [inputs], [1]) if inputs % quantizer.x.shape.numpy()[1] else rows
    return op.Transpose(rows, perm=[1, 0]) if channel_axis else rows


def _count(weight: ir.Value, channel_axis: int, size: int) -> int:
    return math.ceil(int(array_of(weight).shape[1 - channel_axis]) / size)


@dataclass(frozen=True)
class Blocks:
    """A view of what `split_into_blocks` and `join_blocks` put around a quantizer."""

    weight: ir.Value
    joined: ir.Value
    channel_axis: int
    size: int

    @classmethod
    def of(cls, quantizer: Quantizer) -> Self | None:
        if _MARK not in quantizer.node.metadata_props:
            return None
        channel_axis, weight, joined = int(quantizer.node.metadata_props[_MARK]), quantizer.x, quantizer.y
        reshape = weight.producer()
        assert reshape is not None
        shape = ir.convenience.get_const_tensor(input_of(reshape, 1))
        assert shape is not None
        while (node := weight.producer()) is not None:
            # Each step of the split has its reverse in the join.
            reverse = only_reader(joined)
            assert reverse is not None
            weight, joined = input_of(node, 0), reverse.outputs[0]
        return cls(weight, joined, channel_axis, int(shape.numpy()[1]))

    def rows(self, matrix: Array) -> Array:
        """What `split_into_blocks` makes of an array in the weight's shape."""
        channels = matrix.T if self.channel_axis else matrix
        return np.pad(channels, [(0, 0), (0, -channels.shape[1] % self.size)]).reshape(-1, self.size)

    def matrix(self, rows: Array) -> Array:
        """The reverse of `rows`."""
        channels, inputs = array_of(self.weight).shape[:: -1 if self.channel_axis else 1]
        matrix = rows.reshape(channels, -1)[:, :inputs]
        return np.ascontiguousarray(matrix.T if self.channel_axis else matrix)

    def table(self, by_block: Array) -> Array:
        """A number for each block, laid out as the weight is."""
        table = by_block.reshape(array_of(self.weight).shape[self.channel_axis], -1)
        return np.ascontiguousarray(table.T if self.channel_axis else table)
