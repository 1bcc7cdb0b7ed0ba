"""The options of training, and what it reports."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import partial
from numbers import Real
from typing import Annotated, Literal, get_args

import numpy as np

from quantize.data import Data, Samples
from quantize.optim.settings import FitSettings, Optimizer, Schedule
from rewrites.errors import QuantizeError, quoted
from rewrites.loading import ModelSource
from rewrites.options import Flag, check_choice, check_count

Loss = Literal["distill", "cross-entropy", "both"]
TrainedLoss = Loss | Literal["custom"]
Gain = Literal["accuracy", "fidelity", "loss"]
DEFAULT_BATCH_SIZE, DEFAULT_TOKENS = 64, 512
_File = str | os.PathLike[str]
_flag, _long_run = partial(Flag, "training"), partial(Flag, "validation and long runs")


@dataclass(frozen=True)
class StepResult:
    """What a step of training gives, to a `Trainer`'s caller, to callbacks and to the log.

    Attributes:
        step: Its number. The first is 1.
        loss: The loss of its batch, before the update.
        validation_loss: The loss on the held-out samples after the update, if this step was validated.
        seconds: How long it took, with any validation.
    """

    step: int
    loss: float
    validation_loss: float | None
    seconds: float


Callback = Callable[[StepResult], object]


@dataclass(frozen=True)
class TrainOptions:
    """How a `Trainer` trains. Each field is the argument of `quantize.train` with that name."""

    steps: Annotated[int, _flag("how many updates")]
    batch_size: Annotated[int | None, _flag("samples per update, over all ranks (64, or 512 tokens)")] = None
    loss: Annotated[Loss | None, _flag("by default 'both' with labels, and else 'distill'")] = None
    optimizer: Annotated[Optimizer, _flag("'sgd' has momentum")] = "adam"
    learning_rate: Annotated[float | None, _flag("one for all parameters (measured on the model)")] = None
    schedule: Annotated[Schedule, _flag("of the learning rate")] = "cosine"
    label_output: Annotated[
        str | None, Flag("data", "the output that labels belong to (the first)", "NAME")
    ] = None
    # The command sets this from the same flag as calibration's seed.
    seed: int = 0
    _: KW_ONLY
    micro_batch_size: Annotated[int | None, _flag("accumulate gradients, N samples at a time")] = None
    max_gradient_norm: Annotated[float | None, _flag("clip the gradients to this length")] = None
    freeze: Annotated[Sequence[str], _flag("do not train these; may be repeated", "GLOB")] = ()
    validate_every: Annotated[int | None, _long_run("steps between validations (2 to 10 in all)")] = None
    patience: Annotated[int | None, _long_run("stop after N validations without a gain")] = None
    # A checkpoint must agree on the fields above, and on the content of these three.
    teacher: Annotated[
        ModelSource | None, _flag("follow this float model, not the graph's own weights", "FLOAT")
    ] = field(default=None, compare=False)
    loss_graph: Annotated[ModelSource | None, _flag("an ONNX model that computes the loss")] = field(
        default=None, compare=False
    )
    validation_data: Annotated[Data | None, _long_run("picks the best state (a fifth of --data)", "DATA")] = (
        field(default=None, compare=False)
    )
    # The remaining fields do not affect the result of a step.
    checkpoint: Annotated[_File | None, _long_run("keep the state here; the same command resumes")] = field(
        default=None, compare=False
    )
    log: Annotated[_File | None, _long_run("write a line of JSON for each step")] = field(
        default=None, compare=False
    )
    callbacks: Sequence[Callback] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        # NumPy scalars would carry their dtypes into the step's graph.
        for name, given in vars(self).items():
            if isinstance(given, np.generic):
                object.__setattr__(self, name, given.item())
        check_count("the number of steps", self.steps, 0)
        check_count("the seed", self.seed, 0)
        for label, count in (
            ("the batch size", self.batch_size),
            ("the micro-batch size", self.micro_batch_size),
            ("the number of steps between validations", self.validate_every),
            ("the patience", self.patience),
        ):
            if count is not None:
                check_count(label, count, 1)
        check_choice("the loss", self.loss or "distill", get_args(Loss))
        check_choice("the optimizer", self.optimizer, get_args(Optimizer))
        check_choice("the schedule", self.schedule, get_args(Schedule))
        rate = self.learning_rate
        if rate is not None and not (isinstance(rate, Real) and 0 <= rate < math.inf):
            raise QuantizeError(
                f"the learning rate is {rate!r}; pass a positive number, or none to have it chosen"
            )
        norm = self.max_gradient_norm
        if norm is not None and not (isinstance(norm, Real) and 1e-30 < norm < 1e30):
            raise QuantizeError(f"the greatest gradient norm is {norm!r}; pass a positive number, such as 1")
        self._check_types_and_conflicts()

    def _check_types_and_conflicts(self) -> None:
        if isinstance(self.freeze, str):
            object.__setattr__(self, "freeze", (self.freeze,))
        if not isinstance(self.freeze, Sequence) or not all(isinstance(each, str) for each in self.freeze):
            raise QuantizeError(f"freeze is {self.freeze!r}; pass a list of patterns")
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise QuantizeError(f"callbacks is {self.callbacks!r}; pass a list of functions")
        for label, path in (("checkpoint", self.checkpoint), ("log", self.log)):
            if path is not None and not isinstance(path, str | os.PathLike):
                raise QuantizeError(f"the {label} is {path!r}; pass the path of a file")
        if self.loss is not None and self.loss_graph is not None:
            raise QuantizeError(
                f"a loss graph takes the place of the loss '{self.loss}'; give only one of them"
            )
        if self.loss == "cross-entropy" and self.teacher is not None:
            raise QuantizeError(
                "the loss 'cross-entropy' has no use for a teacher; choose 'distill' or 'both'"
            )

    def batch_size_for(self, samples: Samples, ranks: int = 1) -> int:
        if self.batch_size is None and samples.signature.predicts_tokens:
            return max(samples.within_tokens(DEFAULT_BATCH_SIZE, DEFAULT_TOKENS), ranks)
        return self.batch_size or DEFAULT_BATCH_SIZE

    def fit_settings(self, batch_size: int) -> FitSettings:
        given = {each.name: getattr(self, each.name) for each in fields(FitSettings)}
        return replace(FitSettings(**given), batch_size=batch_size)

    def loss_for(self, labelled: bool) -> Loss:
        if self.loss in ("cross-entropy", "both") and not labelled:
            raise QuantizeError(
                f"the loss '{self.loss}' needs labels; add the key 'labels' to the data, or distill"
            )
        return self.loss or ("both" if labelled else "distill")


@dataclass
class TrainReport:
    # The steps taken, including those before a checkpoint.
    steps: int
    loss: TrainedLoss
    # The number of elements that the optimizer updated, not counting ranges.
    trained_parameters: int
    # The number of validation samples, and whether they were kept out of training.
    validation_samples: int
    held_out: bool
    # The validation loss by step. Step 0 is the graph before training.
    losses: dict[int, float] = field(default_factory=dict)
    best_step: int = 0
    # The parameters that no gradient reaches, and the nodes that block it.
    frozen: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    # Whether patience or a callback ended the run, and the step of the checkpoint that it resumed from.
    stopped_early: bool = False
    resumed_from: int = 0
    # The gradients and observed ranges that each rank hands to MPI in a step. 0 for one rank.
    bytes_per_step: int = 0
    # The outputs whose error the state with the least loss would have raised, so that it was not kept.
    harmed: list[str] = field(default_factory=list)
    # What the kept state does better than the calibrated one, beyond chance. None if the calibrated one is kept.
    gain: Gain | None = None
    # If training gained nothing: the likely cause, and what to try.
    advice: str | None = None

    def verdict(self) -> str:
        samples = f"{self.validation_samples} {'held-out' if self.held_out else 'training'} samples"
        before, least = self.losses[0], min(self.losses.values())
        if self.best_step:
            change = f"fell from {before:.4g} to {self.losses[self.best_step]:.4g}"
            return f"kept the best state, from step {self.best_step}: the loss on {samples} {change}"
        if self.harmed:
            finding = f"training raised the error of {quoted(self.harmed)} on {samples}"
        elif least < before:
            finding = f"the loss on {samples} fell from {before:.4g} to {least:.4g}, which proves no gain"
        else:
            finding = f"training did not beat the calibrated model on {samples} (loss {before:.4g})"
        return f"{finding}, so the calibrated model is kept; {self.advice}"
