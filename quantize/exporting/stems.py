"""Pads the channels of a small first convolution, which onnxruntime then runs on a faster kernel.

That kernel reads input channels in fours and writes outputs in eights. Without it, each window is first copied
byte by byte. On windows of more than 3 x 3, the added channels cost more than the copy.
"""

import math

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.topology import only_reader
from rewrites.values import array_of, assign, attribute, input_of, is_op

_INPUTS_AT_ONCE, _OUTPUTS_AT_ONCE = 4, 8
_LARGEST_WINDOW = 9


def pad_stems(op: Builder) -> None:
    """Pad the eligible convolutions of a QDQ graph. The added weights are 0, so no result changes."""
    for conv in [node for node in op.graph if is_op(node, "Conv") and attribute(node, "group", 1) == 1]:
        x, weight = (input_of(conv, index).producer() for index in (0, 1))
        if x is None or weight is None or not all(is_op(each, "DequantizeLinear") for each in (x, weight)):
            continue
        stored = _own_levels(weight)
        if stored is None or input_of(x, 0).dtype != ir.DataType.UINT8:
            continue
        outputs, inputs, *window = array_of(stored).shape
        if (
            inputs < _INPUTS_AT_ONCE
            and outputs % _OUTPUTS_AT_ONCE == 0
            and 1 < math.prod(window) <= _LARGEST_WINDOW
        ):
            after = [0, _INPUTS_AT_ONCE - inputs, *[0] * len(window)]
            assign(stored, np.pad(array_of(stored), [(0, count) for count in after]))
            with op.scope(f"{conv.name}/pad_channels"):
                pads = op.initializer(f"{conv.name}/pads", np.array([0] * len(after) + after, np.int64))
                padded = op.Pad(input_of(x, 0), pads, x.inputs[2])
                conv.replace_input_with(0, op.DequantizeLinear(padded, *x.inputs[1:]))


def _own_levels(dequantize: ir.Node) -> ir.Value | None:
    """Return the initializer that holds a weight's signed levels, if only one layer reads it."""
    levels = input_of(dequantize, 0)
    if levels.dtype != ir.DataType.INT8 or not only_reader(dequantize.outputs[0]):
        return None
    if (cast := levels.producer()) is not None and is_op(cast, "Cast") and only_reader(levels):
        levels = input_of(cast, 0)
    return levels if levels.is_initializer() and only_reader(levels) else None
