"""What the attention operators share. Tensors with heads are [batch, heads, positions, width]."""

import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.fused.registry import size_of

_END = 2**62


def split_heads(op: Builder, x: ir.Value, heads: int) -> ir.Value:
    return op.Transpose(op.Reshape(x, [0, 0, heads, -1]), perm=[0, 2, 1, 3])


def join_heads(op: Builder, x: ir.Value) -> ir.Value:
    return op.Reshape(op.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])


def positions_of(op: Builder, x: ir.Value) -> ir.Value:
    return op.Range(0, size_of(op, x, 2), 1)


def scaled_scores(op: Builder, query: ir.Value, key: ir.Value, scale: float | None) -> ir.Value:
    """A scale of 0 or None is 1 over the root of the width."""
    scores = op.MatMul(query, op.Transpose(key, perm=[0, 1, 3, 2]))
    if scale:
        return op.Mul(scores, scale)
    return op.Div(scores, op.Sqrt(op.Cast(size_of(op, query, 3), to=ir.DataType.FLOAT)))


def rotate(
    op: Builder, x: ir.Value, positions: ir.Value, tables: tuple[ir.Value, ir.Value], interleaved: bool
) -> ir.Value:
    """Turn pairs of channels by each position's angles. `tables` has their cosines and sines.

    `positions` is [batch or 1, positions]. Channels beyond twice the tables' width stay as they are.
    """
    cos, sin = (op.Unsqueeze(op.Gather(table, positions), [1]) for table in tables)
    half = op.Gather(op.Shape(tables[0]), [1])
    whole = op.Mul(half, 2)
    if interleaved:
        first, second = (op.Slice(x, [start], whole, [3], [2]) for start in (0, 1))
    else:
        first, second = op.Slice(x, [0], half, [3]), op.Slice(x, half, whole, [3])
    pair = op.Sub(op.Mul(first, cos), op.Mul(second, sin)), op.Add(op.Mul(second, cos), op.Mul(first, sin))
    stacked = op.Concat(
        *(op.Unsqueeze(each, [4 if interleaved else 3]) for each in pair), axis=4 if interleaved else 3
    )
    return op.Concat(op.Reshape(stacked, [0, 0, 0, -1]), op.Slice(x, whole, [_END], [3]), axis=3)
