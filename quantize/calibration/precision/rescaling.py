"""Gives each channel of an activation its own range, around operators that equalization cannot pass.

Before HardSwish, SiLU or Gelu, the convolution writes each channel on the same range, and a Mul and an Add undo
that in float. After them, a Mul scales the channels down, and the next convolution's weights undo it.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantize.calibration.equalization import EXPONENTS, FEWEST_SAMPLES, apply_factors, best_factors
from quantize.calibration.layers import CorrectableLayer, correctable_layers
from quantize.calibration.observers import RangeObserver, RangeProbe, observers_of
from quantize.calibration.options import FINE_GRID_BITS
from quantize.calibration.precision.flat_tails import flat_tails
from quantize.calibration.precision.structure import Structure, activation_quantizers
from quantize.calibration.sites import EqualizationSite
from quantize.calibration.source import Source
from quantize.graph.quantizer import Quantizer
from quantize.graph.record import Record
from quantize.operators.grid import NUMPY
from rewrites.builder import Builder
from rewrites.editing import hand_over_output, replace_uses
from rewrites.values import Array, array_of, assign

# A depthwise convolution has a weight scale for each channel, and so takes any factors.
_EXPONENTS = (*EXPONENTS, (0.9, 0), (1.0, 0))
# A single channel's extremes vary more between samples than a whole tensor's, so they get more room.
_EXPECTED_BATCHES, _HEADROOM = 1024, 1.5
# No channel's range is narrower than this share of the usual one, or of its own distance from 0.
_SMALLEST_SHARE = 1e-3


@dataclass(frozen=True, eq=False)
class Rescaling:
    """The quantizer rounds (x - shifts) / factors, on the range from `low` to `high`."""

    factors: Array
    shifts: Array
    low: float
    high: float
    # Whether a convolution writes x. Otherwise convolutions read it.
    is_output: bool

    def round(self, quantizer: Quantizer, x: Array) -> Array:
        factors, shifts = (each.reshape(-1, *[1] * (x.ndim - 2)) for each in (self.factors, self.shifts))
        ends = np.float32(self.low), np.float32(self.high)
        rounded: Array = quantizer.grid.fake_quantize(NUMPY, (x - shifts) / factors, *ends) * factors + shifts
        return rounded


def find_rescalings(model: ir.Model, structure: Structure, source: Source) -> dict[str, Rescaling]:
    """Return a rescaling for each quantizer between a float operator and convolutions that can take one."""
    if len(source.indices) < FEWEST_SAMPLES:
        return {}
    quantizers = activation_quantizers(model.graph)
    convolutions = {layer.node.name: layer for layer in correctable_layers(model.graph) if layer.is_conv}
    candidates: dict[str, list[CorrectableLayer]] = {}
    for junction in (each for each in structure.junctions if each.blocks_equalization):
        for name, at_edge in junction.edges.items():
            if all(layer in convolutions for layer in at_edge):
                found = [convolutions[layer] for layer in at_edge]
                if _can_rescale(quantizers[name], found):
                    candidates[name] = found
    if not candidates:
        return {}
    probe = RangeProbe(model, dict.fromkeys((quantizers[name] for name in candidates), 1), source)
    halves = [observers_of(probe.batches(half, include_zero=False)) for half in source.halves()]
    rescalings = {}
    for name, layers in candidates.items():
        quantizer = quantizers[name]
        if layers[0].output is quantizer.x:
            tails = flat_tails(model, quantizer.y, source.backend)
            rescalings[name] = _of_output(quantizer, layers[0], [half[quantizer] for half in halves], tails)
        elif (rescaling := _of_input(quantizer, layers, *halves)) is not None:
            rescalings[name] = rescaling
    return rescalings


def _can_rescale(quantizer: Quantizer, layers: list[CorrectableLayer]) -> bool:
    if quantizer.is_fixed or quantizer.axis is not None or quantizer.grid.is_float8:
        return False
    if quantizer.grid.num_bits < FINE_GRID_BITS:
        return False
    if layers[0].output is quantizer.x:
        return len(layers) == 1 and layers[0].weight.axis is not None
    return all(layer.node.inputs[0] is quantizer.y for layer in layers)


def _extremes(observers: list[RangeObserver]) -> tuple[Array, Array]:
    lows, highs = zip(*(each.expected_range(_EXPECTED_BATCHES) for each in observers), strict=True)
    low, high = np.min(lows, axis=0), np.max(highs, axis=0)
    room = (_HEADROOM - 1) * (high - low) / 2
    return low - room, high + room


def _of_output(
    quantizer: Quantizer, layer: CorrectableLayer, observers: list[RangeObserver], tails: tuple[float, float]
) -> Rescaling:
    low, high = (np.clip(end, *tails) for end in _extremes(observers))
    shifts = np.zeros_like(low) if layer.bias is None else (low + high) / 2
    factors = np.maximum(high - shifts, shifts - low)
    least = _SMALLEST_SHARE * np.maximum(np.median(factors), np.abs(shifts))
    factors = np.where(np.maximum(factors, least) > 0, np.maximum(factors, least), 1)
    # The zero point is a whole level, which leaves one end half a step short unless the range has room.
    reach = 1 + 2 / quantizer.grid.steps
    return Rescaling(factors.astype(np.float32), shifts.astype(np.float32), -reach, reach, is_output=True)


def _of_input(
    quantizer: Quantizer,
    layers: list[CorrectableLayer],
    observers: dict[Quantizer, RangeObserver],
    validation: dict[Quantizer, RangeObserver],
) -> Rescaling | None:
    factors = best_factors(EqualizationSite([quantizer], [], layers, 1), observers, validation, _EXPONENTS)
    if factors is None:
        return None
    both = [observers[quantizer], validation[quantizer]]
    # The lower end of such an activation is a bound of its function, which more samples would not pass.
    low = np.minimum(both[0].low, both[1].low) * 1.1
    low, high = quantizer.grid.covering(NUMPY, (low / factors).min(), (_extremes(both)[1] / factors).max())
    return Rescaling(factors, np.zeros_like(factors), float(low), float(high), is_output=False)


def apply_rescaling(
    op: Builder, record: Record, quantizer: Quantizer, layers: list[CorrectableLayer], rescaling: Rescaling
) -> None:
    """The float result stays as it is. The quantizer of an input must have no readers but these layers."""
    quantizer.set_range(rescaling.low, rescaling.high)
    if not rescaling.is_output:
        return apply_factors(op, record, EqualizationSite([quantizer], [], layers, 1), rescaling.factors)
    (layer,), factors, y = layers, rescaling.factors, quantizer.y
    matrices, uses = layer.matrices(), tuple(y.uses())
    assign(layer.parameter, layer.layout.as_weight(matrices / factors.reshape(len(matrices), -1, 1, 1)))
    with op.scope(f"{layer.node.name}/rescale"):
        restored = op.Mul(
            y, op.initializer(f"{layer.node.name}/factors", factors.reshape(layer.channel_shape))
        )
        if layer.bias is not None:
            assign(layer.bias, (array_of(layer.bias) - rescaling.shifts) / factors)
            shifts = rescaling.shifts.reshape(layer.channel_shape)
            restored = op.Add(restored, op.initializer(f"{layer.node.name}/shifts", shifts))
    replace_uses(uses, restored)
    if y.is_graph_output():
        hand_over_output(op, y, restored)
