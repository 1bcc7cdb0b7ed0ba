"""From a float model with its data to a checked export, in one run."""

import logging
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import onnx_ir as ir
import onnxruntime as ort

from quantize.calibration.options import FINE_GRID_BITS, CalibrateOptions, CalibrationReport, Standing
from quantize.calibration.source import spread_sample
from quantize.data import Samples
from quantize.exporting.stage import export_in_place, require_options
from quantize.graph.quantizer import count_quantizers
from quantize.metrics.comparison import CompareOptions, Comparison
from quantize.pipeline.gate import AccuracyError, Gate, GateOptions
from quantize.pipeline.job import Job
from quantize.pipeline.measurement import Measurement
from quantize.pipeline.writing import Export, ModelFile, export_checked, write_checked
from quantize.planning.plan_file import with_plan_file
from quantize.runtime.devices import DeviceName
from quantize.runtime.progress import Progress
from quantize.runtime.ranks import Ranks
from quantize.targets.options import ExportOptions, RewriteOptions
from quantize.targets.registry import target_of
from quantize.targets.saturation import processor_saturates
from quantize.training.options import TrainOptions, TrainReport
from rewrites.errors import QuantizeError
from rewrites.loading import ModelSource
from rewrites.options import options_among

# Without a gate or training, an export is measured on 128 samples, or on as few as 16 if they exceed 20 MB.
_MOST_SAMPLES, _FEWEST_SAMPLES, _MOST_BYTES = 128, 16, 20e6
_MOST_TOKENS = 4096
_FEWEST_TO_TRUST = 8

logger = logging.getLogger("onnx_qat")


@dataclass(frozen=True)
class QuantizeOptions:
    rewriting: RewriteOptions
    calibration: CalibrateOptions
    training: TrainOptions
    gate: GateOptions
    export: ExportOptions
    threads: int
    device: DeviceName

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Build them from flags or keyword arguments."""
        return cls(
            with_plan_file(options_among(RewriteOptions, arguments)),
            options_among(CalibrateOptions, arguments),
            options_among(TrainOptions, arguments),
            options_among(GateOptions, arguments),
            options_among(ExportOptions, arguments),
            arguments["threads"],
            arguments["device"],
        )


@dataclass
class Outcome:
    # None on the ranks that do not lead.
    export: Export | None = None
    calibration: CalibrationReport | None = None
    training: TrainReport | None = None
    # These are the summary's fields of the same names.
    measured_on: str | None = None
    gates: list[str] = field(default_factory=list)
    quantizers: int = 0


class Quantization:
    """Takes a job through all stages. Call it within `ranks.together()`."""

    def __init__(
        self, job: Job, original: ModelSource, options: QuantizeOptions, progress: Progress, ranks: Ranks
    ) -> None:
        self._job, self._options, self._ranks = job, options, ranks
        require_options(job.model, options.export)
        job.open_validation(options.training)
        if options.gate.can_fail:
            job.accepts = self._standing
        needs_samples = bool(options.gate.min_agreement) or options.gate.needs_labels
        job.holds_out_for_gate = needs_samples and job.validation is None
        wide_sums = not target_of(job.model.graph).saturates and processor_saturates()
        comparing = CompareOptions(
            options.training.label_output, self._uses_labels(), options.threads, wide_sums
        )
        samples, seed = job.measured_samples, options.training.seed
        self._measurement = Measurement(original, job.alignment, samples, [], comparing, seed, progress)
        self._gate = Gate(options.gate, self._measurement)
        self._require_figures()

    def run(self, file: ModelFile | None) -> Outcome:
        job, options = self._job, self._options
        training = job.train(options.training, options.calibration)
        outcome = Outcome(None, job.calibration, training, quantizers=count_quantizers(job.model.graph))
        refusal = None
        try:
            if self._ranks.leads:
                self._export(outcome, file)
        except AccuracyError as error:
            refusal = error
        # All ranks raise the same error, so that they end with the same status.
        if (refusal := self._ranks.broadcast(refusal)) is not None:
            raise refusal
        return outcome

    def _export(self, outcome: Outcome, file: ModelFile | None) -> None:
        job, options, training = self._job, self._options, outcome.training
        measurement, outcome.measured_on = self._measured_after(training)

        remedy = _remedy(options, job.samples.signature.predicts_tokens)
        if job.has_resumed and options.gate.can_fail:
            remedy = "remove the checkpoint, whose calibration may have been made without this gate"
        if outcome.measured_on == "given" and len(job.samples) < _FEWEST_TO_TRUST:
            logger.warning(
                "%d samples are too few to calibrate on or to measure on; pass 100 or more", len(job.samples)
            )

        def approve(path: Path, comparison: Comparison, session: ort.InferenceSession) -> None:
            outcome.gates = self._gate.require(
                path, comparison, session, self._must_be_close(training, comparison), remedy
            )

        outcome.export = export_checked(job.model, options.export, file, measurement, approve)

    def _uses_labels(self) -> bool:
        job, training = self._job, self._options.training
        if not (job.validation or job.samples).labelled:
            return False
        if training.loss == "distill" and not self._options.gate.needs_labels:
            return False
        # A loss graph may take labels that are not classes.
        if not job.labels_fit(training.label_output):
            return False
        return training.loss in ("both", "cross-entropy") or not job.labels_contradicted(
            training.label_output
        )

    def _require_figures(self) -> None:
        """Refuse a gate whose figure cannot be measured, before any slow work."""
        gate, label_output = self._options.gate, self._options.training.label_output
        uses_labels = self._measurement.options.use_labels
        if gate.needs_labels and not uses_labels:
            cause = self._measurement.samples.labelled and self._job.labels_contradicted(label_output)
            raise QuantizeError(
                f"--max-drop needs labels that fit the model's classes{f', but {cause}' if cause else ''}; "
                "add them to the data, or use --min-agreement"
            )
        if gate.min_agreement and not self._job.has_classes(label_output, uses_labels):
            raise QuantizeError(
                "--min-agreement needs an output with classes; name one with --label-output, "
                "or leave it out, since a file that is far from float is refused anyway"
            )
        if gate.metric is not None and self._ranks.leads:
            self._gate.score_float_model()

    def _measured_after(self, training: TrainReport | None) -> tuple[Measurement, str]:
        """Return the samples that nothing was fitted on, if there are any, and the summary's word for them."""
        job, seed = self._job, self._measurement.seed
        count = len(self._measurement.samples)
        if job.validation is not None:
            unseen = list(range(count))
        elif training is not None:
            unseen = job.validated if training.held_out else []
        else:
            unseen = job.held_out(seed)
        indices = unseen or list(range(count))
        if not (unseen and (training or self._options.gate.can_fail)):
            indices = _some_of(indices, self._measurement.samples, seed)
        return replace(self._measurement, indices=indices), "held-out" if unseen else "given"

    def _standing(self, candidate: ir.Model) -> Standing:
        """Measure a calibrated graph's export, since a kernel may err where the simulation does not."""
        standing = Standing.MISSED
        if self._ranks.leads:
            with tempfile.TemporaryDirectory(prefix="onnx-qat-") as folder:
                file, plain = (
                    ModelFile(Path(folder, "candidate.onnx")),
                    self._job.alignment.unpinned(candidate.clone()),
                )
                write_checked(export_in_place(plain, self._options.export), file)
                session = self._measurement.options.session(file.path)
                comparison = self._measured_after(None)[0].compare(file.path, session)
                standing = self._gate.standing(comparison, session)
        return self._ranks.broadcast(standing)

    def _must_be_close(self, training: TrainReport | None, comparison: Comparison) -> bool:
        """Whether the widths were ours to choose, and nothing led the model away from float on purpose."""
        options = self._options
        if options.rewriting.gives_widths or options.calibration.average_bits is not None:
            return False
        if training is None or training.best_step == 0:
            return True
        if options.training.teacher is not None or options.training.loss_graph is not None:
            return False
        if training.loss == "distill" or comparison.accuracy is None or comparison.float_accuracy is None:
            return True
        return comparison.accuracy < comparison.float_accuracy - (comparison.agreement_uncertainty or 0)


def _remedy(options: QuantizeOptions, predicts_tokens: bool) -> str:
    """Say what to try first if the export is poor. A default that an option turned off comes before all else."""
    rewriting = options.rewriting
    is_coarse = min(rewriting.weight_bits or 8, rewriting.activation_bits or 8) < FINE_GRID_BITS
    if options.calibration.calibrator != "auto":
        return "leave out --calibrator, since only the default chooses each layer's precision"
    if predicts_tokens and rewriting.activation_bits is None:
        return "try more bits, a --block-size of 32 or 16, or --reconstruct"
    if is_coarse:
        flags = "more samples and --steps" if options.calibration.reconstruct else "--reconstruct or --steps"
        return f"give the worst layers more bits in a --plan, or try {flags}"
    if rewriting.activation_bits is not None:
        return "leave out --activation-bits, so that each layer gets the precision that it needs"
    return "try --skip on the worst layers, more samples, or --steps"


def _some_of(indices: list[int], samples: Samples, seed: int) -> list[int]:
    size = sum(array.nbytes for array in next(samples.batches([0], 1)).inputs.values())
    count = max(min(_MOST_SAMPLES, int(_MOST_BYTES / max(size, 1))), _FEWEST_SAMPLES)
    return [
        indices[place]
        for place in spread_sample(len(indices), samples.within_tokens(count, _MOST_TOKENS), seed)
    ]
