"""Integers of 4 bits for runtimes that cannot cast int4: two in each uint8, which a Gather looks up at load."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.editing import prune, replace_value
from rewrites.values import Array, array_of, attribute, constant_of, input_of, is_op

NIBBLE_TYPES = (ir.DataType.INT4, ir.DataType.UINT4)


def _pairs_of(dtype: type[np.integer]) -> Array:
    """For each byte, the two numbers that it holds."""
    codes = np.arange(256)
    return (np.stack([codes & 15, codes >> 4], axis=1) - (8 if dtype is np.int8 else 0)).astype(dtype)


def pack_pairs(codes: Array) -> Array:
    """Pack numbers from 0 to 15 along the last axis, with the first of each two in the low bits."""
    return np.asarray(codes[..., 0::2] | codes[..., 1::2] << 4, np.uint8)


def as_bytes(op: Builder, stored: ir.Value) -> ir.Value:
    """Compute the int8 or uint8 form of an int4 or uint4 initializer, from one that is as small."""
    is_signed = array_of(stored).dtype == ml_dtypes.int4
    dtype = np.int8 if is_signed else np.uint8
    levels: Array = array_of(stored).astype(dtype)
    if levels.size % 2:
        return op.initializer(f"{stored.name}/bytes", levels)
    packed = op.initializer(
        f"{stored.name}/pairs", pack_pairs((levels.ravel() + 8 * is_signed).astype(np.uint8))
    )
    pairs = op.Gather(op.constant(_pairs_of(dtype)), op.Cast(packed, to=ir.DataType.INT32))
    return op.Reshape(pairs, list(levels.shape))


class UnpackNibblesPass(ir.passes.InPlacePass):
    """Store what `as_bytes` computes, so that those weights are found like any others."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        found = [(node, levels) for node in model.graph if (levels := _unpacked(node)) is not None]
        if found:
            op = Builder(model.graph)
            for reshape, levels in found:
                replace_value(
                    op, reshape.outputs[0], op.initializer(f"{reshape.outputs[0].name}/bytes", levels)
                )
            prune(model.graph)
        return ir.passes.PassResult(model, bool(found))


def _unpacked(reshape: ir.Node) -> Array | None:
    gather = input_of(reshape, 0).producer() if is_op(reshape, "Reshape") else None
    cast = input_of(gather, 1).producer() if gather is not None and is_op(gather, "Gather") else None
    if gather is None or cast is None or not is_op(cast, "Cast") or attribute(gather, "axis", 0):
        return None
    table, packed, shape = (constant_of(x) for x in (gather.inputs[0], cast.inputs[0], reshape.inputs[1]))
    if table is None or packed is None or shape is None or not shape.all():
        return None
    is_ours = table.shape == (256, 2) and table.dtype.kind in "iu" and packed.dtype == np.uint8
    return table[packed].reshape(shape) if is_ours else None
