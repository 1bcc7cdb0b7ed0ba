"""The public function that measures a quantized model against the float one. The command `compare` shares it."""

import gc
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from quantize.data import Data, DataOptions, Tokenizer
from quantize.data.image_options import Preprocess, Resize
from quantize.diagnosis.advice import advise
from quantize.diagnosis.examining import ExamineOptions
from quantize.graph.feeding import explaining_tokens, samples_for
from quantize.graph.files import finished, open_model, runnable
from quantize.graph.folders import model_file
from quantize.metrics.alignment import Alignment
from quantize.metrics.comparison import CompareOptions, default_session
from quantize.metrics.generation import time_tokens
from quantize.metrics.latency import time_in_turns
from quantize.pipeline.destinations import Destinations
from quantize.pipeline.measurement import Measurement
from quantize.report.compare import CompareReport
from quantize.report.page import page_of
from quantize.runtime.backend import Backend
from quantize.runtime.cpu.backend import CpuBackend
from quantize.runtime.progress import QUIET, Progress
from quantize.training.contradiction import contradiction
from quantize.training.history import History, recall_training
from rewrites.errors import QuantizeError
from rewrites.loading import ModelSource, source_files
from rewrites.options import Flag, check_count, check_share, options_among
from rewrites.saving import bytes_of, replacing, save_model

_TIMED_BATCH_SIZE = 8
# A gate that cannot be measured is refused after this many samples, and not after all.
_SAMPLES_TO_PROBE = 32
_flag = partial(Flag, "report")

logger = logging.getLogger("onnx_qat")


def compare(
    float_model: ModelSource,
    quantized: ModelSource,
    data: Data,
    *,
    html: str | os.PathLike[str] | None = None,
    min_agreement: float | None = None,
    layer_samples: int | None = None,
    batch_size: int = _TIMED_BATCH_SIZE,
    label_output: str | None = None,
    seed: int = 0,
    threads: int = 0,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bgr: bool = False,
    resize: Resize = "crop",
    preprocess: Preprocess | None = None,
    tokenizer: Tokenizer | None = None,
    sequence_length: int | None = None,
) -> CompareReport:
    """How close a quantized model is to the float one, how fast and how small, and where its error comes from.

    Args:
        float_model: The float model, or its file.
        quantized: Its export by this or any other tool, or that file.
        data: As for `calibrate`; so are `threads` and the options from `mean` on.
        html: A file that gets the report as one self-contained page.
        min_agreement: The report's `passed` says whether the agreement is at least this. A miss raises nothing.
        layer_samples: How many samples the figures by layer get; by default 4 to 128, by the model's size.
            0 leaves out those figures and the advice, which take most of the time.
        batch_size: The batch size of the run that is timed.
        label_output: The output that agreement and accuracy are measured on, if not the first.
        seed: Decides which samples the figures by layer get.
    """
    return run_comparison(float_model, quantized, data, dict(locals()), QUIET)


@dataclass(frozen=True)
class ReportOptions:
    """The options of `compare`. Those without a flag here have one elsewhere."""

    html: Annotated[
        str | os.PathLike[str] | None, _flag("also write the report as one self-contained page")
    ] = None
    min_agreement: Annotated[
        float | None, _flag("exit with status 1 below this, such as 0.98", is_share=True)
    ] = None
    layer_samples: Annotated[
        int | None, _flag("for the figures by layer, which 0 leaves out (4 to 128, by the model's size)")
    ] = None
    batch_size: Annotated[int, _flag("of the run that is timed")] = _TIMED_BATCH_SIZE
    label_output: str | None = None
    seed: int = 0
    threads: int = 0

    def __post_init__(self) -> None:
        check_count("the batch size", self.batch_size, 1)
        check_count("the number of layer samples", self.layer_samples or 0, 0)
        check_count("the number of threads", self.threads, 0)
        check_count("the seed", self.seed, 0)
        if self.min_agreement is not None:
            check_share("the least agreement", self.min_agreement)


def run_comparison(
    float_model: ModelSource, quantized: ModelSource, data: Data, given: Mapping[str, Any], progress: Progress
) -> CompareReport:
    """`given` holds the options, as flags or as keyword arguments."""
    options, reading = options_among(ReportOptions, given), options_among(DataOptions, given)
    with tempfile.TemporaryDirectory(prefix="onnx-qat-") as folder:
        original = _on_disk(float_model, Path(folder, "float.onnx"))
        export = _on_disk(quantized, Path(folder, "quantized.onnx"))
        report, measurement = _compare_outputs(original, export, data, options, reading, progress)
        if options.min_agreement is not None:
            _apply_gate(report, options.min_agreement)
        # A language model has hundreds of layers, each of which would take runs of its own.
        by_default = not measurement.samples.signature.predicts_tokens
        if options.layer_samples or (options.layer_samples is None and by_default):
            _add_layers(report, export, measurement, options)
    if options.html is not None:
        with replacing(Path(options.html)) as draft:
            draft.write_text(page_of(report, original.name, export.name), encoding="utf-8")
        report.html = os.fspath(options.html)
    return report


def _on_disk(source: ModelSource, spare: Path) -> Path:
    """A model in memory is measured as the file that `save` would write."""
    if isinstance(source, str | os.PathLike):
        return model_file(Path(source))
    save_model(finished(open_model(source)), spare)
    return spare


def _compare_outputs(
    original: Path, export: Path, data: Data, options: ReportOptions, reading: DataOptions, progress: Progress
) -> tuple[CompareReport, Measurement]:
    files, training = _about(export)
    model = open_model(original)
    destinations = Destinations()
    destinations.reads(*files, *source_files(model), data)
    destinations.writes("output", options.html, "--html", suffix=".html")
    destinations.check()
    sizes = bytes_of(source_files(model)), bytes_of(files)
    model = runnable(model)
    alignment = Alignment(model, CpuBackend(options.threads))
    given = samples_for(model, data, replace(reading, model_file=original), options.threads)
    samples, indices = alignment.samples(given), list(range(len(given)))
    labels_ignored = contradiction(
        alignment.pinned(model), samples, options.label_output, Backend(options.threads)
    )
    del model
    gc.collect()
    comparing = CompareOptions(options.label_output, labels_ignored is None, options.threads)
    measurement = Measurement(original, alignment, samples, indices, comparing, options.seed, progress)
    session = default_session(export, options.threads)
    if options.min_agreement is not None and len(indices) > _SAMPLES_TO_PROBE:
        probe = replace(measurement, indices=indices[:_SAMPLES_TO_PROBE], progress=QUIET)
        _required(probe.compare(export, session).agreement)
    with explaining_tokens(given):
        comparison = measurement.compare(export, session)
    report = CompareReport(
        **vars(comparison),
        float_bytes=sizes[0],
        output_bytes=sizes[1],
        labels_ignored=labels_ignored,
        training=training,
    )
    gc.collect()
    timed = next(given.batches(indices[: options.batch_size], options.batch_size))
    try:
        exact = default_session(original, options.threads)
        *_, report.latency = time_in_turns(exact, session, timed)
        report.token_latency = time_tokens(exact, session, given)
    except QuantizeError as error:  # onnxruntime may refuse a float model whose faults our loader repairs.
        logger.warning("the report has no latency: %s", error)
    return report, measurement


def _about(path: Path) -> tuple[list[Path], History | None]:
    model = open_model(path)
    return source_files(model), recall_training(model)


def _apply_gate(report: CompareReport, least: float) -> None:
    report.min_agreement, report.passed = least, _required(report.agreement) >= least


def _required(agreement: float | None) -> float:
    if agreement is None:
        raise QuantizeError(
            "--min-agreement needs an output with classes; name one with --label-output, "
            "or gate on the report's verdict or errors"
        )
    return agreement


def _add_layers(
    report: CompareReport, export: Path, measurement: Measurement, options: ReportOptions
) -> None:
    # The weights of the models loaded so far sit in reference cycles.
    gc.collect()
    examining = ExamineOptions(options.layer_samples, seed=options.seed, threads=options.threads)
    try:
        report.diagnosis = measurement.examine(export, examining)
    except QuantizeError as error:
        logger.warning("the report has no figures by layer: %s", error)
        return
    report.advice = advise(report, report.diagnosis, report.training, missed_gate=report.passed is False)
