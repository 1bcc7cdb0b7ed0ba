"""A training graph with its data: what the public functions and the command both drive."""

import contextlib
import gc
import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantize.calibration.held_out import errors_on, held_out_count, hold_out
from quantize.calibration.language import Lessons, is_for_language
from quantize.calibration.options import CalibrateOptions, CalibrationReport
from quantize.calibration.source import Source, spread_sample
from quantize.calibration.stage import Acceptance, calibrate_in_place
from quantize.data import Data, DataOptions, Samples, open_samples, require_variation
from quantize.exporting.stage import require_quantizers
from quantize.graph.feeding import explaining_tokens, samples_for
from quantize.graph.files import open_model, runnable
from quantize.graph.fitted_samples import remember_fitted
from quantize.graph.labels import LabelLayout
from quantize.graph.modes import float_model
from quantize.graph.pinning import pinned_selections
from quantize.graph.quantizer import quantizers_in
from quantize.graph.roles import Roles
from quantize.metrics.alignment import Alignment
from quantize.pipeline.checkpoints.checkpoint import Checkpoint, CheckpointWriter
from quantize.pipeline.checkpoints.fingerprint import (
    Fingerprint,
    data_digest,
    difference,
    model_digest,
    settings_of,
)
from quantize.pipeline.checkpoints.packing import PackedModel
from quantize.pipeline.checkpoints.signals import Signals
from quantize.pipeline.destinations import Destinations
from quantize.pipeline.log import check_log
from quantize.pipeline.loop import Loop
from quantize.pipeline.preflight import check_normalization, check_validity
from quantize.planning.rewriter import rewrite
from quantize.planning.spec import OwnRange
from quantize.reconstruction.stage import Reconstruction, learns_blocks, reconstruct
from quantize.runtime.cpu.backend import CpuBackend
from quantize.runtime.devices import DeviceName, backend_for
from quantize.runtime.progress import QUIET, Progress
from quantize.runtime.ranks import ALONE, Ranks
from quantize.targets.options import RewriteOptions
from quantize.training.checks import check_labels, check_training
from quantize.training.contradiction import contradiction
from quantize.training.default_loss import with_loss_for_import
from quantize.training.history import remember_training
from quantize.training.options import DEFAULT_BATCH_SIZE, TrainOptions, TrainReport
from quantize.training.run import Run, Snapshot
from quantize.training.variables import write_state
from rewrites.errors import QuantizeError, quoted
from rewrites.loading import ModelSource, source_files
from rewrites.options import check_count

logger = logging.getLogger("onnx_qat")

# At most this many bytes of the data are compared with a checkpoint's, and among ranks.
_BYTES_TO_RESUME, _BYTES_TO_AGREE = 1 << 30, 1 << 24
# A longer calibration is saved at once. A shorter one waits for the checkpoint of the first step.
LONG_CALIBRATION_SECONDS = 60.0
_SAMPLES_TO_WARN = 32


@dataclass(frozen=True)
class _Start:
    """What training starts from, apart from the calibrated model."""

    options: TrainOptions
    writer: CheckpointWriter | None
    saved: Snapshot | None


class Job:
    """Its stages edit or replace `model`. With several ranks, call them within `ranks.together()`."""

    def __init__(
        self,
        model: ir.Model,
        data: Data,
        reading: DataOptions,
        threads: int,
        progress: Progress = QUIET,
        ranks: Ranks = ALONE,
        rewriting: RewriteOptions | None = None,
        training: TrainOptions | None = None,
        files: Destinations | None = None,
        device: DeviceName = "cpu",
    ) -> None:
        """With `rewriting`, the model is a float one, and `training` holds the options that `train` will get.

        The model is modified in place. `files` are those that the caller reads and writes.
        """
        check_count("the number of threads", threads, 0)
        self.model_files, self.files = source_files(model), files or Destinations()
        self.files.reads(*self.model_files, data, reading.tokenizer)
        self.came_quantized = any(node.op_type == "DequantizeLinear" for node in model.graph)
        self._reading = replace(reading, model_file=next(iter(self.model_files), None))
        self._progress, self._ranks = progress, ranks
        self._backend = backend_for(device, threads, ranks)
        self._origin: Fingerprint = {}
        original = model if rewriting is None else runnable(model).clone()
        if rewriting is not None:
            assert training is not None
            self.files.reads(rewriting.plan)
            # The digest reads every weight, and only checkpoints and other ranks need it.
            if training.checkpoint is not None or ranks.size > 1:
                self._origin = {"model": model_digest(model)} | settings_of(rewriting)
            model = rewrite(model, rewriting, completes_imports=training.teacher is None)
        require_quantizers(model)
        self.model = model
        self.samples = samples_for(model, data, self._reading, self._backend.threads)
        self.validation: Samples | None = None
        self.calibration: CalibrationReport | None = None
        # If it is set, calibration spends precision to satisfy it.
        self.accepts: Acceptance | None = None
        # Whether a gate is measured on these samples, which takes more of them than a summary does.
        self.holds_out_for_gate = False
        # The jobs for the decoders of one folder share this.
        self.lessons: Lessons = {}
        self.has_resumed = False
        # The indices of the samples that training validated on.
        self.validated: list[int] = []
        # The float model's selections and the checks of the model itself do not depend on the device.
        on_cpu = CpuBackend(self._backend.threads)
        self.alignment = Alignment(original, on_cpu)
        if rewriting is not None:
            check_validity(model)
            if not self.came_quantized and not any(quantizers_in(original.graph)):
                with explaining_tokens(self.samples):
                    check_normalization(original, model, self.samples, self.alignment, on_cpu)

    @property
    def _pinned(self) -> ir.Model:
        """The model in the form that is measured and trained."""
        return self.alignment.pinned(self.model)

    @property
    def _data(self) -> tuple[Samples, Samples | None]:
        """The samples and the validation samples for the pinned model."""
        validation = None if self.validation is None else self.alignment.samples(self.validation)
        return self.alignment.samples(self.samples), validation

    @property
    def measured_samples(self) -> Samples:
        return self.alignment.samples(self.validation or self.samples)

    def labels_fit(self, label_output: str | None) -> bool:
        """Whether the labels, if there are any, are classes of an output. A loss graph may take other labels."""
        try:
            check_labels(self._pinned, self.measured_samples, label_output, self._backend)
        except QuantizeError:
            return False
        return True

    def has_classes(self, label_output: str | None, uses_labels: bool) -> bool:
        """Whether the output that labels would belong to picks a class, so that it has an agreement."""
        model, samples = self._pinned, self.measured_samples
        head = Roles.of(model.graph).labelled_head(label_output)
        if head is None:
            return False
        probe = self._backend.open(float_model(model, original=False, outputs=[head.scores]))
        batch = next(samples.batches([0], 1))
        (scores,) = probe.run(batch.inputs).values()
        if uses_labels and batch.labels is not None:
            return LabelLayout.of(head, scores, batch.labels, samples.label_range).axis is not None
        return head.class_axis(scores) is not None

    def labels_contradicted(self, label_output: str | None) -> str | None:
        """Why the float model plainly contradicts the labels, if it does."""
        return contradiction(self._pinned, self.measured_samples, label_output, self._backend)

    def source(self, limit: int, seed: int) -> Source:
        indices = spread_sample(len(self.samples), limit, seed)
        return Source(
            self.alignment.samples(self.samples), indices, seed, self._backend, self._progress, self._ranks
        )

    def calibrate(self, options: CalibrateOptions) -> CalibrationReport:
        self._require_agreement(options, None)
        has_free_widths = all(q.width_is_free for q in quantizers_in(self.model.graph))
        report, unfinished = self._calibrate(options)
        if unfinished is not None:
            self._reconstruct(options, unfinished, None)
        self._remember_fitted(options)
        # A user who asks for few bits expects a loss, which training is to make up for.
        if has_free_widths and options.average_bits is None:
            held_out = self._sources(options.seed)[1].at_most(_SAMPLES_TO_WARN)
            if far := [name for name, error in errors_on(self._pinned, held_out).items() if error.is_far]:
                logger.warning("the graph is far from the float model in %s; train it", quoted(far))
        return report

    def _remember_fitted(self, options: CalibrateOptions) -> None:
        """Training may come with other data or another seed, or hold out more samples than calibration did."""
        fitted = self._sources(options.seed)[0].at_most(options.calibration_samples)
        remember_fitted(self.model.graph, self.samples, fitted.indices)

    def held_out(self, seed: int) -> list[int]:
        """Return the samples that calibration did not see, or that it will not see if it is still to come."""
        count, report = len(self.samples), self.calibration
        held = held_out_count(count, self.holds_out_for_gate)
        return hold_out(count, report.held_out_samples if report else held, seed)

    def _sources(self, seed: int) -> tuple[Source, Source]:
        """Return the samples to calibrate on and those to measure on, which are the same if there are few."""
        unseen = self.held_out(seed)
        seen = sorted(set(range(len(self.samples))).difference(unseen))
        source = replace(self.source(1, seed), indices=seen)
        return source, replace(source, indices=unseen or seen)

    def _calibrate(
        self, options: CalibrateOptions, steps_follow: bool = False
    ) -> tuple[CalibrationReport, Reconstruction | None]:
        """Calibrate in closed form. If blocks are to be learned, also return the state that that starts from."""
        require_variation(self.samples)
        source, held_out = self._sources(options.seed)
        model = self.alignment.pinned(self.model, reversible=True)
        with explaining_tokens(self.samples):
            report, uncorrected = calibrate_in_place(
                model,
                options,
                source.at_most(options.calibration_samples),
                held_out,
                self.accepts,
                self.lessons,
                steps_follow,
            )
        self.model = self.alignment.unpinned(model)
        report.held_out_samples = len(self.samples) - len(source.indices)
        if self._ranks.size > 1:
            # All ranks used the same sums, but another processor may have rounded differently since.
            packed, report = self._ranks.broadcast((PackedModel.of(self.model), report))
            self.model = packed.unpack()
        self.calibration = report
        learns = options.reconstruct and learns_blocks(self._pinned, options, report)
        return report, Reconstruction(uncorrected) if learns else None

    def _reconstruct(
        self, options: CalibrateOptions, state: Reconstruction, writer: CheckpointWriter | None
    ) -> None:
        assert self.calibration is not None
        source, held_out = self._sources(options.seed)
        sources = source.at_most(options.calibration_samples), held_out
        gc.collect()
        on_progress = None if writer is None else writer.save_if_due
        variables, self.calibration.reconstruction = reconstruct(
            self._pinned, state, sources, options.reconstruct_steps, on_progress
        )
        write_state(self.model, variables)

    def train(self, options: TrainOptions, calibration: CalibrateOptions | None = None) -> TrainReport | None:
        """Calibrate, or resume from a checkpoint, then train and leave the best state in the model.

        Without `calibration`, only a graph that has seen no data is calibrated. None if no step was asked for.
        """
        start, signals = self._start(options, calibration), Signals(options.checkpoint is not None)
        if options.steps == 0:
            return None
        with signals.held_back():
            loop = self._loop(start, signals)
            while not loop.is_over:
                loop.step()
        report, best = loop.run.outcome()
        self.validated = loop.run.split.validation
        del loop
        gc.collect()
        write_state(self.model, best)
        remember_training(self.model, report)
        logger.log(logging.INFO if report.best_step else logging.WARNING, "%s", report.verdict())
        return report

    def start_training(self, options: TrainOptions) -> Loop:
        """Prepare as `train` does, and return the loop for the caller to step through."""
        check_count("the number of steps", options.steps, 1)
        return self._loop(self._start(options, None), Signals(options.checkpoint is not None))

    def _loop(self, start: _Start, signals: Signals) -> Loop:
        # A gate is measured on all that calibration held out, so training must not see those either.
        kept = self.calibration.held_out_samples if self.calibration and self.holds_out_for_gate else 0
        # Calibration's copies of the graph sit in reference cycles.
        gc.collect()
        run = Run(
            self._pinned,
            self._data,
            self._pinned_options(start.options),
            self._backend,
            self._ranks,
            start.saved,
            kept,
        )
        return Loop(run, start.writer, signals, self._ranks, self._progress)

    def _start(self, options: TrainOptions, calibration: CalibrateOptions | None) -> _Start:
        options = self._opened(options)
        self._check(options)
        self._require_agreement(calibration, options)
        path = Path(options.checkpoint) if options.checkpoint is not None and self._ranks.leads else None
        if self._ranks.broadcast(path is not None and self._resumes_by_samples(path, calibration, options)):
            options = replace(options, batch_size=DEFAULT_BATCH_SIZE)
        fingerprint = {} if path is None else self._fingerprint(calibration, options, _BYTES_TO_RESUME)
        found = self._ranks.broadcast(Checkpoint.read(path, fingerprint) if path and path.exists() else None)
        began, unfinished = time.monotonic(), None
        if found is not None:
            self.model, self.calibration = found.graph.unpack(), found.calibration
            self.has_resumed, unfinished = True, found.reconstruction
        elif calibration or not self._is_calibrated():
            chosen = calibration or CalibrateOptions(seed=options.seed)
            _, unfinished = self._calibrate(chosen, steps_follow=options.steps > 0)
            if options.steps:
                self._remember_fitted(chosen)
        if unfinished is not None and calibration is not None:
            writer = self._writer(path, fingerprint, found)
            if writer is not None and found is None:
                writer.save_if_due(unfinished)
            self._reconstruct(calibration, unfinished, writer)
            found = None
        writer = self._writer(path, fingerprint, found)
        is_costly = unfinished is not None or time.monotonic() - began > LONG_CALIBRATION_SECONDS
        if writer is not None and found is None and (options.steps == 0 or is_costly):
            writer.save_calibration()
        return _Start(options, writer, None if found is None else found.training)

    def _writer(
        self, path: Path | None, fingerprint: Fingerprint, found: Checkpoint | None
    ) -> CheckpointWriter | None:
        if path is None:
            return None
        graph = PackedModel.of(self.model) if found is None else found.graph
        return CheckpointWriter(path, Checkpoint(fingerprint, graph, self.calibration))

    def _resumes_by_samples(
        self, path: Path, calibration: CalibrateOptions | None, options: TrainOptions
    ) -> bool:
        """Whether a language model's checkpoint began with the batch that is the default for other models."""
        if options.batch_size is None and self.samples.signature.predicts_tokens and path.exists():
            by_samples = replace(options, batch_size=DEFAULT_BATCH_SIZE)
            with contextlib.suppress(QuantizeError):
                return bool(
                    Checkpoint.read(path, self._fingerprint(calibration, by_samples, _BYTES_TO_RESUME))
                )
        return False

    def _is_calibrated(self) -> bool:
        quantizers = list(quantizers_in(self.model.graph))
        if is_for_language(self.model):
            # Its plan has only weights, whose ranges start out alike.
            return not all(np.all(each.stored_range()[1] == OwnRange().high) for each in quantizers)
        return all(each.has_seen_data for each in quantizers)

    def open_validation(self, options: TrainOptions) -> None:
        if options.validation_data is not None and self.validation is None:
            self.validation = samples_for(
                self.model, options.validation_data, self._reading, self._backend.threads, like=self.samples
            )
            self.files.reads(options.validation_data)

    def open_batch(self, batch: Data) -> Samples:
        """Open one step's arrays, or its texts."""
        is_text = isinstance(batch, list | tuple) and all(isinstance(each, str) for each in batch)
        return open_samples(batch, self.samples.signature, self._reading if is_text else DataOptions())

    def _opened(self, options: TrainOptions) -> TrainOptions:
        """Open the validation data, and return the options with loaded models in place of their paths."""

        def opened(source: ModelSource | None) -> ir.Model | None:
            if source is None:
                return None
            model = open_model(source)
            self.files.reads(source, *source_files(model))
            return model

        self.open_validation(options)
        if options.loss in ("both", "cross-entropy"):
            self.samples = self.samples.with_labels_from_text()
            self.validation = self.validation and self.validation.with_labels_from_text()
        return replace(options, teacher=opened(options.teacher), loss_graph=opened(options.loss_graph))

    def _pinned_options(self, options: TrainOptions) -> TrainOptions:
        if not isinstance(options.teacher, ir.Model):
            return options
        teacher = self.alignment.pinned(options.teacher)
        if lacking := {each.name for each in self.alignment.selections} - set(
            pinned_selections(teacher.graph)
        ):
            raise QuantizeError(
                f"the outputs depend on the selection '{min(lacking)}', which the teacher lacks; "
                "give the model's own float form as the teacher, or none"
            )
        return replace(options, teacher=teacher)

    def _check(self, options: TrainOptions) -> None:
        self.files.writes("checkpoint", options.checkpoint)
        self.files.writes("log", options.log)
        if self._ranks.leads:
            self.files.check()
            if options.log is not None:
                check_log(Path(options.log))
        batch_size = options.batch_size_for(self.samples, self._ranks.size)
        if options.steps and batch_size < self._ranks.size:
            raise QuantizeError(
                f"{self._ranks.size} ranks cannot share a batch of {batch_size}; raise the batch size"
            )
        check_training(self._pinned, self._data, self._pinned_options(options), self._backend)
        if options.steps == 0 and (options.teacher, options.loss_graph) != (None, None):
            logger.warning("without steps, a teacher or a loss graph changes nothing")

    def _require_agreement(self, calibration: CalibrateOptions | None, training: TrainOptions | None) -> None:
        if self._ranks.size > 1:
            leading, *others = self._ranks.gather(self._fingerprint(calibration, training, _BYTES_TO_AGREE))
            for rank, fingerprint in enumerate(others, 1):
                if (other := difference(fingerprint, leading)) is not None:
                    raise QuantizeError(
                        f"rank {rank} has {other}; give all ranks the same files and arguments"
                    )

    def _fingerprint(
        self, calibration: CalibrateOptions | None, training: TrainOptions | None, data_bytes: int
    ) -> Fingerprint:
        """Return what the run's result depends on. Call before calibration modifies the model."""
        fingerprint = (self._origin or {"model": model_digest(self.model)}).copy()
        for name, samples in (("data", self.samples), ("validation data", self.validation)):
            if samples is not None:
                fingerprint[name] = data_digest(samples, data_bytes, training.loss if training else None)
        if calibration is not None:
            fingerprint |= settings_of(calibration)
        if training is not None:
            models = {"teacher": training.teacher, "loss graph": training.loss_graph}
            size = training.batch_size_for(self.samples, self._ranks.size)
            training = replace(training, batch_size=None if size == DEFAULT_BATCH_SIZE else size)
            fingerprint |= settings_of(with_loss_for_import(self.model, self.samples, training))
            fingerprint |= {name: model_digest(m) for name, m in models.items() if isinstance(m, ir.Model)}
        return fingerprint
