"""Writes the commands' models. Each is verified before it replaces anything."""

import gc
import logging
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_ir as ir

from quantize.calibration.source import spread_sample
from quantize.comparison import CompareOptions, compare_models
from quantize.data import Samples
from quantize.files import finished, open_model
from quantize.progress import Progress
from quantize.report import Summary
from quantize.training.split import Split
from rewrites.errors import QuantizeError, one_line
from rewrites.loading import source_files
from rewrites.saving import check_writable, data_file_of, save_model

# Without training, the closing figures come from this many samples, or from fewer if they are large.
_SUMMARY_SAMPLES, _FEWEST_SUMMARY_SAMPLES, _SUMMARY_BYTES = 128, 16, 20e6
_POOR_SQNR_DB = 6

logger = logging.getLogger("onnx_qat")


def open_for_output(path: Path, arguments: Namespace) -> ir.Model:
    """Load a model, having made sure that the output can be written and would replace no input."""
    check_writable(arguments.output)
    model = open_model(path)
    inputs = [*source_files(model), *filter(None, (vars(arguments).get(name) for name in ("data", "plan")))]
    for written in filter(Path.exists, (arguments.output, data_file_of(arguments.output))):
        if any(each.exists() and written.samefile(each) for each in inputs):
            raise QuantizeError(f"the output would replace the input '{written}'; choose another name for -o")
    return model


def bytes_of(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.exists())


def write_model(
    model: ir.Model, arguments: Namespace, summary: Summary, inspect: Callable[[Path], object] | None = None
) -> Summary:
    def verify(draft: Path) -> None:
        try:
            onnx.checker.check_model(draft)
        except onnx.checker.ValidationError as error:
            raise QuantizeError(
                f"the result fails ONNX's checker ({one_line(error)}); check the input model"
            ) from error
        if inspect is not None:
            inspect(draft)
        summary.output, summary.output_bytes = str(arguments.output), bytes_of([draft, data_file_of(draft)])

    save_model(finished(model), arguments.output, arguments.external_data, verify)
    return summary


def write_export(
    exported: ir.Model, samples: Samples, arguments: Namespace, summary: Summary, progress: Progress
) -> Summary:
    """Write the result of `quantize`, and measure it."""
    if summary.training is not None and summary.training.held_out:
        summary.measured_on, indices = "held-out", Split.of(len(samples), arguments.seed).judging
    else:
        summary.measured_on, indices = "given", _summary_indices(samples, arguments.seed)
    options = CompareOptions(arguments.label_output, arguments.loss != "distill", arguments.threads)
    # The training graph's weights sit in reference cycles, and the comparison is about to load them again.
    gc.collect()

    def measure(draft: Path) -> None:
        summary.comparison = compare_models(
            open_model(arguments.model), draft, samples, indices, options, progress
        )

    write_model(exported, arguments, summary, measure)
    for name, decibels in summary.comparison.sqnr_db.items() if summary.comparison else ():
        if decibels is None or decibels < _POOR_SQNR_DB:
            logger.warning(
                "the output '%s' is far from the float model's; try more bits, --steps or --skip", name
            )
    return summary


def _summary_indices(samples: Samples, seed: int) -> list[int]:
    size = sum(array.nbytes for array in next(samples.batches([0], 1)).inputs.values())
    limit = max(min(_SUMMARY_SAMPLES, int(_SUMMARY_BYTES / max(size, 1))), _FEWEST_SUMMARY_SAMPLES)
    return spread_sample(len(samples), limit, seed)
