"""Fits variables of any graph to a loss: steps, validation, early stopping and the best state.

fit = Fit(model, objective, rates, feed, settings, backend)
while not fit.is_over:
    fit.step()
variables = fit.outcome().best
"""

import itertools
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import onnx_ir as ir

from quantize.data import Batch
from quantize.optim.objective import Objective
from quantize.optim.optimizers import LearningRate
from quantize.optim.settings import FitSettings
from quantize.optim.step import Step
from quantize.optim.validation import Validator
from quantize.runtime.backend import Backend
from quantize.runtime.ranks import ALONE, Ranks
from rewrites.editing import keep_outputs
from rewrites.errors import QuantizeError
from rewrites.program import RunError, VariableStore
from rewrites.values import Array, is_float

_FEWEST_VALIDATIONS, _MOST_VALIDATIONS = 2, 10


class Feed(Protocol):
    """The source of this rank's batches. A batch is a list of parts, which run through the graph one at a time."""

    @property
    def is_uniform(self) -> bool:
        """Whether all samples have the same shapes."""

    @property
    def validation_size(self) -> int:
        """The number of validation samples, over all ranks."""

    def example(self) -> list[Batch]:
        """A batch like those of the steps. The feed does not advance."""

    def next_batch(self) -> list[Batch]: ...

    def validation(self) -> Iterable[Batch]: ...


@dataclass
class FitState:
    step: int = 0
    best_step: int = 0
    # The validation loss by step, in the order of the steps.
    losses: dict[int, float] = field(default_factory=dict)
    # This holds the graph's initializers at the best step, and is empty while that is step 0.
    best: dict[str, Array] = field(default_factory=dict)


class Fit:
    """Trains the initializers named in `rates`, and leaves the model as it is. All ranks hold the same state."""

    def __init__(
        self,
        model: ir.Model,
        objective: Objective,
        rates: Mapping[str, LearningRate],
        feed: Feed,
        settings: FitSettings,
        backend: Backend,
        ranks: Ranks = ALONE,
        saved: tuple[FitState, Mapping[str, Array]] | None = None,
    ) -> None:
        """`saved` holds the `state` and the `variables` of an earlier fit. The feed must be at that step."""
        self._model, self._objective, self._rates, self._feed = model, objective, rates, feed
        self._settings, self._backend, self._ranks = settings, backend, ranks
        self._validated_steps = _steps_to_validate(settings, feed.validation_size)
        parts = feed.example()
        self._build(parts[0], feed.is_uniform and len({len(part.places) for part in parts}) == 1)
        self.state = FitState()
        if saved is None:
            self.state = self.outcome()
        else:
            self.state = saved[0]
            self.program.restore(saved[1])

    def _build(self, example: Batch, uniform: bool) -> None:
        model, objective, backend = self._model, self._objective, self._backend
        self.program = Step(
            model, objective, self._rates, self._settings, backend, example, uniform, self._ranks
        )
        self._validator = Validator(model, objective, backend, self.program.stores)

    @property
    def is_over(self) -> bool:
        """Whether all steps are taken, or patience has run out."""
        state, patience = self.state, self._settings.patience
        if patience is not None:
            latest = list(itertools.islice(reversed(state.losses), patience + 1))
            if len(latest) > patience and latest[-1] >= state.best_step:
                return True
        return state.step >= self._settings.steps

    def step(self, parts: Sequence[Batch] | None = None) -> float:
        """Update the variables on these parts, or on the feed's next batch. Returns the loss before the update."""
        if parts is None:
            parts = self._feed.next_batch()
        number = self.state.step + 1
        if not self.program.fits(parts):
            variables = self.variables()
            self._build(parts[0], uniform=False)
            self.program.restore(variables)
        try:
            loss = require_finite(self.program.run(parts), number)
            self.state.step = number
            if number in self._validated_steps or number == self._settings.steps:
                self.state = self.outcome()
        except RunError as error:
            # A quantizer refuses numbers that are not finite. If the initial variables still run, training diverged.
            if not self._runs_forward(parts, self.program.stores) and self._runs_forward(parts, ()):
                raise _diverged(number) from error
            raise
        return loss

    def _runs_forward(self, parts: Sequence[Batch], stores: Sequence[VariableStore]) -> bool:
        model = self._model.clone()
        keep_outputs(model.graph, list(filter(is_float, model.graph.outputs)))
        try:
            program = self._backend.open(model, stores)
            for part in parts:
                program.run(part.inputs)
        except RunError:
            return False
        return True

    def validation_loss(self) -> float:
        if (known := self.state.losses.get(self.state.step)) is not None:
            return known
        return require_finite(self._validator.loss_on(self._feed.validation(), self._ranks), self.state.step)

    def outcome(self) -> FitState:
        """The state with the current step validated. The fit itself is unchanged, and may go on."""
        step = self.state.step
        state = replace(self.state, losses=self.state.losses | {step: self.validation_loss()})
        if state.losses[step] < state.losses[state.best_step]:
            return replace(state, best_step=step, best=self.current())
        return state

    def variables(self) -> dict[str, Array]:
        """The variables that carry over between steps, the optimizer's included. The next step overwrites them."""
        return self.program.variables()

    def current(self) -> dict[str, Array]:
        """A copy of the graph's own initializers that steps change."""
        variables = self.variables()
        return {name: variables[name].copy() for name in self._model.graph.initializers if name in variables}


def _steps_to_validate(settings: FitSettings, validation_size: int) -> Container[int]:
    """The steps to validate. By default they are evenly spaced, and validation sees no more samples than training."""
    if settings.validate_every is not None:
        return range(0, settings.steps, settings.validate_every)
    affordable = settings.steps * settings.batch_size // validation_size
    count = min(max(affordable, _FEWEST_VALIDATIONS), _MOST_VALIDATIONS)
    return {math.ceil(settings.steps * part / count) for part in range(1, count)}


def require_finite(loss: float, step: int) -> float:
    if not math.isfinite(loss):
        raise _diverged(step)
    return loss


def _diverged(step: int) -> QuantizeError:
    if step == 0:
        return QuantizeError("the loss is not finite before training; check the model's outputs on this data")
    return QuantizeError(f"training diverged: the loss is not finite at step {step}; lower the learning rate")
