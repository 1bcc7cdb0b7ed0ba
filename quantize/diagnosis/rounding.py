"""Repeats a file's rounding of activations inside a copy of the float model."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from quantize.diagnosis.matching import Chain
from quantize.diagnosis.rescaling import Rescaling
from quantize.diagnosis.stored_tensors import SMALLEST_ROW, ActivationRounding
from quantize.graph.qdq import float_format
from rewrites.builder import Builder
from rewrites.values import Array

Shapes = Mapping[ir.Value, tuple[int, ...]]


def factor_before(
    rounding: ActivationRounding, tensor: ir.Value, shape: tuple[int, ...], rescaling: Rescaling
) -> Array:
    """Return the factor that turns the float tensor into the one that the file quantizes, but for its shift."""
    factor: Array = rescaling.of_tensor(tensor, shape) * (1 if rounding.factor is None else rounding.factor)
    return np.asarray(factor, np.float32)


def round_in_turn(
    op: Builder, x: ir.Value, tensor: ir.Value, chain: Chain, rescaling: Rescaling, shapes: Shapes
) -> ir.Value:
    """`x` is the copy of the float model's `tensor`."""
    y, shape = op.Cast(x, to=ir.DataType.FLOAT), shapes[tensor]
    for rounding in chain:
        factor = factor_before(rounding, tensor, shape, rescaling)
        if rounding.per_row:
            scaled = op.Mul(y, factor)
            largest = op.Max(op.reduce("ReduceMax", op.Abs(scaled), [-1], keepdims=True), SMALLEST_ROW)
            units = _rounded(op, op.Div(scaled, largest), rounding, np.ones((), np.float32), shape)
            y = op.Div(op.Mul(units, largest), factor)
        elif rounding.shift is not None:
            offset = rounding.shift / factor
            y = op.Sub(_rounded(op, op.Add(y, offset), rounding, factor, shape), offset)
        else:
            y = _rounded(op, y, rounding, factor, shape)
    return y if tensor.dtype is None else op.cast(y, like=tensor)


def _rounded(
    op: Builder, x: ir.Value, rounding: ActivationRounding, factor: Array, shape: tuple[int, ...]
) -> ir.Value:
    """Fake-quantize x with plain arithmetic, as the float model's opset may be too old for the quantized type."""
    if rounding.parameters is None:
        dynamic = op.node("DynamicQuantizeLinear", op.Mul(x, factor), outputs=3)
        return op.Div(op.DequantizeLinear(*dynamic.outputs), factor)
    scale, zero = rounding.parameters.against(shape)
    step = np.asarray(scale / factor)
    levels = op.Min(
        op.Max(op.Div(x, step), np.asarray(rounding.first - zero)), np.asarray(rounding.last - zero)
    )
    if not rounding.dtype.is_floating_point():
        return op.Mul(op.Round(levels), step)
    _, smallest, gap_after_one = float_format(rounding.dtype)
    size = op.Max(op.Abs(levels), smallest)
    gap = op.Mul(op.Pow(np.float32(2), op.Floor(op.Div(op.Log(size), float(np.log(2))))), gap_after_one)
    return op.Mul(op.Mul(op.Round(op.Div(levels, gap)), gap), step)
