"""Calibrates a language model whose plan has only weights: rotation, dynamic activations, then GPTQ.

No step runs the whole model at once, and changed weights go to disk, so memory follows the largest layer.
"""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantize.calibration.correction import Method, correct_layers
from quantize.calibration.layers import CorrectableLayer, correctable_layers
from quantize.calibration.mixed_precision import narrow_to_budget
from quantize.calibration.options import FINE_GRID_BITS, CalibrateOptions, CalibrationReport, Precision
from quantize.calibration.precision.costs import dynamic_product_pays
from quantize.calibration.precision.editing import use_all_bits
from quantize.calibration.ranges import set_weight_ranges
from quantize.calibration.source import Source
from quantize.calibration.sweep import sweeping
from quantize.graph.dynamic import add_dynamic_quantizer
from quantize.graph.merged import first_step_of
from quantize.graph.modes import float_model
from quantize.graph.quantizer import Quantizer, quantizers_in
from quantize.graph.record import editing_record
from quantize.graph.roles import Roles
from quantize.graph.rotation import can_rotate, rotate
from quantize.operators.grid import Grid
from quantize.targets.options import DEFAULT_BITS
from quantize.targets.registry import target_of
from rewrites.builder import Builder
from rewrites.mapped import Spill, release_pages
from rewrites.values import Array, array_of, assign, input_of, name_of

_TOKENS_TO_ROTATE, _TOKENS_TO_PROBE = 2048, 2048
# GPTQ gets this many tokens at a high bit width, at a low one, and to reconstruct.
_TOKENS_FOR_FINE, _TOKENS_FOR_COARSE, _TOKENS_TO_RECONSTRUCT = 4096, 16384, 65536
_TOKENS_IN_A_BATCH = 1024
# Fine weights are not refitted, and GPTQ alone needs less damping against too few tokens.
_DAMPING_FOR_FINE = 0.2
# A channel that was silent on the samples must not be amplified without bound.
_SMALLEST_SHARE = 1e-3
_ROWS_AT_ONCE = 4096
_DYNAMIC_GRID = Grid(DEFAULT_BITS, rounding="onnx")


@dataclass(frozen=True)
class _Lesson:
    """What calibration made of one weight."""

    factors: Array | None
    weight: Array
    grid: Grid
    range: tuple[Array, Array]


# The decoders of one model hold the same weights, so one calibration serves all. The keys are digests of weights.
Lessons = dict[bytes, _Lesson]


def is_for_language(model: ir.Model) -> bool:
    return Roles.of(model.graph).predicts_tokens and all(q.is_weight for q in quantizers_in(model.graph))


def calibrate_language(
    model: ir.Model, options: CalibrateOptions, source: Source, lessons: Lessons
) -> CalibrationReport:
    """The caller must freeze the weights' ranges."""
    if not Roles.of(model.graph).shares_weights:
        return _calibrate(model, options, source, is_lesson=False)[0]
    digests = {name_of(q.source): _digest(q) for q in _weights(model)}
    report = CalibrationReport(len(source.indices))
    if not lessons.keys() >= set(digests.values()):
        first = first_step_of(model.clone())
        report, factors = _calibrate(first, options, source, is_lesson=True)
        for q in _weights(first):
            lesson = _Lesson(factors.get(q), array_of(q.source), q.grid, q.stored_range())
            lessons[digests[name_of(q.source)]] = lesson
    _adopt(model, {q: lessons[digests[name_of(q.source)]] for q in _weights(model)})
    return report


def _weights(model: ir.Model) -> list[Quantizer]:
    return [q for q in quantizers_in(model.graph) if q.is_weight and not q.is_fixed]


def _digest(weight: Quantizer) -> bytes:
    array, blocks = np.ascontiguousarray(array_of(weight.source)), weight.blocks
    form = array.shape, weight.grid, weight.axis, blocks and blocks.channel_axis, can_rotate(weight)
    return hashlib.sha256(repr(form).encode() + hashlib.sha256(array.data).digest()).digest()


def _adopt(model: ir.Model, lessons: dict[Quantizer, _Lesson]) -> None:
    op = Builder(model.graph)
    rotate(op, {q: each.factors for q, each in lessons.items() if each.factors is not None}, Spill())
    with editing_record(model.graph) as record:
        for quantizer, lesson in lessons.items():
            record.keep_original(op, quantizer.source)
            assign(quantizer.source, lesson.weight)
            quantizer.set_grid(lesson.grid)
            quantizer.set_range(*lesson.range)


def _calibrate(
    model: ir.Model, options: CalibrateOptions, source: Source, is_lesson: bool
) -> tuple[CalibrationReport, dict[Quantizer, Array]]:
    """A lesson holds only weights, so for one neither biases nor activations change."""
    graph, weights = model.graph, _weights(model)
    by_layer = replace(source, samples=source.samples.in_batches_of_tokens(_TOKENS_IN_A_BATCH))
    layers = correctable_layers(graph, with_tied=True)
    dynamic = [] if is_lesson else _dynamic_layers(graph, layers)
    is_coarse = options.average_bits is not None or any(q.grid.num_bits < FINE_GRID_BITS for q in weights)
    in_float = [each for each in layers if each not in dynamic and each.block_size is None]
    # Fine weights that a float product reads gain too little to pay for the rotation.
    rotated = [each for each in layers if (is_coarse or each not in in_float) and can_rotate(each.weight)]
    factors = _rotation_factors(model, rotated, by_layer.within_tokens(_TOKENS_TO_ROTATE))
    rotate(Builder(graph), factors, Spill())
    report = CalibrationReport(0, equalized=[name_of(q.source) for q in factors])
    if options.average_bits is not None:
        narrowed = narrow_to_budget(model, options.average_bits, source.within_tokens(_TOKENS_TO_PROBE))
        report.narrowed = [name_of(quantizer.source) for quantizer in narrowed]
    _quantize_inputs(Builder(graph), dynamic)
    use_all_bits({each.node.name or "" for each in in_float}, graph)
    forms: list[tuple[Precision, list[CorrectableLayer]]] = [("dynamic", dynamic), ("float", in_float)]
    report.precision = {each.node.name or "": form for form, members in forms for each in members}

    if target_of(graph).conventions.takes_negative_scales:
        for quantizer in (q for q in weights if q.blocks and q.grid.num_bits < FINE_GRID_BITS):
            quantizer.set_grid(Grid(quantizer.grid.num_bits, rounding="onnx"))
    # GPTQ searches its own ranges, so its weights need only valid ones until then.
    rounded = {each.weight for each in layers}
    set_weight_ranges(model, rounded, "minmax")
    set_weight_ranges(model, set(weights) - rounded, "auto")
    count = _TOKENS_FOR_COARSE if is_coarse else _TOKENS_FOR_FINE
    count = _TOKENS_TO_RECONSTRUCT if options.reconstruct else count
    method = Method(rounds_all=True, rows=count, rescales=False)
    method = method if is_coarse else replace(method, damping_per_shortage=_DAMPING_FOR_FINE)
    layers = [replace(each, bias=None) for each in layers] if is_lesson else layers
    by_layer = by_layer.within_tokens(count)
    report.compensated = [each.node.name or "" for each in correct_layers(model, layers, method, by_layer)]
    report.calibration_samples = len(by_layer.indices)
    return report, factors


def _by_input(layers: list[CorrectableLayer]) -> dict[ir.Value, list[CorrectableLayer]]:
    groups: dict[ir.Value, list[CorrectableLayer]] = {}
    for layer in layers:
        groups.setdefault(input_of(layer.node, 0), []).append(layer)
    return groups


def _dynamic_layers(graph: ir.Graph, layers: list[CorrectableLayer]) -> list[CorrectableLayer]:
    """Return the layers for which an integer kernel pays. The kernel for blocks rounds its input by itself."""
    if not target_of(graph).conventions.runs_in_onnxruntime:
        return []
    products = [each for each in layers if each.block_size is None and can_rotate(each.weight)]

    def pays(group: list[CorrectableLayer]) -> bool:
        width = sum(each.layout.output_channels for each in group)
        return dynamic_product_pays(group[0].layout.input_channels, width)

    return [layer for group in _by_input(products).values() if pays(group) for layer in group]


def _quantize_inputs(op: Builder, layers: list[CorrectableLayer]) -> None:
    for x, group in _by_input(layers).items():
        rounded = add_dynamic_quantizer(op, x, _DYNAMIC_GRID, f"{group[0].node.name}/dynamic_quant")
        for layer in group:
            layer.node.replace_input_with(0, rounded)
    op.graph.sort()


def _rotation_factors(
    model: ir.Model, layers: list[CorrectableLayer], source: Source
) -> dict[Quantizer, Array]:
    """Return the factors that leave each channel equally large in the input and in the weights, with random signs.

    Without the signs, a Hadamard matrix would gather an offset that all channels share into one of them.
    """
    exact = float_model(model, original=False)
    factors: dict[Quantizer, Array] = {}
    inputs = {node.name: node.inputs[0] for node in exact.graph if node.inputs}
    groups, rng = _by_input(layers).values(), np.random.default_rng(source.seed)
    source.progress.start("Rotating", len(groups))
    with sweeping(exact, source.share()) as sweep:
        for group in groups:
            x, width = inputs[group[0].node.name], group[0].layout.input_channels
            assert x is not None
            own = sum((_shares(each.reshape(-1, width)) for each in sweep.arrays(x)), np.zeros(width))
            of_input = np.sum(source.ranks.gather(own), axis=0)
            of_weights = sum((_shares(each.matrices()[0, ..., 0]) for each in group), np.zeros(width))
            sizes = (_floored(of_input) / _floored(of_weights)) ** 0.25 * rng.choice([-1, 1], width)
            factors |= dict.fromkeys((each.weight for each in group), sizes.astype(np.float32))
            release_pages()
            source.progress.advance(1)
    return factors


def _shares(rows: Array) -> Array:
    """Sum each column's share of its row's energy. So the huge first token of many models counts as one."""
    total = np.zeros(rows.shape[1])
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        squares = np.square(rows[start : start + _ROWS_AT_ONCE], dtype=np.float64)
        total += np.nan_to_num(squares / np.maximum(squares.sum(axis=1, keepdims=True), 1e-300)).sum(axis=0)
    return total


def _floored(shares: Array) -> Array:
    usual = float(np.median(shares[shares > 0])) if shares.any() else 1.0
    return np.asarray(shares / usual + _SMALLEST_SHARE)
