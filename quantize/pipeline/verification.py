"""Checks an export before anyone relies on it."""

import contextlib
import gc
import logging
import math
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort

from quantize.diagnosis.files import QuantizedFile
from quantize.diagnosis.kernels import saturating_layers
from quantize.graph.eval_graph import make_eval_graph
from quantize.graph.files import open_model
from quantize.graph.modes import float_model
from quantize.graph.quantizer import quantizers_in
from quantize.metrics.comparison import (
    CompareOptions,
    Comparison,
    Noise,
    SampleOutputs,
    compare_models,
    default_session,
    first_batches,
    open_session,
    run_session,
)
from quantize.pipeline.export_warnings import SAFE_EXPORT, FloatReference, warn_if_far
from quantize.runtime.backend import native_backend, open_program
from quantize.runtime.progress import QUIET, Progress
from quantize.targets.registry import target_of
from rewrites.editing import keep_outputs
from rewrites.errors import QuantizeError, one_line, quoted
from rewrites.program import Backend
from rewrites.saving import save_model
from rewrites.values import Array, is_float

Export = Callable[[ir.Model], ir.Model]

# One flipped rounding changes all that follow, so two faithful runs can differ by twice the noise that each has
# against float. A mismatch is well beyond that, and above a share of the signal: one to warn at, one to refuse at.
_MISMATCH_FACTOR, _NOTABLE_SHARE, _GROSS_SHARE = 5, 1e-3, 1e-2
# A caller who gets no summary pays for at most so many samples, and at least so many, within so many bytes.
_SAMPLES_WITHOUT_SUMMARY = 32, 8, 5e6

logger = logging.getLogger("onnx_qat")


def check_file(path: Path) -> None:
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        raise QuantizeError(
            f"the result fails ONNX's checker ({one_line(error)}); check the input model"
        ) from error


class Verification:
    """Holds what the eval graph returns for the first of these samples, for the export to agree with."""

    def __init__(self, reference: FloatReference, indices: list[int]) -> None:
        self._reference, self._indices = reference, indices
        self._batches = first_batches(reference.samples, indices)
        self._simulated: list[dict[str, Array]] = []
        self._unrounded: list[dict[str, Array]] = []
        self.sample_outputs = SampleOutputs()

    def export(self, graph: ir.Model, export: Export) -> ir.Model:
        """The graph is spent, and lets go of its float weights."""
        make_eval_graph(graph, target_of(graph.graph).narrowest_range)
        self._simulated = self._run(graph.clone())
        # An original that rounds as the graph does would not show how much noise the rounding makes.
        if any(quantizer.imported for quantizer in quantizers_in(graph.graph)):
            self._unrounded = self._run(float_model(graph, original=False))
        exported = export(graph)
        if exported.graph is not graph.graph:
            for value in graph.graph.initializers.values():
                value.const_value = None
        # The weights sit in reference cycles, and the comparison is about to load them again.
        gc.collect()
        return exported

    def _run(self, model: ir.Model) -> list[dict[str, Array]]:
        keep_outputs(model.graph, list(filter(is_float, model.graph.outputs)))
        if not model.graph.outputs:
            return []
        program = open_program(model, native_backend(self._reference.threads))
        return [program.run(batch.inputs) for batch in self._batches]

    def measure(
        self,
        path: Path,
        options: CompareOptions,
        progress: Progress,
        session: ort.InferenceSession | None = None,
    ) -> Comparison:
        """Compare the file with float. Refuse it if it is wrong in itself, and warn if only onnxruntime errs."""
        original, samples = open_model(self._reference.original), self._reference.samples
        comparison = compare_models(
            original, path, samples, self._indices, options, progress, session, self.sample_outputs
        )
        if self._simulated and (mismatch := self._mismatch(self.sample_outputs.got, _NOTABLE_SHARE)):
            self._explain(path, mismatch)
        return comparison

    def _distances(self, outputs: Iterable[dict[str, Array]]) -> dict[str, float]:
        noise = Noise()
        for batch, simulated, other in zip(self._batches, self._simulated, outputs, strict=True):
            noise.add(batch, simulated, other)
        return noise.relative()

    def _mismatch(self, outputs: Iterable[dict[str, Array]], least_share: float) -> str | None:
        usual = self._distances(self._unrounded or self.sample_outputs.wanted)
        for name, share in self._distances(outputs).items():
            if share > max(least_share, _MISMATCH_FACTOR * usual.get(name, math.inf)):
                return (
                    f"the output '{name}' differs from the simulation (SQNR {-10 * math.log10(share):.1f} dB)"
                )
        return None

    def _explain(self, path: Path, mismatch: str) -> None:
        plain = open_session(path, Backend(threads=self._reference.threads, optimize=False).options())
        unfused = [run_session(plain, self._simulated[0], batch) for batch in self._batches]
        if gross := self._mismatch(unfused, _GROSS_SHARE):
            raise QuantizeError(
                f"the export is refused, as {gross}; that is a defect of onnx-qat: report it, "
                "and meanwhile try another --format or --skip the unusual layers"
            )
        if self._mismatch(unfused, _NOTABLE_SHARE):
            logger.warning("%s; measure the file on your own data before you rely on it", mismatch)
            return
        cause = "the file is right with onnxruntime's optimizations off"
        if layers := saturating_layers(QuantizedFile(path)):
            cause = f"the 8-bit weights of {quoted(layers)} can overflow its kernels; {SAFE_EXPORT}"
        logger.warning("in onnxruntime on this processor %s: %s", mismatch, cause)


def verified_export(graph: ir.Model, export: Export, reference: FloatReference | None = None) -> ir.Model:
    """`export(graph)`, checked for a caller who gets a model rather than a file. The graph is spent.

    Nothing is replaced here, and the caller may have a runtime that knows more operators. So a model that
    fails the checker or does not load is returned with a warning.
    """
    verification = reference and Verification(reference, reference.some(*_SAMPLES_WITHOUT_SUMMARY))
    exported = verification.export(graph, export) if verification else export(graph)
    with contextlib.ExitStack() as stack:
        try:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onnx-qat-")), "export.onnx")
            save_model(exported, path, inspect=check_file)
            session = default_session(path, reference.threads if reference else 1)
        except (QuantizeError, OSError) as error:
            logger.warning("the export could not be verified: %s", error)
            return exported
        if reference and verification:
            options = CompareOptions(use_labels=False, threads=reference.threads)
            warn_if_far(path, verification.measure(path, options, QUIET, session), reference, QUIET)
    return exported
