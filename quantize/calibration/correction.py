"""Bias correction and GPTQ, which bring each layer's output back to the float model's.

Each layer is corrected on the inputs that the quantized layers before it produce. Its bias absorbs the mean
error. Its weights may be rounded by GPTQ. They are first scaled so that each channel keeps its spread, or at a
low bit width refitted by least squares.
"""

import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantize.calibration.gptq import Compensator, round_rows
from quantize.calibration.layers import CorrectableLayer, correctable_layers
from quantize.calibration.moments import Moments, times
from quantize.calibration.options import FINE_GRID_BITS
from quantize.calibration.source import Source
from quantize.calibration.sweep import Sweep
from quantize.graph.modes import float_model, leave_training
from quantize.graph.quantizer import Quantizer
from quantize.graph.record import editing_record
from quantize.graph.roles import Roles, positions_in
from quantize.operators.grid import NUMPY
from quantize.runtime.ranks import Ranks
from rewrites.builder import Builder
from rewrites.errors import QuantizeError
from rewrites.layers import LINEAR_OPS
from rewrites.values import Array, array_of, assign, input_of, is_op, name_of

# A layer is corrected on this many output positions, or on more if a wide layer is reconstructed.
_ROWS = 16384
_ROWS_PER_INPUT = 16
_FEWEST_ROWS = 16
# With fewer rows, adding to a covariance takes longer than computing what to add.
_ROWS_AT_ONCE = 1024
# GPTQ compensates errors only within runs of this many inputs, which bounds time and memory.
_WIDEST_RUN, _WIDEST_RUN_TO_RECONSTRUCT = 1152, 5120


def correct_layers(
    model: ir.Model, weights: set[Quantizer], reconstruct: bool, source: Source
) -> list[CorrectableLayer]:
    """Correct these weights' layers in place and return them. The caller must freeze the ranges that GPTQ set."""
    quantized = model.clone()
    leave_training(quantized.graph)
    exact = float_model(quantized, original=False)
    inputs = [
        {node.name: input_of(node, 0) for node in each.graph if is_op(node, *LINEAR_OPS)}
        for each in (exact, quantized)
    ]
    layers = [layer for layer in correctable_layers(model.graph) if layer.weight in weights]
    layers = [layer for layer in layers if layer.bias is not None or changes_rounding(layer, reconstruct)]
    ranks, own = source.ranks, source.share()
    roles = Roles.of(model.graph)
    masks = [roles.real_tokens(batch.inputs) for batch in own.batches()]
    batch_count = sum(ranks.gather(len(masks)))
    op, done = Builder(model.graph), []
    source.progress.start("Reconstructing" if reconstruct else "Correcting", len(layers))
    try:
        with (
            tempfile.TemporaryDirectory() as one,
            tempfile.TemporaryDirectory() as other,
            editing_record(op.graph) as record,
        ):
            sweeps = Sweep(exact, own, Path(one)), Sweep(quantized, own, Path(other))
            for layer in layers:
                ends = (s.arrays(x[layer.node.name]) for s, x in zip(sweeps, inputs, strict=True))
                pairs = zip(*ends, masks, strict=True) if masks else ()
                rng = np.random.default_rng([source.seed, ranks.rank])
                moments = _gather(layer, pairs, batch_count, reconstruct, rng)
                moments.merge(ranks)
                if moments.count >= _FEWEST_ROWS:
                    for parameter, array in _shared_corrections(layer, moments, ranks):
                        if parameter not in layer.weight.range_variables:
                            record.keep_original(op, parameter)
                        assign(parameter, array)
                        assign(quantized.graph.initializers[name_of(parameter)], array)
                    done.append(layer)
                source.progress.advance(1)
    except OSError as error:
        raise QuantizeError(
            f"cannot keep activations in '{tempfile.gettempdir()}' ({error.strerror or error}); "
            "point TMPDIR at a larger disk, or use fewer calibration samples"
        ) from error
    return done


def changes_rounding(layer: CorrectableLayer, reconstruct: bool) -> bool:
    """Whether GPTQ rounds the weight. A convolution gains at any bit width, as neighbouring pixels correlate."""
    if not layer.weight.grid.signed or layer.weight.grid.is_float8 or layer.weight.axis is None:
        return False
    return reconstruct or layer.is_conv or layer.weight.grid.num_bits < FINE_GRID_BITS


def _gather(
    layer: CorrectableLayer,
    batches: Iterable[tuple[Array, Array, Array | None]],
    count: int,
    reconstruct: bool,
    rng: np.random.Generator,
) -> Moments:
    """Accumulate the moments of this rank's batches. `count` is the number of batches on all ranks."""
    matrices = layer.matrices()
    groups, outputs, width = *matrices.shape[:2], math.prod(matrices.shape[2:])
    length = math.ceil(
        width / math.ceil(width / (_WIDEST_RUN_TO_RECONSTRUCT if reconstruct else _WIDEST_RUN))
    )
    runs = [slice(start, start + length) for start in range(0, width, length)]
    rounds = changes_rounding(layer, reconstruct)
    # At a high bit width the error is so small that a refit mostly overfits the samples.
    refits = rounds and len(runs) == 1 and layer.weight.grid.num_bits < FINE_GRID_BITS
    moments = Moments(matrices.reshape(groups, outputs, width), runs if rounds else [], refits)
    quota = math.ceil(max(_ROWS, _ROWS_PER_INPUT * length) / count)
    waiting: list[list[Array]] = []

    def add_waiting() -> None:
        moments.add(*(np.concatenate(parts).swapaxes(0, 1) for parts in zip(*waiting, strict=True)))
        waiting.clear()

    for exact, rounded, mask in batches:
        views = layer.windows(exact), layer.windows(rounded)
        positions = views[0].shape[: max(exact.ndim - 1, 1)]
        real = None if layer.is_conv else positions_in(exact, mask)
        available = np.arange(math.prod(positions)) if real is None else np.flatnonzero(real)
        if available.size:
            picked = np.unravel_index(np.sort(rng.permutation(available)[:quota]), positions)
            waiting.append([view[picked].reshape(-1, groups, width) for view in views])
        if sum(len(rows) for rows, _ in waiting) >= _ROWS_AT_ONCE:
            add_waiting()
    if waiting:
        add_waiting()
    return moments


def _shared_corrections(
    layer: CorrectableLayer, moments: Moments, ranks: Ranks
) -> list[tuple[ir.Value, Array]]:
    """Compute the corrections on rank 0 and broadcast them, as another processor could round differently."""
    found = [(name_of(value), array) for value, array in _corrections(layer, moments)] if ranks.leads else []
    graph = layer.node.graph
    assert graph is not None
    return [(graph.initializers[name], array) for name, array in ranks.broadcast(found)]


def _corrections(layer: CorrectableLayer, moments: Moments) -> Iterator[tuple[ir.Value, Array]]:
    grid, weights = layer.weight.grid, moments.weights
    low, high = layer.weight.stored_range()
    if moments.runs:
        weights, high = _round(layer, moments)
        low = -high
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


def _round(layer: CorrectableLayer, moments: Moments) -> tuple[Array, Array]:
    """Return the weights after GPTQ, and the upper ends of their ranges."""
    centred, weights, runs = layer.bias is not None, moments.weights, []
    for run, covariance in zip(moments.runs, moments.covariances(centred), strict=True):
        weights = moments.refitted(covariance, centred)
        runs.append((run, Compensator(covariance)))
    return round_rows(layer.weight.grid, weights * moments.gains(centred), runs, layer.block_size)
