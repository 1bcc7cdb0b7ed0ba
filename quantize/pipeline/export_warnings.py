"""Warns of an export that is far from float or slower than it. Its layers are analysed only in those cases."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

from quantize.calibration.source import spread_sample
from quantize.data import Samples
from quantize.diagnosis.examining import ExamineOptions, examine
from quantize.diagnosis.files import QuantizedFile
from quantize.diagnosis.findings import Diagnosis
from quantize.diagnosis.kernels import slow_layers
from quantize.metrics.comparison import Comparison, SampleOutputs, default_session
from quantize.metrics.latency import time_in_turns
from quantize.runtime.progress import Progress
from rewrites.errors import QuantizeError, quoted
from rewrites.loading import ModelSource

SAFE_EXPORT = "to run here, quantize the float model for ort-cpu"

_POOR_SQNR_DB = 6
# This budget, a fifth of that of `compare`, is enough to find the worst layers.
_MULTIPLICATIONS = 3e11
# An export is slower if it exceeds float by this ratio and this many ms, on a batch of about this many seconds.
_SLOWER, _LEAST_LOSS_MS, _BATCH_SECONDS = 1.2, 1.0, 0.02
_LARGEST_BATCH = 64
_processor_time = time.thread_time

logger = logging.getLogger("onnx_qat")


@dataclass(frozen=True)
class FloatReference:
    """The float model and the data that an export was made from."""

    original: ModelSource
    samples: Samples
    seed: int = 0
    threads: int = 0

    def some(self, most: int, fewest: int, size_in_bytes: float) -> list[int]:
        """Return the indices of `most` samples, or of as few as `fewest` if they would exceed the size."""
        size = sum(array.nbytes for array in next(self.samples.batches([0], 1)).inputs.values())
        return spread_sample(
            len(self.samples), max(min(most, int(size_in_bytes / max(size, 1))), fewest), self.seed
        )


def warn_if_far(path: Path, comparison: Comparison, reference: FloatReference, progress: Progress) -> None:
    far = [name for name, db in comparison.sqnr_db.items() if db is None or db < _POOR_SQNR_DB]
    if not far:
        return
    options = ExamineOptions(None, _MULTIPLICATIONS, reference.seed, reference.threads)
    try:
        blame = _blame(examine(reference.original, path, reference.samples, options, progress))
    except QuantizeError:
        blame = _blame(Diagnosis())
    for name in far:
        logger.warning("the output '%s' is far from the float model's%s", name, blame)


def _blame(found: Diagnosis) -> str:
    if found.fusion_is_to_blame:
        layers = [each.name for each in found.layers if each.can_saturate]
        where = f", whose kernels can overflow in {quoted(layers)}" if layers else ""
        return f", mostly through onnxruntime's optimizations{where}; {SAFE_EXPORT}"
    worst = found.culprits() or found.by_damage()[:3]
    shares = ", ".join(f"'{each.name}' ({each.damage_share:.0%})" for each in worst)
    return (f", and most damage comes from {shares}" if worst else "") + "; try more bits, --steps or --skip"


def warn_if_slow(path: Path, reference: FloatReference, hint: SampleOutputs) -> None:
    """Warn if the export is slower than the float file. Both get one thread, whose CPU time is least disturbed."""
    original, samples = reference.original, reference.samples
    assert isinstance(original, Path)
    size = min(max(int(_BATCH_SECONDS / hint.seconds), 1), _LARGEST_BATCH, len(samples))
    if hint.seconds < hint.float_seconds or hint.seconds * size * 1000 < _LEAST_LOSS_MS:
        return
    batch = next(samples.batches(range(size), size))
    try:
        sessions = default_session(original, 1), default_session(path, 1)
        for turn, latency in enumerate(time_in_turns(*sessions, batch, _processor_time)):
            slower = latency.ratio > _SLOWER and latency.quantized_ms - latency.float_ms > _LEAST_LOSS_MS
            # The first turn warms up.
            if turn and not slower:
                return
        layers, lack_kernels = slow_layers(QuantizedFile(path), batch)
    except QuantizeError:  # The export is fine, but onnxruntime cannot open the float model.
        return
    cause = f"its slowest layers are {quoted(layers[:3])}; it is smaller, but integers gain it no time here"
    if lack_kernels:
        cause = (
            f"onnxruntime has no integer kernel for {quoted(layers)}; try 8-bit activations there, or --skip"
        )
    logger.warning(
        "the export takes %.1f times as long as the float model on this machine%s",
        latency.ratio,
        f": {cause}" if layers else "",
    )
