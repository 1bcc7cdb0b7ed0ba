"""Verifies an export against its simulation, the eval graph."""

import contextlib
import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from quantize.data import Batch
from quantize.diagnosis.files import QuantizedFile
from quantize.diagnosis.kernels import saturating_layers
from quantize.exporting.cpu_fallback import leave_floats_to_cpu
from quantize.graph.eval_graph import make_eval_graph
from quantize.graph.modes import float_model
from quantize.graph.quantizer import quantizers_in
from quantize.graph.roles import Roles
from quantize.metrics.comparison import (
    Comparison,
    Noise,
    SampleOutputs,
    first_batches,
    open_session,
    run_session,
    widened,
)
from quantize.pipeline.measurement import Measurement
from quantize.runtime.cpu.backend import CpuBackend
from quantize.targets.target import Target
from rewrites.builder import Builder
from rewrites.editing import keep_outputs
from rewrites.errors import QuantizeError, quoted
from rewrites.program import SessionSettings
from rewrites.values import Array, is_float

# One flipped rounding changes all that follow, so two correct runs can differ by twice the noise that each has
# against float. A mismatch exceeds that noise by this factor, and also a share of the signal: the first share
# gives a warning, and the second an error.
_MISMATCH_FACTOR, _NOTABLE_SHARE, _GROSS_SHARE = 5, 1e-3, 1e-2

logger = logging.getLogger("onnx_qat")


class Verification:
    """Keeps the eval graph's outputs for the first few samples, and compares the export's with them."""

    def __init__(self, measurement: Measurement, target: Target) -> None:
        self._roles, self._target = Roles(None, []), target
        self._measurement, self._threads = measurement, measurement.options.threads
        self._batches = first_batches(measurement.samples, measurement.indices)
        self._simulated: list[dict[str, Array]] = []
        self._unrounded: list[dict[str, Array]] = []
        self.sample_outputs = SampleOutputs()
        # The target's own runtime gets small batches of one shape, as it may compile the file for that.
        self.batches_for_runtime: list[Batch] = []
        self._simulated_for_runtime: list[dict[str, Array]] = []

    @property
    def samples(self) -> int:
        """How many samples the outputs are compared on. That is none if no output is a float."""
        return sum(batch.count for batch in self._batches) if self._simulated else 0

    def simulate(self, graph: ir.Model, samples_for_runtime: int = 0) -> None:
        """Record the eval graph's outputs. Call before the export. The graph is modified in place to its eval graph."""
        make_eval_graph(graph, self._target)
        graph = self._measurement.alignment.pinned(graph)
        self._roles = Roles.of(graph.graph)
        self.batches_for_runtime = self._alike_batches(samples_for_runtime)
        outputs = self._run(graph.clone(), [*self._batches, *self.batches_for_runtime])
        self._simulated, self._simulated_for_runtime = (
            outputs[: len(self._batches)],
            outputs[len(self._batches) :],
        )
        # An imported original rounds as the graph does, so the usual noise is measured against an unrounded copy.
        if any(quantizer.imported for quantizer in quantizers_in(graph.graph)):
            self._unrounded = self._run(float_model(graph, original=False), self._batches)

    def _alike_batches(self, count: int) -> list[Batch]:
        measurement, size = self._measurement, self._measurement.samples.signature.batch_size or 1
        batches = list(measurement.samples.batches(measurement.indices[:count], size)) if count else []
        shapes = [[x.shape for x in batch.inputs.values()] for batch in batches]
        return [batch for batch, own in zip(batches, shapes, strict=True) if own == shapes[0]]

    def _run(self, model: ir.Model, batches: list[Batch]) -> list[dict[str, Array]]:
        keep_outputs(
            model.graph, [y for y in model.graph.outputs if is_float(y) and y.name not in self._roles.caches]
        )
        if not model.graph.outputs:
            return []
        program = CpuBackend(self._threads).open(model, in_order=self._roles.predicts_tokens)
        return [widened(program.run(batch.inputs)) for batch in batches]

    def measure(self, path: Path, session: ort.InferenceSession) -> Comparison:
        """Compare the file with float. Refuse it if it is wrong in itself, and warn if only onnxruntime errs."""
        comparison = self._measurement.compare(path, session, self.sample_outputs)
        if self._simulated:
            got = self.sample_outputs.got
            if self._measurement.options.wide_sums:
                got = self._run_file(path, optimize=True)
            if mismatch := self._mismatch(got, _NOTABLE_SHARE):
                self._explain(path, mismatch)
        return comparison

    def _run_file(self, path: Path, optimize: bool) -> list[dict[str, Array]]:
        with self._measurement.alignment.file(path) as pinned:
            session = open_session(
                pinned, SessionSettings(threads=self._threads, optimize=optimize).options()
            )
        return [run_session(session, self._simulated[0], batch) for batch in self._batches]

    @contextlib.contextmanager
    def pinned_file(self, path: Path) -> Iterator[Path]:
        """The file in the form that the simulation has, for the target's own runtime."""

        def finish(model: ir.Model) -> None:
            if self._target.conventions.lacks_floats:
                leave_floats_to_cpu(Builder(model.graph), self._target)

        with self._measurement.alignment.file(path, finish) as pinned:
            yield pinned

    def mismatch_in_runtime(self, outputs: list[dict[str, Array]]) -> str | None:
        """Describe how these outputs for `batches_for_runtime` differ from the simulation, if they do."""
        for simulated, got in zip(self._simulated_for_runtime, outputs, strict=True):
            for name, y in simulated.items():
                if name not in got or got[name].shape != y.shape:
                    return f"the output '{name}' has another shape than in the simulation"
        distances = self._distances(
            self.batches_for_runtime, self._simulated_for_runtime, map(widened, outputs)
        )
        return self._beyond_noise(distances, _NOTABLE_SHARE)

    def _distances(
        self, batches: list[Batch], simulated: list[dict[str, Array]], outputs: Iterable[dict[str, Array]]
    ) -> dict[str, float]:
        noise = Noise(self._roles)
        for batch, wanted, got in zip(batches, simulated, outputs, strict=True):
            noise.add(batch, wanted, got)
        return noise.relative()

    def _mismatch(self, outputs: Iterable[dict[str, Array]], least_share: float) -> str | None:
        return self._beyond_noise(self._distances(self._batches, self._simulated, outputs), least_share)

    def _beyond_noise(self, distances: dict[str, float], least_share: float) -> str | None:
        usual = self._distances(self._batches, self._simulated, self._unrounded or self.sample_outputs.wanted)
        for name, share in distances.items():
            if share > max(least_share, _MISMATCH_FACTOR * usual.get(name, math.inf)):
                return (
                    f"the output '{name}' differs from the simulation (SQNR {-10 * math.log10(share):.1f} dB)"
                )
        return None

    def _explain(self, path: Path, mismatch: str) -> None:
        unfused = self._run_file(path, optimize=False)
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
            cause = (
                f"the 8-bit weights of {quoted(layers)} can overflow its kernels; "
                "to run here, quantize the float model for ort-cpu"
            )
        logger.warning("in onnxruntime on this processor %s: %s", mismatch, cause)
