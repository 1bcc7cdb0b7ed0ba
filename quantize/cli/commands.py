"""The commands. Each makes its cheap checks before it starts any slow work."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from quantize.calibration.options import CalibrateOptions
from quantize.cli.compare import compare
from quantize.data import DataOptions
from quantize.graph.files import open_model
from quantize.graph.quantizer import count_quantizers
from quantize.graph.record import Record
from quantize.pipeline.destinations import Destinations
from quantize.pipeline.job import Job
from quantize.pipeline.quantizing import QuantizeOptions
from quantize.pipeline.whole import Result, WholeRun
from quantize.pipeline.writing import Export, ModelFile, export_checked, write_checked
from quantize.planning.plan_file import plan_as_toml, with_plan_file
from quantize.planning.rewriter import make_plan, rewrite
from quantize.report.plan_table import plan_rows
from quantize.report.summary import Summary
from quantize.runtime.progress import Progress
from quantize.runtime.ranks import Ranks
from quantize.targets.options import ExportOptions, RewriteOptions
from quantize.training.options import TrainOptions
from rewrites.enclosures import enclosed_nodes
from rewrites.layers import WEIGHTED_OPS
from rewrites.loading import source_files
from rewrites.options import options_among
from rewrites.saving import replacing
from rewrites.values import is_op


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


def _job(path: Path, arguments: Namespace, progress: Progress, ranks: Ranks) -> Job:
    files, reading = Destinations(), options_among(DataOptions, vars(arguments))
    # The other ranks may be on machines that lack the output's folder.
    model = _open(path, arguments, files) if ranks.leads else open_model(path)
    return Job(
        model,
        arguments.data,
        reading,
        arguments.threads,
        progress,
        ranks,
        files=files,
        device=arguments.device,
    )


def _write_graph(graph: ir.Model, arguments: Namespace, summary: Summary) -> Summary:
    size = write_checked(graph, ModelFile(arguments.output, arguments.external_data))
    return replace(summary, output=str(arguments.output), output_bytes=size)


def _about(graph: ir.Model) -> Summary:
    record, count = Record.of(graph.graph), count_quantizers(graph.graph)
    return Summary(target=record.target, quantizers=count, left_float=record.left_float)


def quantize(arguments: Namespace, progress: Progress, ranks: Ranks) -> Summary:
    options, reading = QuantizeOptions.among(vars(arguments)), options_among(DataOptions, vars(arguments))
    run = WholeRun(arguments.data, reading, options, progress, ranks)
    results = run.quantize(arguments.model, ModelFile(arguments.output, arguments.external_data))
    parts = list(map(_summary_of, results))
    if len(parts) < 2:
        return next(iter(parts), Summary())
    return Summary(
        str(arguments.output),
        float_bytes=sum(each.float_bytes or 0 for each in parts),
        output_bytes=sum(each.output_bytes or 0 for each in parts),
        comparison=run.pair,
        files=parts,
    )


def _summary_of(result: Result) -> Summary:
    outcome = result.outcome
    summary = Summary(target=result.record.target, left_float=result.record.left_float)
    summary.float_bytes, summary.quantized_input = result.float_bytes, result.came_quantized
    summary.calibration, summary.training = outcome.calibration, outcome.training
    summary.measured_on, summary.gates = outcome.measured_on, outcome.gates
    summary.quantizers = outcome.quantizers
    return summary if outcome.export is None else _with_export(summary, outcome.export, result.output)


def _with_export(summary: Summary, written: Export, path: Path | None) -> Summary:
    summary.output, summary.output_bytes = str(path), written.size_in_bytes
    summary.comparison, summary.latency = written.comparison, written.latency
    summary.token_latency = written.token_latency
    summary.min_runtime, summary.verified = written.min_runtime, written.verified
    # Calibration and the export may have left more to the CPU than the plan did.
    for node in enclosed_nodes(written.model.graph):
        if is_op(node, *WEIGHTED_OPS) and not is_op(node, "Gather"):
            summary.left_float.setdefault(
                node.name or "", "it runs on the CPU: an input or its output has no range"
            )
    return summary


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
    report = job.calibrate(options_among(CalibrateOptions, vars(arguments)))
    summary = replace(_about(job.model), calibration=report)
    return _write_graph(job.model, arguments, summary) if ranks.leads else summary


def train(arguments: Namespace, progress: Progress, ranks: Ranks) -> Summary:
    options = options_among(TrainOptions, vars(arguments))
    job = _job(arguments.graph, arguments, progress, ranks)
    report = job.train(options)
    summary = replace(_about(job.model), training=report)
    return _write_graph(job.model, arguments, summary) if ranks.leads else summary


def export(arguments: Namespace, _: Progress) -> Summary:
    graph = _open(arguments.graph, arguments, Destinations())
    summary, file = _about(graph), ModelFile(arguments.output, arguments.external_data)
    options = options_among(ExportOptions, vars(arguments))
    return _with_export(summary, export_checked(graph, options, file), file.path)


_SHARED = {command.__name__: command for command in (quantize, calibrate, train)}
_FOR_THE_LEADER: dict[str, Callable[[Namespace, Progress], Summary]] = {
    command.__name__: command for command in (plan, prepare, export, compare)
}


def is_shared(arguments: Namespace) -> bool:
    """Whether ranks share the command's work."""
    return arguments.command in _SHARED


def run_command(arguments: Namespace, progress: Progress, ranks: Ranks) -> Summary:
    """Run the command and return its summary, which is complete only on rank 0."""
    with ranks.together():
        if is_shared(arguments):
            return replace(_SHARED[arguments.command](arguments, progress, ranks), ranks=ranks.size)
        return _FOR_THE_LEADER[arguments.command](arguments, progress) if ranks.leads else Summary()
