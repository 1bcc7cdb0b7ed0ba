"""The float model and the samples that an export is measured against."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from quantize.data import Samples
from quantize.diagnosis.examining import ExamineOptions, examine
from quantize.diagnosis.findings import Diagnosis
from quantize.graph.files import open_reference
from quantize.graph.roles import Roles
from quantize.graph.stepping import Decoder
from quantize.metrics.alignment import Alignment
from quantize.metrics.comparison import (
    CompareOptions,
    Comparison,
    LongSequence,
    SampleOutputs,
    compare_models,
)
from quantize.metrics.generation import can_generate, decoder_of, long_sequence
from quantize.runtime.cpu.backend import CpuBackend
from quantize.runtime.progress import QUIET, Progress
from rewrites.loading import ModelSource
from rewrites.mapped import release_pages

logger = logging.getLogger("onnx_qat")


@dataclass(frozen=True)
class Measurement:
    original: ModelSource
    alignment: Alignment
    # They have gone through the alignment.
    samples: Samples
    indices: list[int]
    options: CompareOptions
    seed: int = 0
    progress: Progress = QUIET

    def compare(
        self, path: Path, session: ort.InferenceSession, kept: SampleOutputs | None = None
    ) -> Comparison:
        """Compare the file, whose session by `options` this is, with the float model."""
        with self._pinned(path) as (original, file):
            own = session if file == path else None
            comparison = compare_models(
                original, file, self.samples, self.indices, self.options, self.progress, own, kept
            )
        if can_generate(self.samples):
            del original
            release_pages()
            comparison.long_sequence = self._long_sequence(session)
        return comparison

    def _long_sequence(self, session: ort.InferenceSession) -> LongSequence | None:
        """Neither model is pinned here, so a mixture of experts routes as it does in use."""
        model, signature = open_reference(self.original), self.samples.signature
        logits = Roles.of(model.graph).heads[0].name
        exact = Decoder(signature, CpuBackend(self.options.threads).open(model).run, logits)
        found = long_sequence(exact, decoder_of(session, signature, logits), self.samples, self.indices)
        if found is None:
            logger.warning("the float model fails to step through its cache, so that is not measured")
        return found

    def examine(self, path: Path, options: ExamineOptions) -> Diagnosis:
        with self._pinned(path) as (original, file):
            return examine(original, file, self.samples, options, self.progress)

    @contextlib.contextmanager
    def _pinned(self, path: Path) -> Iterator[tuple[ir.Model, Path]]:
        with self.alignment.file(path) as file:
            yield self.alignment.pinned(open_reference(self.original)), file
