"""Gives quantizers their ranges, by the calibrator that the user chose."""

import itertools
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantize.calibration import search
from quantize.calibration.block_scales import best_scales, range_of
from quantize.calibration.observers import (
    NO_SURVEY,
    Extremes,
    Histogram,
    Partners,
    RangeObserver,
    RangeProbe,
    Survey,
    count_histograms,
    observers_of,
)
from quantize.calibration.options import FINE_GRID_BITS, Calibrator
from quantize.calibration.source import Source
from quantize.graph.dataflow import clamp_bounds, neighbours_of
from quantize.graph.masks import MASK_DEPTH, masked_values
from quantize.graph.quantizer import Quantizer
from quantize.graph.weight_ranges import by_channel, full_range, quantized_weights
from quantize.operators.grid import NUMPY
from quantize.targets.options import DEFAULT_BITS
from quantize.targets.registry import target_of
from rewrites.mapped import release_pages
from rewrites.topology import only_reader
from rewrites.values import input_of, is_op

_SEARCHES = {
    "percentile": search.percentile_range,
    "mse": search.least_error_range,
    "entropy": search.least_divergence_range,
}
# With fewer batches than this, the observed range is extrapolated to this many.
_EXPECTED_BATCHES = 32
# A histogram of fewer values says too little about the tails to clip them.
_FEWEST_VALUES_TO_TRIM = 1e6
# The HTP's kernels of 16 bits are off by several steps, so a larger step costs more there.
_HEADROOM_ON_HTP = 1.5


def _method_for(quantizer: Quantizer, calibrator: Calibrator) -> Calibrator:
    if calibrator != "auto":
        return calibrator
    # TensorFlow's quantizers keep observing, as they do there.
    if quantizer.grid.rounding == "tensorflow":
        return "minmax"
    return "mse" if quantizer.grid.num_bits < FINE_GRID_BITS else "auto"


def _with_headroom(quantizer: Quantizer, observer: RangeObserver, most_headroom: float) -> Extremes:
    """Widen the observed range, since at a high bit width clipping a new sample costs more than a larger step."""
    low, high = observer.expected_range(_EXPECTED_BATCHES)
    headroom = min(2 ** (max(quantizer.grid.num_bits - DEFAULT_BITS, 0) / 4), most_headroom)
    least, greatest = clamp_bounds(quantizer.x.producer()) or (-np.inf, np.inf)
    return np.maximum(low * headroom, least), np.minimum(high * headroom, greatest)


def _is_feature_map(quantizer: Quantizer) -> bool:
    """Whether it lies beside a convolution. There the largest values are rare pixels, and not a token that matters."""
    is_inner = not quantizer.y.is_graph_output() and quantizer.grid.num_bits <= DEFAULT_BITS
    is_plain = quantizer.axis is None and not quantizer.grid.is_float8
    return (
        is_inner
        and is_plain
        and any(is_op(node, "Conv") for node in (*neighbours_of(quantizer.x), *neighbours_of(quantizer.y)))
    )


def _trimmed(quantizer: Quantizer, observer: RangeObserver, histogram: Histogram) -> Extremes:
    """Return the range of least squared error, but keep what a usual batch reaches, as its peaks may be the objects."""
    (low, high), (usual_low, usual_high) = (
        search.least_error_range(quantizer.grid, histogram),
        observer.usual_range,
    )
    return np.minimum(low, usual_low), np.maximum(high, usual_high)


def partners_of(quantizers: list[Quantizer], calibrator: Calibrator) -> Partners:
    return {q: y for q in quantizers if calibrator == "auto" and (y := _partner_in_rectified_sum(q))}


def set_activation_ranges(
    model: ir.Model,
    quantizers: list[Quantizer],
    calibrator: Calibrator,
    source: Source,
    survey: Survey = NO_SURVEY,
) -> list[Quantizer]:
    """Set the ranges, and return the quantizers whose range observing would not reproduce."""
    partners, axes = partners_of(quantizers, calibrator), {q: q.axis for q in quantizers}
    rest = replace(source, indices=[index for index in source.indices if index not in survey.indices])
    more = RangeProbe(model, axes, rest, partners).batches(rest) if quantizers and rest.indices else ()
    observers = observers_of(itertools.chain(survey.batches, more), only_relevant=True)
    searched = [q for q in quantizers if _method_for(q, calibrator) in _SEARCHES and q.axis is None]
    maps = [q for q in quantizers if _method_for(q, calibrator) == "auto" and _is_feature_map(q)]
    histograms = count_histograms(model, {q: observers[q] for q in (*searched, *maps)}, source, partners)
    masked = masked_values(model.graph)
    most_headroom = _HEADROOM_ON_HTP if target_of(model.graph).conventions.lacks_floats else np.inf
    for quantizer, observer in observers.items():
        method, ends = _method_for(quantizer, calibrator), (observer.low, observer.high)
        if (
            quantizer in maps
            and quantizer in histograms
            and histograms[quantizer].counts.sum() >= _FEWEST_VALUES_TO_TRIM
        ):
            ends = _trimmed(quantizer, observer, histograms[quantizer])
        elif method == "auto":
            ends = _with_headroom(quantizer, observer, most_headroom)
        elif method == "ema":
            ends = observer.usual_range
        elif quantizer in histograms and histograms[quantizer].counts.any():
            ends = _SEARCHES[method](quantizer.grid, histograms[quantizer])
        if quantizer.x in masked:
            ends = _with_room_for_mask(quantizer, observer)
        quantizer.set_range(*quantizer.grid.covering(NUMPY, *ends))
    return [*searched, *partners, *(q for q in quantizers if q.x in masked)]


def _with_room_for_mask(quantizer: Quantizer, observer: RangeObserver) -> Extremes:
    """A mask that is subtracted goes upwards."""
    is_subtracted = any(is_op(node, "Sub") and index == 1 for node, index in quantizer.y.uses())
    high = MASK_DEPTH if is_subtracted else _with_headroom(quantizer, observer, _HEADROOM_ON_HTP)[1]
    return np.minimum(observer.low, -MASK_DEPTH), np.maximum(observer.high, high)


def _partner_in_rectified_sum(quantizer: Quantizer) -> ir.Value | None:
    """Return the y of Relu(x + y), if that is the only use of the quantizer's output x."""
    add = only_reader(quantizer.y)
    if add is None or not is_op(add, "Add") or not is_op(only_reader(add.outputs[0]), "Relu"):
        return None
    partner = input_of(add, int(add.inputs[0] is quantizer.y))
    same_shape = partner.shape is not None and partner.shape == quantizer.x.shape
    return partner if same_shape and quantizer.grid.rounding == "onnx" else None


def set_weight_ranges(model: ir.Model, quantizers: set[Quantizer], calibrator: Calibrator) -> list[Quantizer]:
    """Set the ranges, and return the quantizers whose range was searched."""
    searched = []
    for quantizer, weight in quantized_weights(model, quantizers):
        grid, ends = quantizer.grid, full_range(quantizer, weight)
        if grid.num_bits < FINE_GRID_BITS and _method_for(quantizer, calibrator) in _SEARCHES:
            if quantizer.blocks:
                ends = range_of(grid, best_scales(grid, weight))
            else:
                ends = search.best_range_for_weight(grid, by_channel(weight, quantizer.axis), *ends)
            searched.append(quantizer)
        quantizer.set_range(*ends)
        release_pages()
    return searched
