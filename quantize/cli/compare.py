"""The command `compare`."""

import gc
import logging
from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from quantize.data import ImageOptions, Samples, open_samples
from quantize.diagnosis.advice import advise
from quantize.diagnosis.examining import ExamineOptions, examine
from quantize.graph.files import open_model
from quantize.metrics.comparison import CompareOptions, Comparison, compare_models, default_session
from quantize.metrics.latency import time_in_turns
from quantize.pipeline.destinations import Destinations
from quantize.report.compare import CompareReport
from quantize.report.page import page_of
from quantize.report.summary import Summary
from quantize.runtime.progress import Progress
from quantize.training.history import History, recall_training
from rewrites.errors import QuantizeError
from rewrites.loading import source_files
from rewrites.options import Flag, check_count, options_among
from rewrites.saving import bytes_of, replacing
from rewrites.values import required_inputs

_GATE_MISSED = 1
_flag = partial(Flag, "report")

logger = logging.getLogger("onnx_qat")


@dataclass(frozen=True)
class ReportOptions:
    """The options that only `compare` takes."""

    html: Annotated[Path | None, _flag("also write the report as one self-contained page")] = None
    min_agreement: Annotated[
        float | None, _flag("exit with status 1 below this, such as 0.98", is_share=True)
    ] = None
    layer_samples: Annotated[
        int | None, _flag("for the figures by layer, which 0 leaves out (4 to 128, by the model's size)")
    ] = None
    batch_size: Annotated[int, _flag("of the run that is timed")] = 8

    def __post_init__(self) -> None:
        check_count("the batch size", self.batch_size, 1)
        check_count("the number of layer samples", self.layer_samples or 0, 0)


def compare(arguments: Namespace, progress: Progress) -> Summary:
    check_count("the number of threads", arguments.threads, 0)
    check_count("the seed", arguments.seed, 0)
    wanted = options_among(ReportOptions, vars(arguments))
    summary, report, samples = _compare_outputs(arguments, wanted, progress)
    assert summary.comparison is not None
    if wanted.min_agreement is not None:
        report.gate = wanted.min_agreement, _passes(summary.comparison, wanted.min_agreement)
        summary.exit_status = 0 if report.gate[1] else _GATE_MISSED
    if wanted.layer_samples != 0:
        # The weights of the models loaded so far sit in reference cycles.
        gc.collect()
        options = ExamineOptions(wanted.layer_samples, seed=arguments.seed, threads=arguments.threads)
        try:
            report.diagnosis = examine(arguments.float, arguments.quantized, samples, options, progress)
            report.advice = advise(
                summary.comparison, report.diagnosis, report.training, summary.exit_status != 0
            )
        except QuantizeError as error:
            logger.warning("the report has no figures by layer: %s", error)
    if wanted.html is not None:
        page = page_of(summary, report, arguments.float.name, arguments.quantized.name)
        with replacing(wanted.html) as draft:
            draft.write_text(page, encoding="utf-8")
        report.page = str(wanted.html)
    summary.findings = report
    return summary


def _compare_outputs(
    arguments: Namespace, wanted: ReportOptions, progress: Progress
) -> tuple[Summary, CompareReport, Samples]:
    files, training = _about(arguments.quantized)
    model = open_model(arguments.float)
    destinations = Destinations()
    destinations.reads(*files, *source_files(model), arguments.data)
    destinations.writes("output", wanted.html, "--html", suffix=".html")
    destinations.check()
    summary = Summary(float_bytes=bytes_of(source_files(model)), output_bytes=bytes_of(files))
    samples = open_samples(
        arguments.data, required_inputs(model.graph), options_among(ImageOptions, vars(arguments))
    )
    options = CompareOptions(arguments.label_output, threads=arguments.threads)
    session, indices = default_session(arguments.quantized, arguments.threads), list(range(len(samples)))
    summary.comparison = compare_models(
        model, arguments.quantized, samples, indices, options, progress, session
    )
    del model
    gc.collect()
    timed = next(samples.batches(indices[: wanted.batch_size], wanted.batch_size))
    report = CompareReport(None, training)
    try:
        *_, report.latency = time_in_turns(
            default_session(arguments.float, arguments.threads), session, timed
        )
    except QuantizeError as error:  # onnxruntime may refuse a float model whose faults our loader repairs.
        logger.warning("the report has no latency: %s", error)
    return summary, report, samples


def _about(path: Path) -> tuple[list[Path], History | None]:
    model = open_model(path)
    return source_files(model), recall_training(model)


def _passes(comparison: Comparison, least: float) -> bool:
    if comparison.agreement is None:
        raise QuantizeError(
            "--min-agreement needs an output with classes; name one with --label-output, "
            "or gate on sqnr_db from --json"
        )
    return comparison.agreement >= least
