"""Random operators as functions of the model's first input, so that two models can draw the same noise.

onnxruntime's generators advance with every run, and no run can set them.
"""

import functools
import zlib

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.values import Array, attribute, constant_of, input_of, is_op, name_of, optional_input

RANDOM_OPS = (
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Dropout", "Multinomial"),
)
# Noise is read from a table of this many numbers. It is a prime, so that every stride visits them all.
_TABLE_SIZE = 16381
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def is_random(node: ir.Node) -> bool:
    if is_op(node, "Dropout"):
        mode = optional_input(node, 2)
        return mode is not None and constant_of(mode) != np.False_
    return is_op(node, *RANDOM_OPS)


def key_of(op: Builder, x: ir.Value) -> ir.Value:
    """A number that follows from the tensor's contents. Sums of integers are the same in any order."""
    levels = op.Cast(op.Clip(op.Mul(op.Cast(x, to=_FLOAT), 1021.0), -1e7, 1e7), to=_INT64)
    return op.Mod(op.reduce("ReduceSum", levels), _TABLE_SIZE * (_TABLE_SIZE - 1))


@functools.cache
def _table(is_normal: bool) -> Array:
    rng = np.random.default_rng(0)
    return (
        rng.standard_normal(_TABLE_SIZE) if is_normal else rng.uniform(1e-6, 1 - 1e-6, _TABLE_SIZE)
    ).astype(np.float32)


def repeatable(op: Builder, node: ir.Node, key: ir.Value) -> list[ir.Value]:
    """What a random node computes, with noise that depends only on the key and on the name of its output."""
    own = op.Add(key, zlib.crc32(name_of(node.outputs[0]).encode()))

    def draw(shape: ir.Value, is_normal: bool = False) -> ir.Value:
        stride = op.Add(op.Mod(own, _TABLE_SIZE - 1), 1)
        places = op.Add(op.Mul(op.Range(0, op.reduce("ReduceProd", shape), 1), stride), own)
        return op.Reshape(op.Gather(_table(is_normal), op.Mod(places, _TABLE_SIZE)), shape)

    if is_op(node, "Bernoulli"):
        chances = op.Cast(input_of(node, 0), to=_FLOAT)
        results = [op.Less(draw(op.Shape(chances)), chances)]
    elif is_op(node, "Dropout"):
        x, given = op.Cast(input_of(node, 0), to=_FLOAT), optional_input(node, 1) or op.constant(0.5)
        ratio = op.Where(input_of(node, 2), op.Cast(given, to=_FLOAT), 0.0)
        kept = op.GreaterOrEqual(draw(op.Shape(x)), ratio)
        results = [op.Where(kept, op.Div(x, op.Sub(1.0, ratio)), 0.0), kept]
    elif is_op(node, "Multinomial"):
        # The largest logit after adding Gumbel noise is a sample of the softmax.
        logits = op.Unsqueeze(op.Cast(input_of(node, 0), to=_FLOAT), [1])
        uniform = draw(op.Mul(op.Shape(logits), [1, attribute(node, "sample_size", 1), 1]))
        results = [op.ArgMax(op.Sub(logits, op.Log(op.Neg(op.Log(uniform)))), axis=2, keepdims=0)]
    else:
        shape = op.Shape(input_of(node, 0)) if node.inputs else op.constant(attribute(node, "shape"))
        if is_normal := node.op_type.startswith("RandomNormal"):
            offset, scale = attribute(node, "mean", 0.0), attribute(node, "scale", 1.0)
        else:
            offset = attribute(node, "low", 0.0)
            scale = attribute(node, "high", 1.0) - offset
        results = [op.Add(op.Mul(draw(shape, is_normal), scale), offset)]
    return [op.Cast(y, to=like.dtype or _FLOAT) for y, like in zip(results, node.outputs, strict=False)]
