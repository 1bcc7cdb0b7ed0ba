"""Writes models and exports. Each is checked before it replaces anything."""

import contextlib
import gc
import logging
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from quantize.exporting.stage import export_in_place
from quantize.graph.files import finished
from quantize.graph.roles import Roles
from quantize.metrics.comparison import Comparison, default_session
from quantize.pipeline.export_warnings import warn_if_far, warn_if_slow
from quantize.pipeline.verification import Measurement, Verification
from quantize.targets.options import ExportFormat
from quantize.targets.registry import target_of
from rewrites.errors import QuantizeError, one_line
from rewrites.program import RunError
from rewrites.saving import WriteError, bytes_of, data_file_of, save_model

logger = logging.getLogger("onnx_qat")


class InvalidModelError(QuantizeError):
    """A model that we made fails ONNX's checker, or onnxruntime cannot load it."""


@dataclass(frozen=True)
class ModelFile:
    path: Path
    external_data: bool = False


@dataclass
class Export:
    model: ir.Model
    # With any external data. None if the file could not be checked.
    size_in_bytes: int | None = None
    # None without a measurement.
    comparison: Comparison | None = None


def write_checked(model: ir.Model, file: ModelFile, inspect: Callable[[Path], None] = lambda _: None) -> int:
    """Write the model if it passes ONNX's checker and `inspect` raises nothing. Returns its size in bytes."""
    sizes = []

    def check(draft: Path) -> None:
        _run_checker(draft)
        inspect(draft)
        sizes.append(bytes_of([draft, data_file_of(draft)]))

    save_model(finished(model), file.path, file.external_data, check)
    return sizes[0]


def export_checked(
    graph: ir.Model,
    format: ExportFormat,
    file: ModelFile | None = None,
    measurement: Measurement | None = None,
) -> Export:
    """Export a graph, which must not be used afterwards, and check the result as docs/exporting.md says.

    Without a `file` nothing is replaced, and the caller may have a runtime that knows more operators. So a
    model that fails the checker or does not load is then returned with a warning.
    """
    is_timed = file is not None and target_of(graph.graph).conventions.runs_in_onnxruntime
    verification = None if measurement is None else Verification(measurement, Roles.of(graph.graph))
    if verification is not None:
        verification.simulate(graph)
    export = Export(export_in_place(graph, format))
    if verification is not None:
        _free_float_weights(graph, export.model)

    def inspect(draft: Path) -> None:
        try:
            session = default_session(draft, 1 if measurement is None else measurement.reference.threads)
        except RunError as error:
            raise InvalidModelError(str(error)) from error
        export.comparison = None if verification is None else verification.measure(draft, session)

    with _place_for(file) as place:
        export.size_in_bytes = write_checked(export.model, place, inspect)
        if measurement is not None and verification is not None and export.comparison is not None:
            warn_if_far(place.path, export.comparison, measurement.reference, measurement.progress)
            if is_timed:
                warn_if_slow(place.path, measurement.reference, verification.sample_outputs)
    return export


@contextlib.contextmanager
def _place_for(file: ModelFile | None) -> Iterator[ModelFile]:
    """Yield the file, or else a temporary one, for which an invalid model is only a warning."""
    if file is not None:
        yield file
        return
    with tempfile.TemporaryDirectory(prefix="onnx-qat-") as folder:
        try:
            yield ModelFile(Path(folder, "export.onnx"))
        except (InvalidModelError, WriteError) as error:
            logger.warning("the export could not be verified: %s", error)


def _run_checker(path: Path) -> None:
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        raise InvalidModelError(
            f"the result fails ONNX's checker ({one_line(error)}); check the input model"
        ) from error


def _free_float_weights(graph: ir.Model, exported: ir.Model) -> None:
    """Free the graph's float weights, since the comparison is about to load them again."""
    if exported.graph is not graph.graph:
        for value in graph.graph.initializers.values():
            value.const_value = None
    # The weights sit in reference cycles.
    gc.collect()
