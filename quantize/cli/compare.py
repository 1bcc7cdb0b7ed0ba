"""The command `compare`."""

import gc
import logging
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from quantize.cli.writing import bytes_of
from quantize.data import ImageOptions, Samples, open_samples
from quantize.diagnosis.advice import advise
from quantize.diagnosis.examining import ExamineOptions, examine
from quantize.graph.files import open_model
from quantize.metrics.comparison import CompareOptions, Comparison, compare_models, default_session
from quantize.metrics.latency import time_in_turns
from quantize.pipeline.destinations import refuse_replacing
from quantize.report.compare import CompareReport
from quantize.report.page import page_of
from quantize.report.summary import Summary
from quantize.runtime.progress import Progress
from quantize.training.history import History, recall_training
from rewrites.errors import QuantizeError
from rewrites.loading import source_files
from rewrites.options import check_count
from rewrites.saving import check_writable, replacing
from rewrites.values import required_inputs

_GATE_MISSED = 1

logger = logging.getLogger("onnx_qat")


def _share(text: str) -> float:
    try:
        # Moving the point in the text gives the very number that 0.985 would, which a division may not.
        share = float(f"{text[:-1]}e-2" if text.endswith("%") else text)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise ArgumentTypeError(f"'{text}' is not a share such as 0.98 or 98%")
    return share


def compare_flags(parser: ArgumentParser) -> None:
    """The flags that only `compare` takes."""
    add = parser.add_argument_group("report").add_argument
    add("--html", type=Path, metavar="FILE", help="also write the report as one self-contained page")
    add("--min-agreement", type=_share, metavar="X", help="exit with status 1 below this, such as 0.98")
    add(
        "--layer-samples",
        type=int,
        metavar="N",
        help="for the figures by layer, which 0 leaves out (4 to 128, by the model's size)",
    )
    add("--batch-size", type=int, default=8, metavar="N", help="of the run that is timed (%(default)s)")


def compare(arguments: Namespace, progress: Progress) -> Summary:
    check_count("the number of threads", arguments.threads, 0)
    check_count("the seed", arguments.seed, 0)
    check_count("the batch size", arguments.batch_size, 1)
    check_count("the number of layer samples", arguments.layer_samples or 0, 0)
    summary, report, samples = _compare_outputs(arguments, progress)
    assert summary.comparison is not None
    if arguments.min_agreement is not None:
        report.gate = arguments.min_agreement, _passes(summary.comparison, arguments.min_agreement)
        summary.exit_status = 0 if report.gate[1] else _GATE_MISSED
    if arguments.layer_samples != 0:
        # The weights of the models so far sit in reference cycles.
        gc.collect()
        options = ExamineOptions(arguments.layer_samples, seed=arguments.seed, threads=arguments.threads)
        try:
            report.diagnosis = examine(arguments.float, arguments.quantized, samples, options, progress)
            report.advice = advise(
                summary.comparison, report.diagnosis, report.training, summary.exit_status != 0
            )
        except QuantizeError as error:
            logger.warning("the report has no figures by layer: %s", error)
    if arguments.html is not None:
        page = page_of(summary, report, arguments.float.name, arguments.quantized.name)
        with replacing(arguments.html) as draft:
            draft.write_text(page, encoding="utf-8")
        report.page = str(arguments.html)
    summary.findings = report
    return summary


def _compare_outputs(arguments: Namespace, progress: Progress) -> tuple[Summary, CompareReport, Samples]:
    files, training = _about(arguments.quantized)
    model = open_model(arguments.float)
    if arguments.html is not None:
        check_writable(arguments.html)
        inputs = [*files, *source_files(model), arguments.data]
        if (
            arguments.html.resolve().is_relative_to(arguments.data.resolve())
            and arguments.html.suffix != ".html"
        ):
            inputs.append(arguments.html)
        if arguments.html.exists():
            refuse_replacing(arguments.html, inputs, "--html")
    summary = Summary(float_bytes=bytes_of(source_files(model)), output_bytes=bytes_of(files))
    samples = open_samples(
        arguments.data, required_inputs(model.graph), ImageOptions(arguments.mean, arguments.std)
    )
    options = CompareOptions(arguments.label_output, threads=arguments.threads)
    session, indices = default_session(arguments.quantized, arguments.threads), list(range(len(samples)))
    summary.comparison = compare_models(
        model, arguments.quantized, samples, indices, options, progress, session
    )
    del model
    gc.collect()
    timed = next(samples.batches(indices[: arguments.batch_size], arguments.batch_size))
    report = CompareReport(None, training)
    try:
        *_, report.latency = time_in_turns(
            default_session(arguments.float, arguments.threads), session, timed
        )
    except QuantizeError as error:  # We repair faults in a float model that onnxruntime refuses.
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
