"""A quantizer's scale, zero point and levels, in the form that QuantizeLinear and DequantizeLinear take."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import ml_dtypes
import numpy as np
import onnx_ir as ir

from quantize.graph.bias import LARGEST_BIAS_LEVEL
from quantize.graph.dataflow import quantizer_behind
from quantize.graph.files import LOWEST_OPSET
from quantize.graph.quantizer import Imported, Quantizer, quantizers_in
from quantize.operators.grid import NUMPY, Grid
from quantize.planning.importing.scaled_weights import CAST_WEIGHT
from quantize.targets.saturation import can_saturate
from quantize.targets.target import Target
from rewrites.builder import Builder
from rewrites.layers import BIAS, MASK_MAGNITUDE
from rewrites.values import Array, array_of, constant_of, input_of, is_op, optional_input, static_shape

# Weights are rounded in slices of about this many elements, to bound the temporary arrays.
_SLICE = 1 << 22
_PACKED_BITS = 4
_INT8_TO_UINT8 = 128
# The first opset with float8, and the first with blocks and with integers of 4 and 16 bits.
_FLOAT8_OPSET, _WIDE_TYPES_OPSET = 19, 21


def opset_for(quantizer: Quantizer, target: Target) -> int:
    bits = quantizer.grid.num_bits
    packed = quantizer.is_weight and bits <= _PACKED_BITS and target.packs_weights
    if bits > 8 or packed or quantizer.blocks:
        return _WIDE_TYPES_OPSET
    return _FLOAT8_OPSET if quantizer.grid.is_float8 else LOWEST_OPSET


@dataclass(frozen=True)
class ExportParameters:
    grid: Grid
    axis: int | None
    low: Array
    high: Array
    # Whether the quantizer's kernel multiplies by the inverse scale, as some of TensorFlow's do, or divides.
    multiplies: bool
    imported: Imported
    # The file's levels and zero point exceed the grid's by this much.
    offset: int

    @classmethod
    def of(cls, quantizer: Quantizer) -> Self:
        """The quantizer's floor must have been folded to an initializer."""
        low, high = quantizer.stored_range()
        quantizer.grid.check_range(low, high, f"the range of '{quantizer.x.name}'")
        multiplies = quantizer.is_fixed or quantizer.axis is not None
        imported = quantizer.imported or Imported()
        parameters = cls(quantizer.grid, quantizer.axis, low, high, multiplies, imported, imported.offset)
        return parameters if quantizer.floor is None else parameters.at_least(array_of(quantizer.floor))

    def at_least(self, floor: Array) -> Self:
        return replace(self, low=np.minimum(self.low, -floor), high=np.maximum(self.high, floor))

    def as_uint8(self) -> Self:
        """Return int8 parameters shifted to uint8, which represent the same real values."""
        return replace(self, offset=self.offset + _INT8_TO_UINT8)

    @cached_property
    def scale(self) -> Array:
        return self.imported.exact(np.asarray(self.grid.scale(NUMPY, self.low, self.high), np.float32))

    @property
    def _is_signed(self) -> bool:
        return self.levels[0] < 0

    @property
    def dtype(self) -> ir.DataType:
        """The type that kernels compute with."""
        if self.grid.is_float8:
            return ir.DataType.FLOAT8E4M3FN
        if self.grid.num_bits <= 8:
            return ir.DataType.INT8 if self._is_signed else ir.DataType.UINT8
        return ir.DataType.INT16 if self._is_signed else ir.DataType.UINT16

    @property
    def levels(self) -> tuple[int, int]:
        return self.grid.levels[0] + self.offset, self.grid.levels[1] + self.offset

    @property
    def zero_point(self) -> Array:
        zero_point = self.grid.zero_point(NUMPY, self.low, self.scale) + self.offset
        return np.asarray(zero_point).astype(self.dtype.numpy())

    def level_of(self, number: float) -> int:
        """Return the level that QuantizeLinear gives the number, clamped to the grid. The scale must be per tensor."""
        with np.errstate(over="ignore"):
            level = np.rint(np.float32(number) / self.scale) + self.zero_point.astype(np.float32)
        return int(np.clip(level, *self.levels))

    def stored(self, weight: Array, packed: bool) -> Array:
        """Return the weight's levels. If `packed`, they are stored in 4 bits where they fit."""
        nibble = ml_dtypes.int4 if self._is_signed else ml_dtypes.uint4
        levels = np.empty(
            weight.shape, nibble if packed and self.grid.num_bits <= _PACKED_BITS else self.dtype.numpy()
        )
        axis = self.axis or 0
        source, target = (np.moveaxis(np.atleast_1d(array), axis, -1) for array in (weight, levels))
        channels = source.shape[-1]
        operands = (self.low, self.high, self.scale, self.zero_point.astype(np.float32))
        low, high, scale, zero_point = (np.broadcast_to(each, channels) for each in operands)
        step = max(1, _SLICE * channels // max(weight.size, 1))
        for part in (slice(start, start + step) for start in range(0, channels, step)):
            if self.grid.rounding == "tensorflow":
                steps = self.grid.count_steps(
                    NUMPY, source[..., part], low[part], high[part], self.multiplies
                )
            else:
                steps = self.grid.nearest(NUMPY, source[..., part] / scale[part])
            target[..., part] = np.clip(steps + zero_point[part], *self.levels).astype(self.dtype.numpy())
        return levels


def _export_parameters(graph: ir.Graph, target: Target) -> dict[Quantizer, ExportParameters]:
    """Return each quantizer's parameters.

    The planner limits its own weights to 7 bits. Any other operand that could saturate is stored as uint8.
    """
    parameters = {quantizer: ExportParameters.of(quantizer) for quantizer in quantizers_in(graph)}
    _make_room_for_float_biases(graph, parameters)
    if not target.saturates:
        return parameters
    signed = {quantizer for quantizer, each in parameters.items() if each.dtype == ir.DataType.INT8}
    unsafe = signed.intersection(_saturating_operands(graph, target))
    if any(quantizer.imported for quantizer in unsafe):
        # onnxruntime has no kernel for int8 inputs with uint8 weights.
        unsafe.update(quantizer for quantizer in signed if not quantizer.is_weight)
    return parameters | {quantizer: parameters[quantizer].as_uint8() for quantizer in unsafe}


def _make_room_for_float_biases(graph: ir.Graph, parameters: dict[Quantizer, ExportParameters]) -> None:
    """A runtime may round a float bias to int32 itself, as onnxruntime does. Only weights near 0 are affected."""
    for layer in (node for node in graph if is_op(node, "Conv", "ConvTranspose", "Gemm")):
        x, weight = (quantizer_behind(input_of(layer, index)) for index in (0, 1))
        bias = constant_of(optional_input(layer, BIAS))
        if x is None or weight is None or bias is None or weight.imported or not weight.grid.signed:
            continue
        own = parameters[weight]
        # No scale makes room for a mask.
        sizes = np.where(np.abs(bias) < MASK_MAGNITUDE, np.abs(bias), 0)
        size = sizes if bias.shape == own.low.shape else sizes.max(initial=0)
        least_scale = size / LARGEST_BIAS_LEVEL / parameters[x].scale.min()
        parameters[weight] = own.at_least(np.asarray(least_scale * own.grid.levels[1], np.float32))


def _saturating_operands(graph: ir.Graph, target: Target) -> Iterator[Quantizer]:
    """Yield the quantizers of second operands that can saturate as int8. Blocked weights use other kernels."""
    for layer in (node for node in graph.all_nodes() if is_op(node, *target.layers)):
        x, operand = (quantizer_behind(input_of(layer, index)) for index in (0, 1))
        if operand is not None and not operand.blocks:
            # A weight that a float layer reads through a Cast never meets an integer kernel.
            is_cast = operand.is_weight and (not operand.imported or CAST_WEIGHT in layer.metadata_props)
            if x is None and is_cast:
                continue
            shape = static_shape(input_of(layer, 1)) or static_shape(operand.x) or ()
            if can_saturate(layer, shape, operand.grid.num_bits, None if x is None else x.grid):
                yield operand


class Pairs:
    """Makes the QuantizeLinear and DequantizeLinear nodes of a graph's quantizers."""

    def __init__(self, op: Builder, target: Target) -> None:
        self.op, self.target = op, target
        self.parameters = _export_parameters(op.graph, target)
        # This maps each dequantized per-tensor weight to its quantizer.
        self.tables: dict[ir.Value, Quantizer] = {}
        self._initializers: dict[Quantizer, tuple[ir.Value, ir.Value]] = {}

    def _scale_and_zero_point(self, quantizer: Quantizer) -> tuple[ir.Value, ir.Value]:
        if quantizer not in self._initializers:
            parameters, name = self.parameters[quantizer], quantizer.x.name
            scale = self.op.initializer(f"{name}/scale", parameters.scale)
            zero_point = self.op.initializer(f"{name}/zero_point", parameters.zero_point)
            self._initializers[quantizer] = scale, zero_point
        return self._initializers[quantizer]

    def quantize(self, quantizer: Quantizer, x: ir.Value) -> ir.Value:
        return self.op.QuantizeLinear(x, *self._scale_and_zero_point(quantizer), axis=quantizer.axis)

    def dequantize(self, quantizer: Quantizer, levels: ir.Value, axis: int | None) -> ir.Value:
        return self.op.DequantizeLinear(levels, *self._scale_and_zero_point(quantizer), axis=axis)

    def round(self, quantizer: Quantizer, x: ir.Value) -> ir.Value:
        return self.dequantize(quantizer, self.quantize(quantizer, x), quantizer.axis)
