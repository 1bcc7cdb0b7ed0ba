"""The commands. Each makes its cheap checks before it starts any slow work."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from quantize.calibration.options import CalibrateOptions
from quantize.cli.compare import compare
from quantize.data import ImageOptions
from quantize.graph.files import open_model
from quantize.graph.quantizer import quantizers_in
from quantize.graph.record import Record
from quantize.metrics.comparison import CompareOptions
from quantize.pipeline.destinations import Destinations
from quantize.pipeline.export_warnings import FloatReference
from quantize.pipeline.job import Job
from quantize.pipeline.verification import Measurement
from quantize.pipeline.writing import ModelFile, export_checked, write_checked
from quantize.planning.plan_file import plan_as_toml, with_plan_file
from quantize.planning.rewriter import make_plan, rewrite
from quantize.report.plan_table import plan_rows
from quantize.report.summary import Summary
from quantize.runtime.progress import Progress
from quantize.runtime.ranks import Ranks
from quantize.targets.options import RewriteOptions
from quantize.training.options import TrainOptions
from quantize.training.split import Split
from rewrites.loading import source_files
from rewrites.options import options_among
from rewrites.saving import bytes_of, replacing

# Without held-out samples, the summary is measured on 128, or on as few as 16 if they would exceed 20 MB.
_SUMMARY_SAMPLES = 128, 16, 20e6


def _rewriting(arguments: Namespace) -> RewriteOptions:
    return with_plan_file(options_among(RewriteOptions, vars(arguments)))


def _open(path: Path, arguments: Namespace, files: Destinations) -> ir.Model:
    """Load a model, and make sure that the command's output can be written and would replace no input."""
    model = open_model(path)
    files.reads(*source_files(model), *(vars(arguments).get(name) for name in ("data", "plan")))
    if "external_data" in arguments:
        files.writes_model(arguments.output, arguments.external_data)
    else:
        files.writes("output", arguments.output, "-o")
    files.check()
    return model


def _job(
    path: Path,
    arguments: Namespace,
    progress: Progress,
    ranks: Ranks,
    rewriting: RewriteOptions | None = None,
    training: TrainOptions | None = None,
) -> Job:
    files, images = Destinations(), ImageOptions(arguments.mean, arguments.std)
    # The other ranks may be on machines that lack the output's folder.
    model = _open(path, arguments, files) if ranks.leads else open_model(path)
    return Job(model, arguments.data, images, arguments.threads, progress, ranks, rewriting, training, files)


def _write_graph(graph: ir.Model, arguments: Namespace, summary: Summary) -> Summary:
    size = write_checked(graph, ModelFile(arguments.output, arguments.external_data))
    return replace(summary, output=str(arguments.output), output_bytes=size)


def _write_export(
    graph: ir.Model, arguments: Namespace, summary: Summary, measurement: Measurement | None = None
) -> Summary:
    file = ModelFile(arguments.output, arguments.external_data)
    written = export_checked(graph, arguments.format, file, measurement)
    return replace(
        summary, output=str(file.path), output_bytes=written.size_in_bytes, comparison=written.comparison
    )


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
    samples = job.validation if job.validation and summary.training else job.samples
    reference = FloatReference(arguments.model, samples, arguments.seed, arguments.threads)
    if summary.training is not None and summary.training.held_out:
        others = None if job.validation is None else len(samples)
        summary.measured_on, indices = "held-out", Split.of(len(samples), arguments.seed, others).validation
    else:
        summary.measured_on, indices = "given", reference.some(*_SUMMARY_SAMPLES)
    # A loss graph may take labels that are not classes.
    use_labels = training.loss != "distill" and (
        training.loss_graph is None or job.labels_fit(training.label_output)
    )
    if use_labels and training.loss is None:
        use_labels = job.labels_contradicted(training.label_output) is None
    options = CompareOptions(training.label_output, use_labels, arguments.threads)
    return _write_export(job.model, arguments, summary, Measurement(reference, indices, options, progress))


def plan(arguments: Namespace, _: Progress) -> Summary:
    options = _rewriting(arguments)
    model = _open(arguments.model, arguments, Destinations())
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
    graph = rewrite(_open(arguments.model, arguments, Destinations()), options)
    return _write_graph(graph, arguments, _about(graph))


def calibrate(arguments: Namespace, progress: Progress, ranks: Ranks) -> Summary:
    job = _job(arguments.graph, arguments, progress, ranks)
    summary = _about(job.model)
    summary.calibration = job.calibrate(options_among(CalibrateOptions, vars(arguments)))
    return _write_graph(job.model, arguments, summary) if ranks.leads else summary


def train(arguments: Namespace, progress: Progress, ranks: Ranks) -> Summary:
    options = options_among(TrainOptions, vars(arguments))
    job = _job(arguments.graph, arguments, progress, ranks)
    summary = _about(job.model)
    summary.training = job.train(options)
    return _write_graph(job.model, arguments, summary) if ranks.leads else summary


def export(arguments: Namespace, _: Progress) -> Summary:
    graph = _open(arguments.graph, arguments, Destinations())
    return _write_export(graph, arguments, _about(graph))


_SHARED = {command.__name__: command for command in (quantize, calibrate, train)}
_FOR_THE_LEADER: dict[str, Callable[[Namespace, Progress], Summary]] = {
    command.__name__: command for command in (plan, prepare, export, compare)
}


def run_command(arguments: Namespace, progress: Progress, ranks: Ranks) -> Summary:
    """Run the command and return its summary, which is complete only on rank 0."""
    with ranks.together():
        if arguments.command in _SHARED:
            return replace(_SHARED[arguments.command](arguments, progress, ranks), ranks=ranks.size)
        return _FOR_THE_LEADER[arguments.command](arguments, progress) if ranks.leads else Summary()
