"""Training as a state that steps change: the variables, the losses so far and the best state among them."""

import copy
import itertools
import logging
import math
import time
from collections.abc import Container
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantize.data import Batch, Samples
from quantize.graph.quantizer import quantizers_in
from quantize.graph.record import GLOBAL_VARIABLES, TRAINABLE_VARIABLES, Record, editing_record
from quantize.graph.weight_ranges import refresh_weight_ranges
from quantize.optim.learning_rates import choose_learning_rates
from quantize.optim.step import Step
from quantize.optim.validation import Validator
from quantize.runtime.backend import Backend
from quantize.runtime.ranks import Ranks
from quantize.training.custom_loss import CustomObjective
from quantize.training.feed import Feed
from quantize.training.freezing import frozen_variables
from quantize.training.objective import BuiltInObjective, TrainingObjective
from quantize.training.options import StepResult, TrainOptions, TrainReport
from quantize.training.split import Split
from rewrites.builder import Builder
from rewrites.errors import QuantizeError
from rewrites.program import RunError
from rewrites.values import Array, assign, name_of

logger = logging.getLogger("onnx_qat")

_FEWEST_VALIDATIONS, _MOST_VALIDATIONS = 2, 10


@dataclass(frozen=True)
class Snapshot:
    """All that a run has beside its graph and its options. The step is also the position in the data."""

    step: int
    best_step: int
    losses: dict[int, float]
    variables: dict[str, Array]
    best: dict[str, Array]
    split: dict[str, Array]
    teacher_outputs: dict[str, Array]


class Run:
    """It leaves the calibrated graph as it is. All ranks hold the same state after each step."""

    def __init__(
        self,
        model: ir.Model,
        data: tuple[Samples, Samples | None],
        options: TrainOptions,
        backend: Backend,
        ranks: Ranks,
        saved: Snapshot | None = None,
    ) -> None:
        """`data` are the samples, and those to validate on if they are given apart."""
        self.model, self.options, self._backend, self._ranks = model, options, backend, ranks
        samples, validation = data
        split = Split.of(len(samples), options.seed, None if validation is None else len(validation))
        if saved is not None:
            split = Split(
                saved.split["training"], saved.split["judging"].tolist(), split.held_out, split.seed
            )
        self._feed = Feed(samples, validation, split, options, ranks)
        self._choose_objective_and_rates(samples, saved)
        if validation is not None:
            self.check(validation)
        parts = self._feed.first()
        self._open(parts[0], samples.uniform and len({len(part.places) for part in parts}) == 1)
        self.report = self._first_report(split)
        self._validated_steps = _steps_to_validate(options, len(split.validation))
        self._best: dict[str, Array] = {}
        if saved is None:
            self.report.losses[0] = self.validation_loss()
        else:
            self._resume(saved)

    def _choose_objective_and_rates(self, samples: Samples, saved: Snapshot | None) -> None:
        model, options, probes = self.model, self.options, self._feed.probes()
        plain = BuiltInObjective(model, samples, probes, options, self._backend)
        # How far the quantized outputs are from the float ones, relative to their spread.
        error = Validator(model, plain.as_squared_error(), self._backend, ()).loss_on(probes)
        rates = choose_learning_rates(
            model.graph, math.sqrt(_require_finite(self._ranks.broadcast(error), 0)), options.learning_rate
        )
        self._frozen = frozen_variables(model, options.freeze)
        if saved is not None and options.freeze:
            # What was frozen stays so, even if the release that saved it read the patterns more widely.
            self._frozen |= rates.keys() - saved.variables.keys()
        self._rates = {
            name: learning_rate for name, learning_rate in rates.items() if name not in self._frozen
        }
        self._objective: TrainingObjective = plain
        if options.loss_graph is not None:
            self._objective = CustomObjective(model, samples, options, self._backend)

    def _open(self, example: Batch, uniform: bool) -> None:
        model, objective, backend = self.model, self._objective, self._backend
        self._step = Step(
            model, objective, self._rates, self.options.fit_settings, backend, example, uniform, self._ranks
        )
        self._validator = Validator(model, objective, backend, self._step.stores)

    def _first_report(self, split: Split) -> TrainReport:
        parameters, trained = Record.of(self.model.graph).collection(TRAINABLE_VARIABLES), self._step.trained
        count = sum(trained.get(name, 0) for name in parameters)
        report = TrainReport(0, self._objective.kind, count, len(split.validation), split.held_out)
        report.frozen = [name for name in parameters if name not in trained and name not in self._frozen]
        report.obstacles = list(dict.fromkeys(map(str, self._step.obstacles)))
        report.bytes_per_step = self._step.shared_bytes
        for obstacle in report.obstacles:
            logger.warning("%s; no gradient passes it", obstacle)
        if report.frozen and report.obstacles:
            logger.warning("these parameters stay frozen: %s", ", ".join(report.frozen))
        return report

    def _resume(self, saved: Snapshot) -> None:
        report = self.report
        report.steps = report.resumed_from = saved.step
        report.best_step, report.losses, self._best = saved.best_step, dict(saved.losses), saved.best
        self._step.restore(saved.variables)
        self._feed.skip(saved.step)
        if self._objective.teacher is not None:
            self._objective.teacher.cache.restore(saved.teacher_outputs)

    def snapshot(self) -> Snapshot:
        """It is valid until the next step."""
        report, split, teacher = self.report, self._feed.split, self._objective.teacher
        indices = {"training": split.training, "judging": np.array(split.validation, np.int64)}
        teacher_outputs = {} if teacher is None else teacher.cache.as_arrays()
        variables = self._step.variables()
        return Snapshot(
            report.steps, report.best_step, report.losses, variables, self._best, indices, teacher_outputs
        )

    @property
    def is_over(self) -> bool:
        """Whether all steps are taken, or patience has run out."""
        report, patience = self.report, self.options.patience
        if patience is not None:
            # The steps are entered in their order.
            latest = list(itertools.islice(reversed(report.losses), patience + 1))
            if len(latest) > patience and latest[-1] >= report.best_step:
                return True
        return report.steps >= self.options.steps

    def check(self, samples: Samples) -> None:
        """Refuse further samples whose labels will not do."""
        self._objective.check(samples)

    def step(self, batch: Samples | None = None) -> StepResult:
        start, report, number = time.perf_counter(), self.report, self.report.steps + 1
        parts = self._feed.following() if batch is None else self._feed.in_place_of_following(batch)
        if not self._step.fits(parts):
            variables = self._step.variables()
            self._open(parts[0], uniform=False)
            self._step.restore(variables)
        try:
            loss = _require_finite(self._step.run(parts), number)
            report.steps = number
            if number in self._validated_steps or number == self.options.steps:
                self._best = self._consider_current(report)
        except RunError as error:
            if "not finite" in str(error) or "too wide" in str(error):
                raise _diverged(number) from error
            raise
        if self._objective.teacher is not None:
            self._objective.teacher.cache.share(self._ranks)
        return StepResult(number, loss, report.losses.get(number), time.perf_counter() - start)

    def validation_loss(self) -> float:
        known = self.report.losses.get(self.report.steps)
        if known is not None:
            return known
        return _require_finite(
            self._validator.loss_on(self._feed.validation(), self._ranks), self.report.steps
        )

    def _consider_current(self, report: TrainReport) -> dict[str, Array]:
        """Enter the current state in the report, and return the best one."""
        loss = report.losses[report.steps] = self.validation_loss()
        if loss >= report.losses[report.best_step]:
            return self._best
        report.best_step = report.steps
        return self.current()

    def current(self) -> dict[str, Array]:
        """A copy of the graph's variables that steps change."""
        record, variables = Record.of(self.model.graph), self._step.variables()
        names = (*record.collection(TRAINABLE_VARIABLES), *record.collection(GLOBAL_VARIABLES))
        return {name: variables[name].copy() for name in names if name in variables}

    def outcome(self) -> tuple[TrainReport, dict[str, Array]]:
        """The report and the best state if training ended here. That changes nothing, so it may still go on."""
        report = copy.deepcopy(self.report)
        report.stopped_early = report.steps < self.options.steps
        return report, self._consider_current(report)


def _steps_to_validate(options: TrainOptions, validation_samples: int) -> Container[int]:
    """By default evenly spaced steps, few enough that judging sees no more samples than training does."""
    if options.validate_every is not None:
        return range(0, options.steps, options.validate_every)
    count = min(
        max(options.steps * options.batch_size // validation_samples, _FEWEST_VALIDATIONS), _MOST_VALIDATIONS
    )
    return {math.ceil(options.steps * part / count) for part in range(1, count)}


def _require_finite(loss: float, step: int) -> float:
    if not math.isfinite(loss):
        raise _diverged(step)
    return loss


def _diverged(step: int) -> QuantizeError:
    if step == 0:
        return QuantizeError("the loss is not finite before training; check the model's outputs on this data")
    return QuantizeError(f"training diverged: the loss is not finite at step {step}; lower the learning rate")


def write_state(model: ir.Model, state: dict[str, Array]) -> None:
    """Write the state to the graph, which keeps the float model's own values as its teacher."""
    graph, op = model.graph, Builder(model.graph)
    with editing_record(graph) as record:
        ranges = {name_of(v) for quantizer in quantizers_in(graph) for v in quantizer.variables.values()}
        for name, array in state.items():
            if name not in ranges and array.dtype.kind == "f":
                record.keep_original(op, graph.initializers[name])
            assign(graph.initializers[name], array)
    refresh_weight_ranges(model)
