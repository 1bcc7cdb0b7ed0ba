"""Training step by step, for those who have a loop of their own."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from quantize.data import Data, DataOptions, Tokenizer
from quantize.data.image_options import Preprocess, Resize
from quantize.data.python_objects import is_array
from quantize.graph.files import finished, open_model
from quantize.pipeline.job import Job
from quantize.runtime.devices import DeviceName
from quantize.runtime.mpi import Communicator, ranks_of
from quantize.training.history import remember_training
from quantize.training.options import StepResult, TrainOptions
from quantize.training.variables import write_state
from rewrites.errors import QuantizeError
from rewrites.loading import ModelSource


class Trainer:
    """Takes the steps of `quantize.train` one at a time. Iterating over it takes all that are left.

    The arguments are those of `quantize.train`, with the settings of training in `options`. A graph that has
    seen no data is calibrated first, and an existing checkpoint is resumed. With a `communicator`, all ranks
    must make the same calls.
    """

    def __init__(
        self,
        graph: ModelSource,
        data: Data,
        options: TrainOptions,
        *,
        threads: int = 0,
        device: DeviceName = "cpu",
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        bgr: bool = False,
        resize: Resize = "crop",
        preprocess: Preprocess | None = None,
        tokenizer: Tokenizer | None = None,
        sequence_length: int | None = None,
        communicator: "Communicator | None" = None,
    ) -> None:
        if not isinstance(options, TrainOptions):
            raise QuantizeError(f"the options are {options!r}; pass quantize.TrainOptions(steps=...)")
        self._ranks = ranks_of(communicator)
        with self._ranks.together():
            reading = DataOptions(mean, std, bgr, resize, preprocess, tokenizer, sequence_length)
            job = Job(open_model(graph), data, reading, threads, ranks=self._ranks, device=device)
            self._loop = job.start_training(options)
        self._run, self._job = self._loop.run, job

    @property
    def steps_taken(self) -> int:
        """The number of steps taken, including those before a resumed checkpoint."""
        return self._run.fit.state.step

    @property
    def done(self) -> bool:
        """Whether all steps are taken, patience has run out, or a callback has returned True."""
        return self._loop.is_over

    @property
    def bytes_per_step(self) -> int:
        """The gradients and observed ranges that each rank hands to MPI in a step. 0 for one rank."""
        return self._run.fit.program.shared_bytes

    def __iter__(self) -> Iterator[StepResult]:
        while not self.done:
            yield self.step()

    def step(self, batch: Data | None = None) -> StepResult:
        """Update the variables once, and validate, log, call back and save as the options say.

        Args:
            batch: Samples to take in place of the data's next batch, in any number: a mapping, an array, or
                the inputs and labels that a DataLoader yields. With several ranks, this rank's share of them.
        """
        if isinstance(batch, tuple | list) and batch and is_array(batch[-1]):
            batch = [batch]
        with self._ranks.together():
            if batch is None:
                return self._loop.step(None)
            return self._loop.step(self._job.alignment.samples(self._job.open_batch(batch)))

    def validate(self) -> float:
        """The current state's loss on the held-out samples. It changes nothing, not even the best state."""
        with self._ranks.together():
            self._loop.require_whole_state()
            return self._run.fit.validation_loss()

    def save_checkpoint(self) -> None:
        """Write the options' checkpoint now, whether it is due or not."""
        if self._run.options.checkpoint is None:
            raise QuantizeError("there is no checkpoint to write; name one in TrainOptions")
        with self._ranks.together():
            self._loop.save()

    def to_model(self, best: bool = True) -> ir.Model:
        """A copy of the training graph. Training may go on afterwards.

        Args:
            best: Take the best of the validated states and the current one. False takes the current one.
        """
        with self._ranks.together():
            self._loop.require_whole_state()
            model = open_model(self._job.model)
            report, state = self._run.outcome()
            if not best:
                report.best_step, state = report.steps, self._run.fit.current()
            write_state(model, state)
            remember_training(model, report)
            return finished(model)
