"""The float model and the samples that an export is measured against."""

from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

from quantize.data import Samples
from quantize.graph.files import open_model
from quantize.metrics.comparison import CompareOptions, Comparison, SampleOutputs, compare_models
from quantize.runtime.progress import QUIET, Progress
from rewrites.loading import ModelSource


@dataclass(frozen=True)
class Measurement:
    original: ModelSource
    samples: Samples
    indices: list[int]
    options: CompareOptions
    seed: int = 0
    progress: Progress = QUIET

    def compare(
        self, path: Path, session: ort.InferenceSession, kept: SampleOutputs | None = None
    ) -> Comparison:
        """Compare the file, whose default session this is, with the float model."""
        original = open_model(self.original)
        return compare_models(
            original, path, self.samples, self.indices, self.options, self.progress, session, kept
        )
