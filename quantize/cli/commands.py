"""What each command does. All checks that need no work come first."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from quantize.calibration.options import CalibrateOptions
from quantize.cli.compare import compare
from quantize.cli.writing import bytes_of, open_for_output, write_export, write_model
from quantize.data import ImageOptions
from quantize.exporting.stage import export_in_place
from quantize.graph.files import open_model
from quantize.graph.quantizer import quantizers_in
from quantize.graph.record import Record
from quantize.metrics.comparison import default_session
from quantize.pipeline.job import Job
from quantize.planning.plan_file import plan_as_toml, with_plan_file
from quantize.planning.rewriter import make_plan, rewrite
from quantize.report.summary import Summary, plan_rows
from quantize.runtime.progress import Progress
from quantize.runtime.ranks import Ranks
from quantize.targets.options import RewriteOptions
from quantize.training.options import TrainOptions
from rewrites.options import options_among
from rewrites.saving import data_file_of, replacing


def _rewriting(arguments: Namespace) -> RewriteOptions:
    return with_plan_file(options_among(RewriteOptions, vars(arguments)))


def _job(
    path: Path,
    arguments: Namespace,
    progress: Progress,
    ranks: Ranks,
    rewriting: RewriteOptions | None = None,
    training: TrainOptions | None = None,
) -> Job:
    # The other ranks may be on machines that lack the output's folder.
    model = open_for_output(path, arguments) if ranks.leads else open_model(path)
    images = ImageOptions(arguments.mean, arguments.std)
    job = Job(model, arguments.data, images, arguments.threads, progress, ranks, rewriting, training)
    job.files.reads(vars(arguments).get("plan"))
    job.files.writes("output", arguments.output)
    if arguments.external_data or data_file_of(arguments.output).is_file():
        job.files.writes("output", data_file_of(arguments.output))
    return job


def _about(graph: ir.Model) -> Summary:
    record, count = Record.of(graph.graph), sum(1 for _ in quantizers_in(graph.graph))
    return Summary(target=record.target, quantizers=count, left_float=record.left_float)


def quantize(arguments: Namespace, progress: Progress, ranks: Ranks) -> Summary:
    training = options_among(TrainOptions, vars(arguments))
    calibration = options_among(CalibrateOptions, vars(arguments))
    job = _job(arguments.model, arguments, progress, ranks, _rewriting(arguments), training)
    summary = _about(job.model)
    summary.float_bytes, summary.quantized_input = bytes_of(job.model_files), job.came_quantized
    summary.training = job.train(training, calibration)
    summary.calibration = job.calibration
    if not ranks.leads:
        return summary
    if training.loss_graph is not None and not job.labels_fit(training.label_output):
        # Under this loss, the summary passes over the labels.
        arguments = Namespace(**vars(arguments) | {"loss": "distill"})
    samples = job.validation if job.validation and summary.training else job.samples
    return write_export(job.model, samples, arguments, summary, progress)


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


def calibrate(arguments: Namespace, progress: Progress, ranks: Ranks) -> Summary:
    job = _job(arguments.graph, arguments, progress, ranks)
    summary = _about(job.model)
    summary.calibration = job.calibrate(options_among(CalibrateOptions, vars(arguments)))
    return write_model(job.model, arguments, summary) if ranks.leads else summary


def train(arguments: Namespace, progress: Progress, ranks: Ranks) -> Summary:
    options = options_among(TrainOptions, vars(arguments))
    job = _job(arguments.graph, arguments, progress, ranks)
    summary = _about(job.model)
    summary.training = job.train(options)
    return write_model(job.model, arguments, summary) if ranks.leads else summary


def export(arguments: Namespace, _: Progress) -> Summary:
    graph = open_for_output(arguments.graph, arguments)
    summary = _about(graph)
    exported = export_in_place(graph, arguments.format)
    return write_model(exported, arguments, summary, lambda draft: default_session(draft, threads=1))


_SHARED = {command.__name__: command for command in (quantize, calibrate, train)}
_FOR_THE_LEADER: dict[str, Callable[[Namespace, Progress], Summary]] = {
    command.__name__: command for command in (plan, prepare, export, compare)
}


def run_command(arguments: Namespace, progress: Progress, ranks: Ranks) -> Summary:
    """Only the leader's summary is complete."""
    with ranks.together():
        if arguments.command in _SHARED:
            return replace(_SHARED[arguments.command](arguments, progress, ranks), ranks=ranks.size)
        return _FOR_THE_LEADER[arguments.command](arguments, progress) if ranks.leads else Summary()
