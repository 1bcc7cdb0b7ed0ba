"""Writes the commands' models. Each is verified before it replaces anything."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx_ir as ir

from quantize.data import Samples
from quantize.exporting.stage import export_in_place
from quantize.graph.files import finished, open_model
from quantize.metrics.comparison import CompareOptions
from quantize.pipeline.destinations import refuse_replacing
from quantize.pipeline.export_warnings import FloatReference, warn_if_far, warn_if_slow
from quantize.pipeline.verification import Verification, check_file
from quantize.report.summary import Summary
from quantize.runtime.progress import Progress
from quantize.targets.registry import target_named
from quantize.training.split import Split
from rewrites.loading import source_files
from rewrites.saving import check_writable, data_file_of, save_model

# Without training, the closing figures come from this many samples, or from fewer if they are large.
_SUMMARY_SAMPLES, _FEWEST_SUMMARY_SAMPLES, _SUMMARY_BYTES = 128, 16, 20e6


def open_for_output(path: Path, arguments: Namespace) -> ir.Model:
    """Load a model, having made sure that the output can be written and would replace no input."""
    check_writable(arguments.output)
    model = open_model(path)
    inputs = [*source_files(model), *filter(None, (vars(arguments).get(name) for name in ("data", "plan")))]
    for written in filter(Path.exists, (arguments.output, data_file_of(arguments.output))):
        refuse_replacing(written, inputs, "-o")
    return model


def bytes_of(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.exists())


def write_model(
    model: ir.Model, arguments: Namespace, summary: Summary, inspect: Callable[[Path], object] | None = None
) -> Summary:
    def verify(draft: Path) -> None:
        check_file(draft)
        if inspect is not None:
            inspect(draft)
        summary.output, summary.output_bytes = str(arguments.output), bytes_of([draft, data_file_of(draft)])

    save_model(finished(model), arguments.output, arguments.external_data, verify)
    return summary


def write_export(
    model: ir.Model, samples: Samples, arguments: Namespace, summary: Summary, progress: Progress
) -> Summary:
    """Export the graph that `quantize` made, which is spent, then write, verify and measure the result."""
    reference = FloatReference(arguments.model, samples, arguments.seed, arguments.threads)
    if summary.training is not None and summary.training.held_out:
        others = None if arguments.validation_data is None else len(samples)
        summary.measured_on, indices = "held-out", Split.of(len(samples), arguments.seed, others).validation
    else:
        summary.measured_on = "given"
        indices = reference.some(_SUMMARY_SAMPLES, _FEWEST_SUMMARY_SAMPLES, _SUMMARY_BYTES)
    options = CompareOptions(arguments.label_output, arguments.loss != "distill", arguments.threads)
    verification = Verification(reference, indices)
    exported = verification.export(model, partial(export_in_place, format=arguments.format))

    def measure(draft: Path) -> None:
        summary.comparison = verification.measure(draft, options, progress)

    write_model(exported, arguments, summary, measure)
    assert summary.comparison is not None
    warn_if_far(arguments.output, summary.comparison, reference, progress)
    if _is_for_onnxruntime(summary.target):
        warn_if_slow(arguments.output, arguments.model, samples, verification.sample_outputs)
    return summary


def _is_for_onnxruntime(target: str | None) -> bool:
    """Other exports are not meant to be fast in it."""
    return target is None or (target != "tensorflow" and target_named(target).style == "onnxruntime")
