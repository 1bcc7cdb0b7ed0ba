"""Writes the quantizers of activations, in the places where the target wants them."""

import numpy as np
import onnx_ir as ir

from quantize.exporting.integers import Pairs
from quantize.graph.dataflow import clamp_bounds
from quantize.graph.qdq import level_type
from quantize.graph.quantizer import Quantizer
from rewrites.editing import hand_over_output, replace_uses, replace_value
from rewrites.topology import only_reader
from rewrites.values import attribute, input_of, is_op, name_of


class ActivationWriter:
    def __init__(self, pairs: Pairs) -> None:
        self._pairs, self._op, self._conventions = pairs, pairs.op, pairs.target.conventions
        # This maps each dequantized activation to the per-tensor quantizer that produced its values.
        self._quantizer_of: dict[ir.Value, Quantizer] = {}

    def write(self, quantizer: Quantizer) -> None:
        parameters = self._pairs.parameters[quantizer]
        x, first, last = self._absorb_clamps(quantizer)
        if self._pairs.target.shares_concat_grids and parameters.axis is None and not quantizer.imported:
            restored = self._round_before_concats(quantizer, x, first, last)
        else:
            restored = self._round(quantizer, x, first, last)
        replace_value(self._op, quantizer.y, restored)
        if parameters.axis is None:
            self._quantizer_of[restored] = quantizer

    def _absorb_clamps(self, quantizer: Quantizer) -> tuple[ir.Value, int, int]:
        """Fold the Relu and Clip nodes before the quantizer into its first and last level, as rounding is monotonic.

        Returns the tensor to quantize and those two levels.
        """
        parameters, x = self._pairs.parameters[quantizer], quantizer.x
        first, last = parameters.levels
        absorbs = quantizer.imported or (
            not self._conventions.propagates_pairs and not parameters.grid.is_float8
        )
        while absorbs and parameters.axis is None and only_reader(x) and (clamp := x.producer()):
            if (bounds := clamp_bounds(clamp)) is None:
                break
            first, last = (int(np.clip(parameters.level_of(bound), first, last)) for bound in bounds)
            x = input_of(clamp, 0)
            # The importer adds one Clip before a quantizer. Any earlier one belongs to the original file.
            # A chip without floats cannot keep that one either, unless it stands between pairs.
            absorbs = not quantizer.imported or (
                self._conventions.lacks_floats and not self._is_shared_clamp(x)
            )
        return x, first, last

    def _is_shared_clamp(self, y: ir.Value) -> bool:
        return y in self._quantizer_of or (
            (clamp := y.producer()) is not None and clamp.inputs[0] in self._quantizer_of
        )

    def _round_before_concats(self, quantizer: Quantizer, x: ir.Value, first: int, last: int) -> ir.Value:
        concat = x.producer()
        if concat is None or not is_op(concat, "Concat") or not only_reader(x):
            return self._round(quantizer, x, first, last)
        for index in range(len(concat.inputs)):
            rounded = self._round_before_concats(quantizer, input_of(concat, index), first, last)
            concat.replace_input_with(index, rounded)
        return x

    def _round(self, quantizer: Quantizer, x: ir.Value, first: int, last: int) -> ir.Value:
        pairs, parameters = self._pairs, self._pairs.parameters[quantizer]
        if self._conventions.lacks_floats and x is not quantizer.x:
            return self._clamp_between_pairs(quantizer, x, first, last)
        if parameters.grid.is_float8 or (first, last) == (parameters.dtype.min, parameters.dtype.max):
            return pairs.round(quantizer, x)
        if self._conventions.propagates_pairs:
            return pairs.round(quantizer, self._clamp_floats(quantizer, x, first, last))
        # Here QuantizeLinear must follow the layer directly, or they would not fuse.
        if self._clamps_integers(quantizer):
            return pairs.dequantize(
                quantizer,
                self._clamp_levels(quantizer, pairs.quantize(quantizer, x), first, last),
                parameters.axis,
            )
        return pairs.round(quantizer, self._clamp_floats(quantizer, pairs.round(quantizer, x), first, last))

    def _clamp_between_pairs(self, quantizer: Quantizer, x: ir.Value, first: int, last: int) -> ir.Value:
        """Clamp with Max and Min, as the HTP drops a Clip between two pairs on one grid."""
        pairs, dtype = self._pairs, self._pairs.parameters[quantizer].dtype

        def clamped(op_type: str, x: ir.Value, level: int) -> ir.Value:
            stored = self._op.initializer(f"{quantizer.x.name}/level", np.array(level, dtype.numpy()))
            bound = pairs.dequantize(quantizer, stored, None)
            return pairs.round(quantizer, self._op.node(op_type, x, bound).outputs[0])

        # onnxruntime would merge two pairs of one type that no operator separates.
        before = x.producer()
        is_rounded = before is not None and is_op(before, "DequantizeLinear") and level_type(before) == dtype
        y = x if is_rounded else pairs.round(quantizer, x)
        y = clamped("Max", y, first) if is_rounded or first > dtype.min else y
        return clamped("Min", y, last) if last < dtype.max else y

    def _clamps_integers(self, quantizer: Quantizer) -> bool:
        """Whether to clip the levels. onnxruntime has no 16-bit Clip, and on x86 fuses int8 only if Q feeds DQ."""
        return (
            self._conventions.computes_on_levels
            and self._pairs.parameters[quantizer].dtype == ir.DataType.UINT8
        )

    def _clamp_levels(self, quantizer: Quantizer, levels: ir.Value, first: int, last: int) -> ir.Value:
        ends = (self._op.initializer(f"{quantizer.x.name}/level", np.uint8(end)) for end in (first, last))
        return self._op.Clip(levels, *ends)

    def _clamp_floats(self, quantizer: Quantizer, x: ir.Value, first: int, last: int) -> ir.Value:
        op, parameters, rank = self._op, self._pairs.parameters[quantizer], len(quantizer.x.shape or (0,))
        ends = [(end - parameters.zero_point.astype(np.float32)) * parameters.scale for end in (first, last)]
        trailing = [1] * (0 if parameters.axis is None else rank - 1 - parameters.axis % rank)
        low, high = (
            op.initializer(f"{quantizer.x.name}/bound", np.reshape(end, (*np.shape(end), *trailing)))
            for end in ends
        )
        return op.Clip(x, low, high) if parameters.axis is None else op.Max(op.Min(x, high), low)

    def write_shared(self, node: ir.Node) -> None:
        """Quantize the node's outputs with its input's scale and zero point, so that it runs on the integers."""
        x = input_of(node, 0)
        quantizer = self._quantizer_of.get(x) or self._pairs.tables.get(x)
        if quantizer is None or (self._conventions.propagates_pairs and not quantizer.imported):
            return
        for y in node.outputs:
            if y.dtype in (ir.DataType.FLOAT, None) and (y.uses() or y.is_graph_output()):
                readers = tuple(y.uses())
                with self._op.scope(name_of(y)):
                    if (bounds := clamp_bounds(node)) and self._clamps_integers(quantizer):
                        restored = self._clamp_again(quantizer, x, bounds)
                    elif is_op(node, "Pad") and self._clamps_integers(quantizer):
                        restored = self._pad_levels(quantizer, node)
                    else:
                        restored = self._pairs.round(quantizer, y)
                replace_uses(readers, restored)
                if y.is_graph_output():
                    hand_over_output(self._op, y, restored)
                self._quantizer_of[restored] = quantizer

    def _clamp_again(self, quantizer: Quantizer, x: ir.Value, bounds: tuple[float, float]) -> ir.Value:
        """Clip the levels behind x, since onnxruntime would run a Relu between QDQ pairs in float."""
        parameters, dequantize = self._pairs.parameters[quantizer], x.producer()
        assert dequantize is not None
        levels = self._clamp_levels(quantizer, input_of(dequantize, 0), *map(parameters.level_of, bounds))
        return self._pairs.dequantize(quantizer, levels, None)

    def _pad_levels(self, quantizer: Quantizer, pad: ir.Node) -> ir.Value:
        """Pad the levels with the zero point, since onnxruntime would run a Pad between QDQ pairs in float."""
        dequantize = input_of(pad, 0).producer()
        assert dequantize is not None
        levels, _, zero_point = dequantize.inputs
        padded = self._op.Pad(levels, pad.inputs[1], zero_point, *pad.inputs[3:], mode=attribute(pad, "mode"))
        return self._pairs.dequantize(quantizer, padded, None)
