"""Mixed precision: chooses 4 or 8 bits for each weight, for the least predicted loss within a budget."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantize.calibration.sensitivity import HIGH_BITS, LOW_BITS, measure_sensitivities
from quantize.calibration.source import Source
from quantize.graph.quantizer import Quantizer, quantizers_in
from rewrites.errors import QuantizeError

# The knapsack counts sizes in at most this many units, rounding up.
_FINEST_DIVISION = 20_000


def stored_bits(quantizer: Quantizer) -> int:
    return next(bits for bits in (4, 8, 16) if quantizer.grid.num_bits <= bits)


def narrow_to_budget(model: ir.Model, average_bits: float, source: Source) -> list[Quantizer]:
    """Give 4 bits to the least sensitive of the weights whose bit width the user left open, and return them."""
    if not any(quantizer.is_weight and quantizer.width_is_free for quantizer in quantizers_in(model.graph)):
        raise QuantizeError(
            "an average needs weights whose width is open; use a deployment target, and give them no width"
        )
    measured = measure_sensitivities(model, source)
    free = [quantizer for quantizer in measured if quantizer.width_is_free]
    total = sum(each.size for each in measured.values())
    least = sum(each.size * (LOW_BITS if q.width_is_free else stored_bits(q)) for q, each in measured.items())
    if least > average_bits * total:
        raise QuantizeError(
            f"the plan's widths need an average of {least / total:.2f} bits; allow at least that"
        )
    sizes = [measured[quantizer].size for quantizer in free]
    gains = [measured[quantizer].loss[LOW_BITS] - measured[quantizer].loss[HIGH_BITS] for quantizer in free]
    wide = best_selection(sizes, gains, int((average_bits * total - least) / (HIGH_BITS - LOW_BITS)))
    narrowed = [quantizer for index, quantizer in enumerate(free) if index not in wide]
    for quantizer in narrowed:
        quantizer.set_width(LOW_BITS)
    return narrowed


def best_selection(sizes: Sequence[int], gains: Sequence[float], room: int) -> set[int]:
    """Solve the 0/1 knapsack: return the indices of greatest total gain whose sizes sum to at most `room`."""
    if sum(sizes) <= room:
        return set(range(len(sizes)))
    unit = max(int(np.gcd.reduce(sizes)), -(-room // _FINEST_DIVISION))
    costs, capacity = [-(-size // unit) for size in sizes], room // unit
    # An unknown gain counts as more than all known ones together.
    worth = np.nan_to_num(gains, posinf=1 + 2 * sum(gain for gain in gains if 0 < gain < np.inf))
    best, taken = np.zeros(capacity + 1), np.zeros((len(sizes), capacity + 1), bool)
    for index, cost in enumerate(costs):
        if cost <= capacity:
            with_it = best[: capacity + 1 - cost] + worth[index]
            taken[index, cost:] = with_it > best[cost:]
            best[cost:] = np.maximum(best[cost:], with_it)
    chosen = set()
    for index in reversed(range(len(sizes))):
        if taken[index, capacity]:
            chosen.add(index)
            capacity -= costs[index]
    return chosen
