"""GroupQueryAttention: causal attention in which several query heads share one head of keys and values."""

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.fused.heads import join_heads, positions_of, rotate, scaled_scores, split_heads
from rewrites.fused.registry import UnsupportedFormError, definition, inputs_of, size_of
from rewrites.values import attribute, input_of


@definition("GroupQueryAttention")
def group_query_attention(op: Builder, node: ir.Node) -> list[ir.Value]:
    *_, past_key, past_value, _, _, cos, sin, given_positions, score_bias, sinks = inputs_of(node, 12)
    if attribute(node, "sliding_window_cache") or not attribute(node, "causal", 1):
        raise UnsupportedFormError("only causal attention with a plain cache has a definition")
    query, key, value = _with_heads(op, node)
    total = op.Reshape(op.Cast(input_of(node, 6), to=ir.DataType.INT64), op.constant([]))
    # Each sample has its own number of earlier tokens. A first prompt has none, and its padding comes last.
    lengths = op.Reshape(op.Add(op.Cast(input_of(node, 5), to=ir.DataType.INT64), 1), [-1, 1])
    earlier = op.Max(op.Sub(lengths, size_of(op, query, 2)), 0)
    positions = op.Add(earlier, positions_of(op, query))
    if attribute(node, "do_rotary") and cos is not None and sin is not None:
        turns = positions if given_positions is None else given_positions
        interleaved = bool(attribute(node, "rotary_interleaved"))
        query, key = (rotate(op, each, turns, (cos, sin), interleaved) for each in (query, key))
    key, value = (
        _cached(op, past, new, earlier, total) for past, new in ((past_key, key), (past_value, value))
    )
    group = attribute(node, "num_heads") // attribute(node, "kv_num_heads")
    owners = [head // group for head in range(attribute(node, "num_heads"))]
    keys, values = (
        op.Gather(op.Slice(each, [0], op.Reshape(total, [1]), [2]), owners, axis=1) for each in (key, value)
    )
    scores = scaled_scores(op, query, keys, attribute(node, "scale"))
    if cap := attribute(node, "softcap"):
        scores = op.Mul(op.Tanh(op.Div(scores, cap)), cap)
    if score_bias is not None:
        scores = op.Add(scores, score_bias)
    distances = op.Sub(op.Unsqueeze(positions, [1, 3]), positions_of(op, keys))
    hidden = op.Or(
        op.Less(distances, 0), op.GreaterOrEqual(positions_of(op, keys), op.Unsqueeze(lengths, [2, 3]))
    )
    if (window := attribute(node, "local_window_size", -1)) >= 0:
        hidden = op.Or(hidden, op.GreaterOrEqual(distances, window))
    scores = op.Where(hidden, float(np.finfo(np.float32).min), scores)
    if sinks is None and attribute(node, "smooth_softmax") == 1:
        sinks = op.constant([0.0])
    return [join_heads(op, op.MatMul(_softmax(op, scores, sinks), values)), key, value]


def _with_heads(op: Builder, node: ir.Node) -> list[ir.Value]:
    counts = [attribute(node, name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    if node.inputs[1] is not None:
        return [split_heads(op, input_of(node, index), count) for index, count in enumerate(counts)]
    packed = split_heads(op, input_of(node, 0), sum(counts))
    return list(op.node("Split", packed, counts, outputs=3, axis=1).outputs)


def _cached(
    op: Builder, past: ir.Value | None, new: ir.Value, earlier: ir.Value, total: ir.Value
) -> ir.Value:
    """The cache with each sample's new rows right after its `earlier` ones, and zeros after those."""
    if past is None:
        return new
    stored = size_of(op, past, 2)
    places = op.Range(0, op.Max(total, stored), 1)
    offsets = op.Sub(places, earlier)
    is_filled = op.Less(offsets, size_of(op, new, 2))
    sources = op.Where(op.And(op.GreaterOrEqual(offsets, 0), is_filled), op.Add(offsets, stored), places)
    shape = op.Shape(new)
    spread = op.Concat([1], op.Gather(shape, [1]), [1], op.Gather(shape, [3]), axis=0)
    indices = op.Expand(op.Unsqueeze(op.Where(is_filled, sources, 0), [1, 3]), spread)
    rows = op.GatherElements(op.Concat(past, new, axis=2), indices, axis=2)
    return op.Where(op.Unsqueeze(is_filled, [1, 3]), rows, 0.0)


def _softmax(op: Builder, scores: ir.Value, sinks: ir.Value | None) -> ir.Value:
    """A sink is one more score for each head, whose share of the attention goes nowhere."""
    if sinks is None:
        return op.Softmax(scores, axis=-1)
    column = op.Expand(
        op.Reshape(sinks, [-1, 1, 1]), op.Concat(op.Slice(op.Shape(scores), [0], [3]), [1], axis=0)
    )
    return op.Slice(op.Softmax(op.Concat(scores, column, axis=3), axis=-1), [0], [-1], [3])
