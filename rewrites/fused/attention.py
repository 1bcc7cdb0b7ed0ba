"""Attention, MultiHeadAttention and RotaryEmbedding."""

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.fused.heads import join_heads, positions_of, rotate, scaled_scores, split_heads
from rewrites.fused.registry import (
    MICROSOFT,
    UnsupportedFormError,
    definition,
    inputs_of,
    known_rank,
    plus,
    size_of,
)
from rewrites.values import attribute, input_of, static_shape

_MASK_VALUE = -10000.0
_SHARED_ATTRIBUTES = ("num_heads", "scale", "mask_filter_value", "unidirectional")


def _mask_from_ends(op: Builder, bounds: ir.Value, x: ir.Value, length: ir.Value) -> ir.Value:
    """A mask of [batch, keys], from a vector with each sample's end and, if it is twice as long, its start."""
    batch, bounds = op.Gather(op.Shape(x), [0]), op.Cast(bounds, to=ir.DataType.INT64)
    filled = op.Concat(bounds, op.Mul(bounds, 0), axis=0)
    ends, starts = op.Slice(filled, [0], batch), op.Slice(filled, batch, op.Mul(batch, 2))
    places = op.Range(0, length, 1)
    real = op.And(
        op.Less(places, op.Unsqueeze(ends, [1])), op.GreaterOrEqual(places, op.Unsqueeze(starts, [1]))
    )
    return op.Cast(real, to=ir.DataType.INT32)


def _width_of(weight: ir.Value) -> int:
    if (shape := static_shape(weight)) is None:
        raise UnsupportedFormError("the shape of its weight is unknown")
    return shape[1]


@definition("Attention")
def attention(op: Builder, node: ir.Node) -> list[ir.Value]:
    """One product makes the queries, keys and values for a MultiHeadAttention."""
    x = input_of(node, 0)
    _, weight, bias, mask, past, score_bias = inputs_of(node, 6)
    if attribute(node, "do_rotary"):
        raise UnsupportedFormError("do_rotary has no definition")
    projected = plus(op, op.MatMul(x, weight), bias)
    sizes = attribute(node, "qkv_hidden_sizes") or [_width_of(input_of(node, 1)) // 3] * 3
    operands = op.node("Split", projected, list(sizes), outputs=3, axis=2).outputs
    length = size_of(op, x, 1) if past is None else op.Add(size_of(op, x, 1), size_of(op, past, 3))
    if mask is not None and known_rank(mask) == 1:
        mask = _mask_from_ends(op, mask, x, length)
    pasts = [] if past is None else [op.Gather(past, index) for index in (0, 1)]
    y, *presents = op.foreign(
        MICROSOFT,
        "MultiHeadAttention",
        *(*operands, None, mask, score_bias, *pasts),
        outputs=3 if pasts or len(node.outputs) > 1 else 1,
        **{name: attribute(node, name) for name in _SHARED_ATTRIBUTES},
    ).outputs
    return [y, op.Concat(*(op.Unsqueeze(each, [0]) for each in presents), axis=0)] if presents else [y]


@definition("MultiHeadAttention")
def multi_head_attention(op: Builder, node: ir.Node) -> list[ir.Value]:
    query, key, value, bias, mask, score_bias, past_key, past_value = inputs_of(node, 8)
    if query is None or key is None or value is None:
        raise UnsupportedFormError("packed keys and values have no definition")
    heads, has_heads = attribute(node, "num_heads"), known_rank(key) == 4
    if bias is not None:
        width = op.Gather(op.Shape(query), [2])
        query = op.Add(query, op.Slice(bias, [0], width))
        # Keys and values that come with their heads are those of an earlier run, and have their biases.
        if not has_heads:
            key = op.Add(key, op.Slice(bias, width, op.Mul(width, 2)))
            value = op.Add(value, op.Slice(bias, op.Mul(width, 2), op.Shape(bias)))
    query = split_heads(op, query, heads)
    if not has_heads:
        key, value = split_heads(op, key, heads), split_heads(op, value, heads)
    if past_key is not None:
        key, value = op.Concat(past_key, key, axis=2), op.Concat(past_value, value, axis=2)
    scores = plus(op, scaled_scores(op, query, key, attribute(node, "scale")), score_bias)
    if mask is not None:
        rank = known_rank(mask)
        mask = _mask_from_ends(op, mask, query, size_of(op, key, 2)) if rank == 1 else mask
        real = op.Unsqueeze(op.Greater(mask, 0), [1] if rank == 3 else [1, 2])
        scores = op.Add(scores, op.Where(real, 0.0, attribute(node, "mask_filter_value", _MASK_VALUE)))
    if attribute(node, "unidirectional"):
        own = plus(op, positions_of(op, query), None if past_key is None else size_of(op, past_key, 2))
        ahead = op.Greater(positions_of(op, key), op.Unsqueeze(own, [1]))
        scores = op.Where(ahead, float(np.finfo(np.float32).min), scores)
    return [join_heads(op, op.MatMul(op.Softmax(scores, axis=-1), value)), key, value]


@definition("RotaryEmbedding")
def rotary_embedding(op: Builder, node: ir.Node) -> list[ir.Value]:
    x, positions, cos, sin = (input_of(node, index) for index in range(4))
    has_heads = known_rank(x) == 4
    if has_heads:
        split = x
    elif heads := attribute(node, "num_heads"):
        split = split_heads(op, x, heads)
    else:
        shape = op.Concat([0, 0, -1], op.Mul(op.Gather(op.Shape(cos), [1]), 2), axis=0)
        split = op.Transpose(op.Reshape(x, shape), perm=[0, 2, 1, 3])
    if known_rank(positions) < 2:
        # A single number is the first position.
        positions = op.Add(op.Reshape(positions, [1, 1]), positions_of(op, split))
    y = rotate(op, split, positions, (cos, sin), bool(attribute(node, "interleaved")))
    return [y if has_heads else join_heads(op, y)]
