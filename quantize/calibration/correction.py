"""Bias correction and GPTQ, which bring each layer's output back to the float model's.

Each layer is corrected on the inputs that the quantized layers before it produce. Its bias absorbs the mean
error. Its weights may be rounded by GPTQ. They are first scaled so that each channel keeps its spread, or at a
low bit width refitted by least squares.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantize.calibration.gptq import Compensator, round_rows
from quantize.calibration.layers import CorrectableLayer
from quantize.calibration.moments import DAMPING_PER_SHORTAGE, Moments, times
from quantize.calibration.options import FINE_GRID_BITS
from quantize.calibration.source import Source
from quantize.calibration.sweep import sweeping
from quantize.calibration.windows import LayerInputs, sampled_windows
from quantize.graph.dynamic import round_inputs_of_blocks
from quantize.graph.modes import float_model, leave_training
from quantize.graph.record import editing_record
from quantize.graph.roles import Roles
from quantize.operators.grid import NUMPY
from quantize.runtime.ranks import Ranks
from quantize.targets.registry import target_of
from rewrites.builder import Builder
from rewrites.layers import LINEAR_OPS
from rewrites.mapped import Spill, release_pages
from rewrites.values import Array, array_of, assign, input_of, is_op, name_of

# A layer is corrected on this many output positions, or on more if a wide layer is reconstructed.
_ROWS = 16384
_ROWS_PER_INPUT = 16
_FEWEST_ROWS = 16
# A gain compares the same rows in two models, so few settle it where each output averages many errors. A large
# layer takes as many rows as this many products allow. A small one needs all, as its channels may be rarely active.
_PRODUCTS_FOR_GAINS, _FEWEST_ROWS_FOR_GAINS = 300_000_000, 512
# GPTQ compensates errors only within runs of this many inputs, which bounds time and memory.
_WIDEST_RUN_FOR_FINE, _WIDEST_RUN, _WIDEST_RUN_TO_RECONSTRUCT = 576, 1152, 5120


@dataclass(frozen=True)
class Method:
    # Whether GPTQ also rounds the matrix products with fine weights.
    rounds_all: bool = False
    rows: int = _ROWS
    damping_per_shortage: float = DAMPING_PER_SHORTAGE
    # Whether a layer that is not refitted keeps the spread of each channel.
    rescales: bool = True


def correct_layers(
    model: ir.Model, layers: list[CorrectableLayer], method: Method, source: Source
) -> list[CorrectableLayer]:
    """Correct these layers in place, and return those that changed. The caller must freeze the ranges that GPTQ set."""
    quantized = model.clone()
    leave_training(quantized.graph)
    exact = float_model(quantized, original=False)
    if target_of(model.graph).conventions.runs_in_onnxruntime:
        round_inputs_of_blocks(Builder(quantized.graph))
    inputs = [
        {node.name: input_of(node, 0) for node in each.graph if is_op(node, *LINEAR_OPS)}
        for each in (exact, quantized)
    ]
    layers = [
        layer for layer in layers if layer.bias is not None or changes_rounding(layer, method.rounds_all)
    ]
    ranks, own = source.ranks, source.share()
    roles = Roles.of(model.graph)
    masks = [roles.real_tokens(batch.inputs) for batch in own.batches()]
    batch_count = sum(ranks.gather(len(masks)))
    op, spill, done = Builder(model.graph), Spill(), []
    source.progress.start("Reconstructing" if method.rounds_all else "Correcting", len(layers))
    with (
        sweeping(exact, own, channels_last=True) as one,
        sweeping(quantized, own, channels_last=True) as other,
        editing_record(op.graph) as record,
    ):
        for layer in layers:
            ends = (sweep.arrays(x[layer.node.name]) for sweep, x in zip((one, other), inputs, strict=True))
            pairs = zip(*ends, masks, strict=True) if masks else ()
            corrections = corrections_of(layer, pairs, batch_count, method, source)
            for parameter, array in corrections:
                if parameter not in layer.weight.range_variables:
                    record.keep_original(op, parameter)
                assign(parameter, kept := spill.keep(array))
                assign(quantized.graph.initializers[name_of(parameter)], kept)
            if corrections:
                done.append(layer)
            release_pages()
            source.progress.advance(1)
    return done


def corrections_of(
    layer: CorrectableLayer, batches: Iterable[LayerInputs], count: int, method: Method, source: Source
) -> list[tuple[ir.Value, Array]]:
    """Return the layer's new variables, or none for too few rows. `count` is the number of batches on all ranks."""
    ranks = source.ranks
    moments = _gather(layer, batches, count, method, source)
    moments.merge(ranks)
    return _shared_corrections(layer, moments, method, ranks) if moments.count >= _FEWEST_ROWS else []


def rows_wanted(layer: CorrectableLayer, method: Method) -> int:
    return max(method.rows, _ROWS_PER_INPUT * _run_length(layer, method))


def _run_length(layer: CorrectableLayer, method: Method) -> int:
    width = math.prod(layer.layout.shape[2:])
    widest = _WIDEST_RUN if layer.weight.grid.num_bits < FINE_GRID_BITS else _WIDEST_RUN_FOR_FINE
    if method.rounds_all:
        widest = _WIDEST_RUN_TO_RECONSTRUCT
    return math.ceil(width / math.ceil(width / widest))


def changes_rounding(layer: CorrectableLayer, rounds_all: bool) -> bool:
    """Whether GPTQ rounds the weight. A convolution gains at any bit width, as neighbouring pixels correlate."""
    grid = layer.weight.grid
    if not (grid.signed or layer.block_size) or grid.is_float8 or layer.weight.axis is None:
        return False
    return rounds_all or layer.is_conv or grid.num_bits < FINE_GRID_BITS


def _gather(
    layer: CorrectableLayer, batches: Iterable[LayerInputs], count: int, method: Method, source: Source
) -> Moments:
    """Accumulate the moments of this rank's batches. `count` is the number of batches on all ranks."""
    matrices = layer.matrices()
    groups, outputs, width = *matrices.shape[:2], math.prod(matrices.shape[2:])
    length = _run_length(layer, method)
    runs = [slice(start, start + length) for start in range(0, width, length)]
    rounds = changes_rounding(layer, method.rounds_all)
    # At a high bit width the error is so small that a refit mostly overfits the samples. It would spoil a
    # tied table for its lookups.
    refits = rounds and len(runs) == 1 and layer.weight.grid.num_bits < FINE_GRID_BITS and not layer.is_tied
    weights, threads = matrices.reshape(groups, outputs, width), source.backend.threads
    moments = Moments(weights, runs if rounds else [], refits, method.rescales, threads)
    quota = math.ceil(rows_wanted(layer, method) / count)
    rng = np.random.default_rng([source.seed, source.ranks.rank])
    for_gains = max(_PRODUCTS_FOR_GAINS // weights.size, _FEWEST_ROWS_FOR_GAINS)
    for exact, rounded, spanned in sampled_windows(layer, batches, quota, rng):
        expected_rows = len(exact) * count // spanned
        moments.add(exact, rounded, stride_for_gains=max(expected_rows // for_gains, 1))
    return moments


def _shared_corrections(
    layer: CorrectableLayer, moments: Moments, method: Method, ranks: Ranks
) -> list[tuple[ir.Value, Array]]:
    """Compute the corrections on rank 0 and broadcast them, as another processor could round differently."""
    found = (
        [(name_of(value), array) for value, array in _corrections(layer, moments, method)]
        if ranks.leads
        else []
    )
    graph = layer.node.graph
    assert graph is not None
    return [(graph.initializers[name], array) for name, array in ranks.broadcast(found)]


def _corrections(
    layer: CorrectableLayer, moments: Moments, method: Method
) -> Iterator[tuple[ir.Value, Array]]:
    grid, weights = layer.weight.grid, moments.weights
    low, high = layer.weight.stored_range()
    if moments.runs:
        weights, low, high = _round(layer, moments, method)
        yield layer.parameter, layer.layout.as_weight(weights)
        yield from zip(layer.weight.range_variables, (low.ravel(), high.ravel()), strict=True)
    if layer.bias is not None:
        low, high = (end.reshape(*weights.shape[:2], -1) if end.ndim else end for end in (low, high))
        if layer.block_size is not None:
            low, high = (end[..., np.arange(weights.shape[2]) // layer.block_size] for end in (low, high))
        error = moments.mean_exact_output - times(
            grid.fake_quantize(NUMPY, weights, low, high), moments.mean_input
        )
        yield layer.bias, array_of(layer.bias) + error.ravel()


def _round(layer: CorrectableLayer, moments: Moments, method: Method) -> tuple[Array, Array, Array]:
    """Return the weights after GPTQ, and the ends of their ranges."""
    centred, weights, runs = layer.bias is not None, moments.weights, []
    for run, covariance in zip(
        moments.runs, moments.covariances(centred, method.damping_per_shortage), strict=True
    ):
        weights = moments.refitted(covariance, centred)
        runs.append((run, Compensator(covariance)))
    if method.rescales:
        weights = weights * moments.gains(centred)
    return round_rows(layer.weight.grid, weights, runs, layer.block_size)
