"""The steps of calibration, in their order."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantize.calibration.correction import Method, changes_rounding, correct_layers
from quantize.calibration.equalization import equalize
from quantize.calibration.language import Lessons, calibrate_language, is_for_language
from quantize.calibration.layers import CorrectableLayer, correctable_layers
from quantize.calibration.mixed_precision import narrow_to_budget
from quantize.calibration.observers import NO_SURVEY
from quantize.calibration.options import FINE_GRID_BITS, CalibrateOptions, CalibrationReport, Standing
from quantize.calibration.outliers import without_outliers
from quantize.calibration.precision.chooser import PrecisionChooser
from quantize.calibration.precision.editing import apply_choice, remove_quantizers
from quantize.calibration.precision.structure import Choice, activation_quantizers, structure_of
from quantize.calibration.precision.without_data import choice_without_data
from quantize.calibration.ranges import partners_of, set_activation_ranges, set_weight_ranges
from quantize.calibration.sensitivity import SAMPLES_TO_PROBE
from quantize.calibration.source import Source
from quantize.graph.modes import freeze_ranges, has_training_only_parts
from quantize.graph.quantizer import Quantizer, quantizers_in
from quantize.graph.record import LEARNED_RANGES, Record, editing_record
from quantize.targets.registry import target_of
from rewrites.collector import collector_slowed
from rewrites.errors import QuantizeError
from rewrites.values import Array, name_of

logger = logging.getLogger("onnx_qat")

# Each step uses at most this many samples.
_SAMPLES_TO_MEASURE, _SAMPLES_TO_CORRECT, _SAMPLES_TO_RECONSTRUCT = 32, 128, 512
# A mean error from n samples leaves at most 1/n of the error's variance as noise, so biases alone need fewer.
_SAMPLES_FOR_BIASES = 64
# The error that the activations may add, in the outputs' tolerances, for each attempt. The weights get the rest.
_BUDGETS = (0.5, 0.12, 0.0)
# An attempt that misses the tolerances takes the place of a faster one only if it has this much less error.
_LEAST_GAIN = 1.5
# Up to this width, the lowest level gains over half a decibel, which is worth an uneven grid.
_FEW_BITS = 4

# It says how a calibrated graph stands to the user's gate. All ranks call it.
Acceptance = Callable[[ir.Model], Standing]


@collector_slowed()
def calibrate_in_place(
    model: ir.Model,
    options: CalibrateOptions,
    source: Source,
    held_out: Source,
    accepts: Acceptance | None = None,
    lessons: Lessons | None = None,
    steps_follow: bool = False,
) -> tuple[CalibrationReport, dict[str, Array]]:
    """Set every range that is observed, learned or unset, from the float model.

    Beside the report, it returns the float parameters of the corrected layers from just before their correction.
    """
    graph, record = model.graph, Record.of(model.graph)
    activations, weights = _adjustable(graph, record)
    is_auto = options.calibrator == "auto"
    # Training changes the weights anyway, and would take thousands of steps to get where the corrections do.
    is_wanted = is_auto or ((steps_follow or options.reconstruct) and not is_for_language(model))
    corrects = _is_correctable(graph, record, options) and is_wanted
    if corrects and is_for_language(model):
        report = calibrate_language(model, options, source, {} if lessons is None else lessons)
        _stop_observing(graph, [q for q in quantizers_in(graph) if q in weights and not q.is_fixed])
        return report, {}
    if is_auto and activations:
        source = without_outliers(model, source)
    report = CalibrationReport(len(source.indices))

    survey = NO_SURVEY
    if corrects:
        partners = partners_of(activations, options.calibrator)
        report.equalized, survey = equalize(model, activations, partners, source.at_most(_SAMPLES_TO_CORRECT))
    if options.average_bits is not None:
        narrowed = narrow_to_budget(model, options.average_bits, source.at_most(SAMPLES_TO_PROBE))
        report.narrowed = [name_of(quantizer.x) for quantizer in narrowed]
    if corrects or options.reconstruct:
        most_bits = FINE_GRID_BITS - 1 if options.reconstruct else _FEW_BITS
        for quantizer in weights:
            if quantizer.grid.signed and quantizer.grid.num_bits <= most_bits:
                quantizer.set_grid(replace(quantizer.grid, narrow_range=False))
    _stop_observing(graph, set_activation_ranges(model, activations, options.calibrator, source, survey))
    # Such a chip compiles no empty tensor, and a cache that was always empty would have no range once it fills.
    empty = [each for each in activations if not np.any(each.stored_range())]
    if empty and target_of(graph).conventions.lacks_floats:
        remove_quantizers(graph, empty)

    held_out = held_out.at_most(_SAMPLES_TO_MEASURE)
    chooser = PrecisionChooser(model, source, held_out) if corrects and is_auto else None
    if chooser is None or not chooser.has_options:
        report.compensated, uncorrected = _calibrate_weights(model, options, source, corrects)
        return report, uncorrected
    best = _best_attempt(model, options, chooser, source, accepts)
    model.graph, report.compensated = best.model.graph, best.compensated
    report.precision = best.choice.precisions(chooser.structure)
    wide = (
        each
        for each in activation_quantizers(model.graph).items()
        if best.choice.form_of(each[0]) == "16-bit"
    )
    report.widened = [name_of(quantizer.x) for _, quantizer in wide]
    return report, best.uncorrected


def calibrate_without_data(model: ir.Model) -> CalibrationReport:
    """Give every activation a form that needs no range, and set the weights' ranges from the weights alone."""
    structure = structure_of(model.graph, target_of(model.graph))
    choice = choice_without_data(model.graph, structure)
    apply_choice(model, structure, choice, {})
    weights = _adjustable(model.graph, Record.of(model.graph))[1]
    _stop_observing(model.graph, set_weight_ranges(model, weights, "auto"))
    return CalibrationReport(0, precision=choice.precisions(structure))


@dataclass(frozen=True)
class _Attempt:
    model: ir.Model
    choice: Choice
    compensated: list[str]
    uncorrected: dict[str, Array]


def _best_attempt(
    model: ir.Model,
    options: CalibrateOptions,
    chooser: PrecisionChooser,
    source: Source,
    accepts: Acceptance | None,
) -> _Attempt:
    """Finish copies of the model with ever more precision, until one is good on the held-out samples."""
    # Coarse weights make an error that no activation can mend, so only a gate is then a reason to try again.
    has_fine_weights = all(
        q.grid.num_bits >= FINE_GRID_BITS for q in quantizers_in(model.graph) if q.is_weight
    )
    best, least, best_standing, tried = None, math.inf, Standing.MISSED, []
    thorough = replace(options, reconstruct=True) if _could_round_better(model.graph) else options
    # The first budget gets a second attempt if the rounding changes.
    for budget in (_BUDGETS[0], *_BUDGETS):
        if (choice := chooser.choose(budget), options) in tried:
            continue
        tried.append((choice, options))
        attempt = _finish(model.clone(), options, chooser, choice, source)
        can_improve = chooser.can_improve(choice) or options != thorough
        if best is None and not (can_improve and (has_fine_weights or accepts)):
            return attempt
        excess = chooser.error_of(attempt.model)
        logger.debug("budget %s: the error is %.2f times the tolerance", budget, excess)
        standing = Standing.SURELY_MET if accepts is None else accepts(attempt.model)
        if standing == Standing.SURELY_MET and (excess <= 1 or not has_fine_weights):
            return attempt
        if excess > 1:
            options = thorough
        gain = _LEAST_GAIN if standing == Standing.SURELY_MET else 1
        if best is None or (standing, least) > (best_standing, excess * gain):
            best, least, best_standing = attempt, excess, standing
    assert best is not None
    return best


def _could_round_better(graph: ir.Graph) -> bool:
    """Whether most layers go without GPTQ by default. It costs time in calibration, but none in the export."""
    layers = correctable_layers(graph)
    left_out = [changes_rounding(each, True) and not changes_rounding(each, False) for each in layers]
    return 2 * sum(left_out) > len(left_out)


def _finish(
    model: ir.Model, options: CalibrateOptions, chooser: PrecisionChooser, choice: Choice, source: Source
) -> _Attempt:
    apply_choice(model, chooser.structure, choice, chooser.rescalings)
    quantizers = [(each, choice.form_of(name)) for name, each in activation_quantizers(model.graph).items()]
    set_activation_ranges(
        model, [q for q, form in quantizers if form == "16-bit" and not q.is_fixed], "auto", source
    )
    # Observing would widen these ranges to where the function after them is flat.
    _stop_observing(model.graph, [quantizer for quantizer, form in quantizers if form == "rescaled"])
    return _Attempt(model, choice, *_calibrate_weights(model, options, source, corrects=True))


def _calibrate_weights(
    model: ir.Model, options: CalibrateOptions, source: Source, corrects: bool
) -> tuple[list[str], dict[str, Array]]:
    """Set the weights' ranges, then correct their layers. Return the names of those, and their earlier parameters."""
    earlier = {value: value.const_value for value in model.graph.initializers.values()}
    weights, layers = _adjustable(model.graph, Record.of(model.graph))[1], []
    searched = set_weight_ranges(model, weights, options.calibrator)
    if corrects or options.reconstruct:
        layers = [layer for layer in correctable_layers(model.graph) if layer.weight in weights]
        limit = _samples_to_correct(layers, options.reconstruct)
        layers = correct_layers(model, layers, Method(rounds_all=options.reconstruct), source.at_most(limit))
        searched += [layer.weight for layer in layers if changes_rounding(layer, options.reconstruct)]
    _stop_observing(model.graph, searched)
    parameters = [value for layer in layers for value in (layer.parameter, layer.bias) if value is not None]
    uncorrected = {
        name_of(value): tensor.numpy() for value in parameters if (tensor := earlier[value]) is not None
    }
    return [layer.node.name or "" for layer in layers], uncorrected


def _samples_to_correct(layers: list[CorrectableLayer], reconstructs: bool) -> int:
    if reconstructs:
        return _SAMPLES_TO_RECONSTRUCT
    return (
        _SAMPLES_TO_CORRECT if any(changes_rounding(each, False) for each in layers) else _SAMPLES_FOR_BIASES
    )


def _is_learned(quantizer: Quantizer, learned: set[str]) -> bool:
    return not quantizer.is_fixed and quantizer.range_variables[0].name in learned


def _adjustable(graph: ir.Graph, record: Record) -> tuple[list[Quantizer], set[Quantizer]]:
    """Return the activation and weight quantizers to calibrate. Learned weight ranges stay, as the weights fit them."""
    learned = set(record.collection(LEARNED_RANGES))
    activations = [
        q
        for q in quantizers_in(graph)
        if not q.is_weight and (q.is_observed or not q.has_seen_data or _is_learned(q, learned))
    ]
    return activations, {q for q in quantizers_in(graph) if q.is_weight and q.is_observed}


def _is_correctable(graph: ir.Graph, record: Record, options: CalibrateOptions) -> bool:
    """Whether the weights may be corrected. Raises if the options need that and it is impossible.

    Corrections start from the float weights, and quant_delay and live batch normalization need those unchanged.
    """
    if any(quantizer.imported for quantizer in quantizers_in(graph)):
        if options.reconstruct or options.average_bits is not None:
            raise QuantizeError(
                "the model keeps the scales that it came with; train it, or quantize the float model in its place"
            )
        return False
    is_fresh = not record.originals and all(
        q.is_observed or q.is_fixed for q in quantizers_in(graph) if q.is_weight
    )
    if not is_fresh and (options.reconstruct or options.average_bits is not None):
        raise QuantizeError(
            "this graph's weights were calibrated or trained already; start from the prepared graph"
        )
    is_for_deployment = record.target is not None and not target_of(graph).conventions.follows_tensorflow
    correctable = is_fresh and is_for_deployment and not has_training_only_parts(graph)
    if options.reconstruct and not correctable:
        raise QuantizeError(
            "reconstruction needs a deployment target, and a graph without quant_delay or live batch "
            "normalization; leave one or the other out"
        )
    return correctable


def _stop_observing(graph: ir.Graph, searched: list[Quantizer]) -> None:
    """Freeze the searched ranges, which observing would overwrite. Except for TensorFlow's, training learns them."""
    freeze_ranges(graph, searched)
    with editing_record(graph) as record:
        for quantizer in searched:
            if quantizer.grid.rounding != "tensorflow":
                record.add_to(LEARNED_RANGES, *map(name_of, quantizer.range_variables))
