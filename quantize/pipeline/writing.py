"""Writes models and exports. Each is checked before it replaces anything."""

import contextlib
import gc
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort

from quantize.exporting.stage import export_in_place
from quantize.graph.files import finished
from quantize.metrics.comparison import Comparison, default_session
from quantize.metrics.latency import Latency
from quantize.pipeline.measurement import Measurement
from quantize.pipeline.runtimes.check import Verified, check_in_runtimes, samples_for_runtime
from quantize.pipeline.timing import time_export
from quantize.pipeline.verification import Verification
from quantize.targets.options import ExportOptions
from quantize.targets.registry import target_of
from quantize.targets.releases import oldest_release
from rewrites.collector import collector_slowed
from rewrites.errors import QuantizeError, one_line
from rewrites.mapped import release_pages
from rewrites.program import RunError
from rewrites.saving import bytes_of, data_file_of, save_model, weight_bytes

# It gets the draft of an export, its comparison and its session, and raises if the draft must not be kept.
Approval = Callable[[Path, Comparison, ort.InferenceSession], object]


# A default session holds a float model twice, as a calibrated graph does. That may be more than fits.
_MOST_BYTES_TO_TIME = 12 << 30
# Collecting the garbage of so many nodes takes seconds, and is worth it only for weights of so many bytes.
_MANY_NODES, _MANY_BYTES = 5000, 32 << 20


class InvalidModelError(QuantizeError):
    """A model that we made fails ONNX's checker, or onnxruntime cannot load it."""


@dataclass(frozen=True)
class ModelFile:
    path: Path
    external_data: bool = False


@dataclass
class Export:
    model: ir.Model
    # With any external data.
    size_in_bytes: int = 0
    # None without a measurement.
    comparison: Comparison | None = None
    latency: Latency | None = None
    token_latency: Latency | None = None
    # The oldest release of onnxruntime that loads it.
    min_runtime: str | None = None
    verified: list[Verified] = field(default_factory=list)


def write_checked(model: ir.Model, file: ModelFile, inspect: Callable[[Path], None] = lambda _: None) -> int:
    """Write the model if it passes ONNX's checker and `inspect` raises nothing. Returns its size in bytes."""
    sizes = []

    def check(draft: Path) -> None:
        _run_checker(draft)
        inspect(draft)
        sizes.append(bytes_of([draft, data_file_of(draft)]))

    save_model(finished(model), file.path, file.external_data, check)
    return sizes[0]


@collector_slowed()
def export_checked(
    graph: ir.Model,
    options: ExportOptions,
    file: ModelFile | None = None,
    measurement: Measurement | None = None,
    approve: Approval = lambda *_: None,
) -> Export:
    """Export a graph, which must not be used afterwards, and check the result as docs/exporting.md says."""
    target = target_of(graph.graph)
    is_timed = file is not None and target.conventions.runs_in_onnxruntime
    is_timed &= weight_bytes(graph) <= _MOST_BYTES_TO_TIME
    verification = None if measurement is None else Verification(measurement, target)
    if verification is not None:
        verification.simulate(graph, samples_for_runtime(target, graph, options))
    export = Export(export_in_place(graph, options))
    export.min_runtime = f"1.{oldest_release(export.model)[0]}"
    if verification is not None:
        _free_float_weights(graph, export.model)

    def inspect(draft: Path) -> None:
        try:
            session = default_session(draft, 1) if measurement is None else measurement.options.session(draft)
        except RunError as error:
            raise InvalidModelError(str(error)) from error
        if verification is not None:
            export.comparison = verification.measure(draft, session)
            approve(draft, export.comparison, session)
        del session
        export.verified = check_in_runtimes(draft, export.model.graph, target, verification, options)

    with _place_for(file) as place:
        export.size_in_bytes = write_checked(export.model, place, inspect)
    if is_timed and measurement and verification and isinstance(measurement.original, Path):
        release_pages()
        seconds = verification.sample_outputs.seconds
        export.latency, export.token_latency = time_export(
            measurement.original, place.path, measurement.samples, seconds
        )
    return export


@contextlib.contextmanager
def _place_for(file: ModelFile | None) -> Iterator[ModelFile]:
    """Yield the file, or else a temporary one."""
    if file is not None:
        yield file
        return
    with tempfile.TemporaryDirectory(prefix="onnx-qat-") as folder:
        yield ModelFile(Path(folder, "export.onnx"))


def _run_checker(path: Path) -> None:
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        raise InvalidModelError(
            f"the result fails ONNX's checker ({one_line(error)}); check the input model"
        ) from error


def _free_float_weights(graph: ir.Model, exported: ir.Model) -> None:
    """Free the graph's float weights, since the comparison is about to load them again."""
    pays = len(exported.graph) < _MANY_NODES or weight_bytes(graph) > _MANY_BYTES
    if exported.graph is not graph.graph:
        for value in graph.graph.initializers.values():
            value.const_value = None
    # The weights sit in reference cycles.
    if pays:
        gc.collect()
    release_pages()
