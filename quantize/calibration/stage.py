"""The steps of calibration, in their order."""

import logging

import onnx_ir as ir

from quantize.calibration.correction import changes_rounding, correct_layers
from quantize.calibration.equalization import equalize
from quantize.calibration.mixed_precision import narrow_to_budget
from quantize.calibration.options import FINE_GRID_BITS, CalibrateOptions, CalibrationReport
from quantize.calibration.ranges import set_activation_ranges, set_weight_ranges
from quantize.calibration.sensitivity import SAMPLES_TO_PROBE
from quantize.calibration.source import Source
from quantize.calibration.widening import WIDENED_BITS, find_tensors_to_widen
from quantize.graph.modes import has_training_only_parts
from quantize.graph.quantizer import Quantizer, quantizers_in, thread_state, unthread_state
from quantize.graph.record import LEARNED_RANGES, Record, editing_record
from quantize.targets.registry import target_of
from rewrites.editing import prune
from rewrites.errors import QuantizeError
from rewrites.values import name_of

logger = logging.getLogger("onnx_qat")

# Each step uses at most this many samples.
_SAMPLES_TO_WIDEN, _SAMPLES_TO_CORRECT, _SAMPLES_TO_RECONSTRUCT = 8, 128, 512


def calibrate_in_place(model: ir.Model, options: CalibrateOptions, source: Source) -> CalibrationReport:
    """Set every range that is observed, learned or unset, from the float model."""
    graph, report = model.graph, CalibrationReport(len(source.indices))
    record = Record.of(graph)
    activations, weights = _adjustable(graph, record)
    correctable = _is_correctable(graph, record, options)
    corrects = correctable and options.calibrator == "auto"

    if corrects:
        report.equalized = equalize(model, set(activations), source.at_most(_SAMPLES_TO_CORRECT))
    if options.average_bits is not None:
        narrowed = narrow_to_budget(model, options.average_bits, source.at_most(SAMPLES_TO_PROBE))
        report.narrowed = [name_of(quantizer.x) for quantizer in narrowed]
    if options.reconstruct:
        for quantizer in weights:
            # With so few levels, one more level gains over half a decibel.
            if quantizer.grid.signed and quantizer.grid.num_bits < FINE_GRID_BITS:
                quantizer.use_lowest_level()
    searched = set_activation_ranges(model, activations, options.calibrator, source)
    searched += set_weight_ranges(model, weights, options.calibrator)
    if corrects:
        candidates = [q for q in quantizers_in(graph) if q.width_is_free and not q.is_weight]
        widened = find_tensors_to_widen(model, candidates, source.at_most(_SAMPLES_TO_WIDEN))
        for quantizer in widened:
            quantizer.set_width(WIDENED_BITS)
            logger.warning(
                "'%s' gets %d bits: at 8 it caused most of the error", quantizer.x.name, WIDENED_BITS
            )
        set_activation_ranges(model, [q for q in widened if not q.is_fixed], "auto", source)
        report.widened = [name_of(quantizer.x) for quantizer in widened]
    if corrects or options.reconstruct:
        limit = _SAMPLES_TO_RECONSTRUCT if options.reconstruct else _SAMPLES_TO_CORRECT
        layers = correct_layers(model, weights, options.reconstruct, source.at_most(limit))
        searched += [layer.weight for layer in layers if changes_rounding(layer, options.reconstruct)]
        report.compensated = [layer.node.name or "" for layer in layers]
    _stop_observing(graph, searched)
    return report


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
    with editing_record(graph) as record:
        unthread_state(graph, record)
        for quantizer in searched:
            quantizer.freeze()
            if quantizer.grid.rounding != "tensorflow":
                record.add_to(LEARNED_RANGES, *map(name_of, quantizer.range_variables))
        thread_state(graph, record)
        prune(graph, keep=record.originals.values())
