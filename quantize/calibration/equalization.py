"""Rescale the channels of an activation, and undo that in the weights that read it.

All channels of an activation share one scale, so a few large ones leave few levels for the rest. Dividing
channel c by s[c] and multiplying the weights that read it by s[c] leaves the float result as it is. The division
is folded into the layer before where possible (cross-layer equalization), and is one Mul elsewhere (SmoothQuant).
"""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantize.calibration.layers import CorrectableLayer
from quantize.calibration.observers import (
    NO_SURVEY,
    Figures,
    Partners,
    RangeObserver,
    RangeProbe,
    Survey,
    observers_of,
)
from quantize.calibration.sites import EqualizationSite, sites_in
from quantize.calibration.source import Source
from quantize.graph.dataflow import quantizer_behind
from quantize.graph.quantizer import Quantizer
from quantize.graph.record import Record, editing_record
from quantize.operators.grid import NUMPY
from rewrites.builder import Builder
from rewrites.values import Array, array_of, assign, input_of, is_op, name_of

# Each pair (a, b) gives the candidate s = (size of the activation) ** a / (size of the weights) ** b.
EXPONENTS = ((0.25, 0), (0.5, 0), (0.75, 0), (0.25, 0.75), (0.5, 0.5), (0.75, 0.25))
# A site is rescaled only if the predicted noise falls by this factor.
_LEAST_GAIN = 1.25
# A channel that was silent on the samples must not be amplified without bound.
_SMALLEST_SHARE = 1e-4
FEWEST_SAMPLES = 16
# The name of the factors of an added Mul ends in this.
_EQUALIZER = "/equalizer"
# A channel's range is extrapolated to this many batches, so that a rarely active one is not clipped.
_EXPECTED_BATCHES = 1024


def equalize(
    model: ir.Model, quantizers: list[Quantizer], partners: Partners, source: Source
) -> tuple[list[str], Survey]:
    """Rescale the inputs of these quantizers where that lowers the noise.

    It returns the rescaled tensors' names, and what all the quantizers now get on these samples.
    """
    graph = model.graph
    # The step of float8 grows with the value, so large channels cost the small ones no precision.
    scalable = {quantizer for quantizer in quantizers if not quantizer.grid.is_float8}
    sites = [site for site in sites_in(graph) if scalable.issuperset(site.quantizers)]
    if len(source.indices) < FEWEST_SAMPLES or not sites:
        return [], NO_SURVEY
    axes = {quantizer: quantizer.axis for quantizer in quantizers}
    axes |= {quantizer: site.channel_axis for site in sites for quantizer in site.quantizers}
    probe = RangeProbe(model, axes, source, partners)
    # Factors always look good on the samples that they came from, so the other half validates them.
    halves = [list(probe.batches(half)) for half in source.halves()]
    (observers, validation), batches = map(observers_of, halves), [*halves[0], *halves[1]]
    op, changed = Builder(graph), []
    with editing_record(graph) as record:
        # Rescaling across a Clip is inexact on new data. Those sites go last, and the teacher keeps the weights
        # from before them.
        for site in sorted(sites, key=lambda site: site.ceiling < np.inf):
            if (factors := best_factors(site, observers, validation)) is not None:
                changed += [name_of(quantizer.x) for quantizer in site.quantizers]
                apply_factors(op, record, site, factors)
            for batch, quantizer in itertools.product(batches, site.quantizers):
                batch[quantizer] = _of_tensor(batch[quantizer], factors, site.ceiling)
    graph.sort()
    return changed, Survey(frozenset(source.indices), batches)


def _of_tensor(channels: Figures, factors: Array | None, ceiling: float) -> Figures:
    """Return the figures of the whole tensor, after its channels were divided by the factors."""
    low, high, power, relevant_low = channels
    if factors is not None:
        low, relevant_low, power = low / factors, relevant_low / factors, power / np.square(factors)
        high = np.minimum(high / factors, ceiling)
    return Figures(low.min(), high.max(), power.mean(), relevant_low.min())


def best_factors(
    site: EqualizationSite,
    observers: dict[Quantizer, RangeObserver],
    validation: dict[Quantizer, RangeObserver],
    exponents: Sequence[tuple[float, float]] = EXPONENTS,
) -> Array | None:
    """Return the factors with the least predicted noise on the `validation` ranges, or None if they gain little."""
    ranges = {
        q: np.clip(observers[q].expected_range(_EXPECTED_BATCHES), None, site.ceiling)
        for q in site.quantizers
    }
    sizes = [np.abs(ends).max(axis=0) for ends in ranges.values()]
    sources = [quantizer_behind(input_of(layer.node, 0)) for layer in site.readers]
    powers = [observers[source].power for source in sources if source is not None and source in ranges]
    if len(powers) < len(sources) or not np.isfinite(powers).all() or not np.any(sizes):
        return None
    weights = [_ColumnSizes(layer) for layer in site.readers]
    shares, columns = _largest_shares(sizes), _largest_shares([each.relative for each in weights])

    def noise(factors: Array) -> float:
        scaled = {q: np.stack([validation[q].low, validation[q].high]) / factors for q in site.quantizers}
        step = np.linalg.norm([q.grid.scale(NUMPY, ends.min(), ends.max()) for q, ends in scaled.items()])
        return sum(
            each.noise(factors, float(step), power) for each, power in zip(weights, powers, strict=True)
        )

    candidates = []
    for of_activation, of_weights in exponents:
        factors = shares**of_activation / columns**of_weights
        factors *= (shares / factors).max()
        # A channel that reaches the Clip must go on being clipped there.
        candidates.append(np.where(sizes[0] >= site.ceiling, 1, factors).astype(np.float32))
    best = min(candidates, key=noise)
    return best if noise(best) * _LEAST_GAIN < noise(np.ones_like(best)) else None


def _largest_shares(vectors: list[Array]) -> Array:
    """Return each channel's greatest size relative to the largest entry of the same vector."""
    shares: Array = np.max([vector / (vector.max() or 1) for vector in vectors], axis=0)
    return np.maximum(shares, _SMALLEST_SHARE)


class _ColumnSizes:
    """A layer's weight statistics by input channel, from which its quantization noise is predicted."""

    def __init__(self, layer: CorrectableLayer) -> None:
        matrices = layer.matrices()
        self._peaks = np.abs(matrices).max(axis=3)
        self._energies = np.einsum("gock,gock->gc", matrices, matrices).ravel()
        self._taps, self._grid = matrices.shape[3], layer.weight.grid
        self._per_channel = layer.weight.axis is not None
        rows = self._peaks.max(axis=2, keepdims=True)
        self.relative = (self._peaks / np.where(rows > 0, rows, 1)).max(axis=1).ravel()

    def noise(self, factors: Array, step: float, power: Array) -> float:
        """Predict 12 times the output's squared error, if both operands have uniform rounding errors."""
        groups = len(self._peaks)
        peaks = (self._peaks * factors.reshape(groups, 1, -1)).max(axis=2).astype(np.float64)
        steps = (peaks if self._per_channel else np.full_like(peaks, peaks.max())) * 2 / self._grid.steps
        powers = (power / np.square(factors)).reshape(groups, -1).sum(axis=1)
        from_weights = self._taps * np.square(steps).sum(axis=1) @ powers
        return float(from_weights + step**2 * (self._energies @ np.square(factors, dtype=np.float64)))


def apply_factors(op: Builder, record: Record, site: EqualizationSite, factors: Array) -> None:
    """Divide the site's channels by the factors, and undo that in its readers."""

    def change(parameter: ir.Value, array: Array) -> None:
        if site.ceiling < np.inf:
            record.keep_original(op, parameter)
        assign(parameter, array)

    for layer in site.readers:
        matrices = layer.matrices()
        change(layer.weight.x, layer.layout.as_weight(matrices * factors.reshape(len(matrices), 1, -1, 1)))
    for writer in site.writers:
        matrices = writer.matrices()
        change(writer.weight.x, writer.layout.as_weight(matrices / factors.reshape(len(matrices), -1, 1, 1)))
        if writer.bias is not None:
            change(writer.bias, array_of(writer.bias) / factors)
    if not site.writers:
        node, x = site.quantizers[0].node, site.quantizers[0].x
        inverse = (1 / factors).reshape(site.readers[0].channel_shape)
        with op.scope(f"{x.name}/equalize"):
            node.replace_input_with(0, op.Mul(x, op.initializer(f"{x.name}{_EQUALIZER}", inverse)))


def remove_equalizer(x: ir.Value, readers: Sequence[CorrectableLayer]) -> None:
    """If `apply_factors` made x with a Mul, fold that back into the weights. `readers` must be all that read x."""
    product = x.producer()
    if product is None or not is_op(product, "Mul") or not name_of(input_of(product, 1)).endswith(_EQUALIZER):
        return
    inverse = array_of(input_of(product, 1))
    for layer in readers:
        matrices = layer.matrices()
        assign(layer.parameter, layer.layout.as_weight(matrices * inverse.reshape(len(matrices), 1, -1, 1)))
        layer.node.replace_input_with(0, product.inputs[0])
