"""Quantizes a model for which there are no samples: integer weights, with dynamic or float activations."""

from dataclasses import fields

import onnx_ir as ir

from quantize.calibration.stage import calibrate_without_data
from quantize.data import DataOptions
from quantize.exporting.stage import require_quantizers
from quantize.graph.quantizer import count_quantizers, quantizers_in
from quantize.pipeline.quantizing import Outcome, QuantizeOptions
from quantize.pipeline.writing import ModelFile, export_checked
from quantize.targets.registry import target_of
from rewrites.errors import QuantizeError


def refuse_options_for_data(options: QuantizeOptions, reading: DataOptions) -> None:
    """Raise for an option that would be ignored."""
    given = reading.given + reading.given_for_text + (["steps"] if options.training.steps else [])
    for each in (options.calibration, options.training, options.gate):
        given += [
            field.name
            for field in fields(each)
            if field.name not in ("steps", "seed") and _is_set(getattr(each, field.name), field.default)
        ]
    rewriting = options.rewriting
    given += [name for name in ("activation_bits", "float8", "quant_delay") if getattr(rewriting, name)]
    given += ["activation_bits" for rule in rewriting.rules if rule.settings.activation_bits]
    given += ["batch_norm"] if rewriting.batch_norm == "live" else []
    given += ["device"] if options.device != "cpu" else []
    if options.gate.min_agreement == 0:
        given.remove("min_agreement")
    if given:
        raise QuantizeError(f"--{given[0].replace('_', '-')} needs samples; pass --data, or leave it out")


def _is_set(value: object, default: object) -> bool:
    if default is None:
        return value is not None
    return bool(value) if default == () else value != default


def quantize_without_data(graph: ir.Model, options: QuantizeOptions, file: ModelFile | None) -> Outcome:
    """Export a training graph that has seen no data. It is modified in place."""
    require_quantizers(graph)
    target, quantizers = target_of(graph.graph), list(quantizers_in(graph.graph))
    if any(each.imported for each in quantizers):
        raise QuantizeError("the model is quantized already; pass --data to go on from its scales")
    if target.conventions.integers_everywhere or target.conventions.follows_tensorflow:
        raise QuantizeError(f"the target '{target.name}' needs a range for every activation; pass --data")
    report = calibrate_without_data(graph)
    outcome = Outcome(None, report, measured_on="nothing", quantizers=count_quantizers(graph.graph))
    outcome.export = export_checked(graph, options.export, file)
    return outcome
