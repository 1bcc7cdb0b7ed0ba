"""What each command does. All checks that need no work come first."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import fields
from typing import TypeVar

import onnx_ir as ir

from quantize.calibration.options import CalibrateOptions
from quantize.cli.compare import compare
from quantize.cli.writing import bytes_of, open_for_output, write_export, write_model
from quantize.comparison import default_session
from quantize.data import ImageOptions, Samples
from quantize.exporting import export_in_place
from quantize.files import open_model
from quantize.job import Job
from quantize.options import RewriteOptions
from quantize.plan_file import plan_as_toml, with_plan_file
from quantize.progress import Progress
from quantize.quantizer import quantizers_in
from quantize.record import Record
from quantize.report import Summary, plan_rows
from quantize.rewriter import make_plan, rewrite
from quantize.training.options import TrainOptions
from rewrites.loading import source_files
from rewrites.saving import replacing

_Options = TypeVar("_Options", RewriteOptions, CalibrateOptions, TrainOptions)


def _options(kind: type[_Options], arguments: Namespace) -> _Options:
    return kind(
        **{field.name: getattr(arguments, field.name) for field in fields(kind) if field.name in arguments}
    )


def _rewriting(arguments: Namespace) -> RewriteOptions:
    return with_plan_file(_options(RewriteOptions, arguments), arguments.plan)


def _job(model: ir.Model, arguments: Namespace, progress: Progress) -> Job:
    return Job(
        model, arguments.data, ImageOptions(arguments.mean, arguments.std), arguments.threads, progress
    )


def _about(graph: ir.Model) -> Summary:
    record, count = Record.of(graph.graph), sum(1 for _ in quantizers_in(graph.graph))
    return Summary(target=record.target, quantizers=count, left_float=record.left_float)


def quantize(arguments: Namespace, progress: Progress) -> Summary:
    exported, samples, summary = _calibrate_train_export(arguments, progress)
    return write_export(exported, samples, arguments, summary, progress)


def _calibrate_train_export(arguments: Namespace, progress: Progress) -> tuple[ir.Model, Samples, Summary]:
    rewriting, training = _rewriting(arguments), _options(TrainOptions, arguments)
    calibration = _options(CalibrateOptions, arguments)
    model = open_for_output(arguments.model, arguments)
    float_bytes = bytes_of(source_files(model))
    job = _job(rewrite(model, rewriting), arguments, progress)
    job.check_labels(training)
    summary = _about(job.model)
    summary.float_bytes = float_bytes
    summary.calibration = job.calibrate(calibration)
    summary.training = job.train(training)
    return export_in_place(job.model, arguments.format), job.samples, summary


def plan(arguments: Namespace, _: Progress) -> Summary:
    options = _rewriting(arguments)
    model = open_for_output(arguments.model, arguments) if arguments.output else open_model(arguments.model)
    made = make_plan(model, options).plan
    summary = Summary(target=options.target, quantizers=len(made.placements), plan=plan_rows(made))
    summary.left_float = {node.name or "": reason for node, reason in made.left_float.items()}
    if arguments.output:
        with replacing(arguments.output) as draft:
            draft.write_text(plan_as_toml(made), encoding="utf-8")
        summary.output = str(arguments.output)
    return summary


def prepare(arguments: Namespace, _: Progress) -> Summary:
    options = _rewriting(arguments)
    graph = rewrite(open_for_output(arguments.model, arguments), options)
    return write_model(graph, arguments, _about(graph))


def calibrate(arguments: Namespace, progress: Progress) -> Summary:
    job = _job(open_for_output(arguments.graph, arguments), arguments, progress)
    summary = _about(job.model)
    summary.calibration = job.calibrate(_options(CalibrateOptions, arguments))
    return write_model(job.model, arguments, summary)


def train(arguments: Namespace, progress: Progress) -> Summary:
    options = _options(TrainOptions, arguments)
    job = _job(open_for_output(arguments.graph, arguments), arguments, progress)
    summary = _about(job.model)
    summary.training = job.train(options)
    return write_model(job.model, arguments, summary)


def export(arguments: Namespace, _: Progress) -> Summary:
    graph = open_for_output(arguments.graph, arguments)
    summary = _about(graph)
    exported = export_in_place(graph, arguments.format)
    return write_model(exported, arguments, summary, lambda draft: default_session(draft, threads=1))


COMMANDS: dict[str, Callable[[Namespace, Progress], Summary]] = {
    command.__name__: command for command in (quantize, plan, prepare, calibrate, train, export, compare)
}
