"""What goes on around the steps: the log, callbacks, checkpoints, signals and the progress bar."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

from quantize.data import Samples
from quantize.pipeline.checkpoints.checkpoint import CheckpointWriter
from quantize.pipeline.checkpoints.signals import Signals
from quantize.pipeline.log import Log
from quantize.runtime.progress import Progress
from quantize.runtime.ranks import Ranks
from quantize.training.options import StepResult
from quantize.training.run import Run
from rewrites.errors import QuantizeError

logger = logging.getLogger("onnx_qat")


class Loop:
    """The training loop. Only rank 0 has a `writer`."""

    def __init__(
        self, run: Run, writer: CheckpointWriter | None, signals: Signals, ranks: Ranks, progress: Progress
    ) -> None:
        self.run = run
        self._writer, self._signals, self._ranks, self._progress = writer, signals, ranks, progress
        self._was_stopped = self._step_failed = False
        self._log, done = None, run.fit.state.step
        if run.options.log is not None and ranks.leads:
            self._log = Log(Path(run.options.log), done)
            if done == 0:
                self._log.write(
                    {"step": 0, "loss": None, "validation_loss": run.fit.state.losses[0], "seconds": None}
                )
        progress.start("Training", run.options.steps)
        progress.advance(done)

    @property
    def is_over(self) -> bool:
        return self._was_stopped or self.run.fit.is_over

    def step(self, batch: Samples | None = None) -> StepResult:
        if self.is_over:
            raise QuantizeError(
                f"training ended at step {self.run.fit.state.step}; ask for more steps to begin with"
            )
        if batch is not None:
            self.run.check(batch)
        with self._signals.held_back():
            with self._guarding_state():
                result = self.run.step(batch)
            self._follow_up(result)
        return result

    def _follow_up(self, result: StepResult) -> None:
        if self._log is not None:
            self._log.write(asdict(result))
        self._progress.advance(1, f"loss {result.loss:.4g}")
        # Only True stops training, so that a callback may return the result of any call, such as a file's `write`.
        answers = [callback(result) for callback in self.run.options.callbacks]
        stops = any(answer is True or answer is np.True_ for answer in answers)
        all_stops, signals = zip(*self._ranks.gather((stops, self._signals.pending)), strict=True)
        self._was_stopped, signal = any(all_stops), max(signals)
        if self._writer is not None and (self._writer.is_due or self.is_over or signal):
            self.save()
            if signal:
                logger.warning(
                    "saved step %d; the same command goes on from '%s'", result.step, self._writer.path
                )
        if signal:
            # The launcher kills rank 0 as soon as any rank exits, so all wait for the checkpoint.
            self._ranks.gather(None)
            self._signals.deliver(signal)

    def save(self) -> None:
        self.require_whole_state()
        if self._writer is not None:
            self._writer.save(self.run.snapshot())

    def require_whole_state(self) -> None:
        if self._step_failed:
            raise QuantizeError(
                "a step failed halfway, so the state is lost; start again, or from the checkpoint"
            )

    @contextlib.contextmanager
    def _guarding_state(self) -> Iterator[None]:
        """Mark the state as lost if the step raises. Kernels update in place, so some variables would be stale."""
        self.require_whole_state()
        self._step_failed = True
        yield
        self._step_failed = False
