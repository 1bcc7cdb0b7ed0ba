"""Chooses the activations that get 16 bits, on a chip where nothing may compute in float."""

from collections.abc import Mapping

import onnx_ir as ir

from quantize.graph.quantizer import Quantizer, is_quantizer
from quantize.operators.grid import WIDE_BITS
from rewrites.layers import LINEAR_OPS
from rewrites.topology import only_reader
from rewrites.values import is_op

# A tensor that has this many times its share of the budget, by its size, is widened even if the budget is met.
_CHEAP_GAIN = 10


def choose_wide(errors: Mapping[str, float], elements: Mapping[str, int], budget: float) -> frozenset[str]:
    """Pick quantizers, those with most error for their size first, until the rest are within the budget."""
    left, total, chosen = sum(errors.values()), max(sum(elements.values()), 1), set()
    densities = {name: error * total / max(elements[name], 1) for name, error in errors.items()}
    for name in sorted(densities, key=densities.__getitem__, reverse=True):
        if budget and left <= budget and densities[name] <= _CHEAP_GAIN * budget:
            break
        chosen.add(name)
        left -= errors[name]
    return frozenset(chosen)


def widen(quantizer: Quantizer, binary_fixed_ranges: bool) -> None:
    """Give an activation 16 bits, and also the constants of the operator that computes it."""
    if quantizer.is_fixed and binary_fixed_ranges:
        # Such a range ends one step below the function's limit.
        (low, high), bits = map(float, quantizer.stored_range()), quantizer.grid.num_bits
        span = (high - low) / (1 - 2.0**-bits)
        quantizer.node.attributes["max"] = ir.AttrFloat32("max", low + span * (1 - 2.0**-WIDE_BITS))
    quantizer.set_width(WIDE_BITS)
    writer = quantizer.x.producer()
    if writer is None or is_op(writer, *LINEAR_OPS, "Gather", "PRelu"):
        return
    for before in (x.producer() for x in writer.inputs if x is not None and only_reader(x)):
        if before is not None and is_quantizer(before) and (constant := Quantizer(before)).is_weight:
            constant.set_width(WIDE_BITS)
