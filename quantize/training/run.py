"""Training as a `Fit` of the whole model: it chooses the loss, the learning rates and the split of the data."""

import logging
import math
import time
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from quantize.calibration.held_out import FEWEST_HELD_OUT, held_out_count
from quantize.data import Samples
from quantize.graph.fitted_samples import recall_fitted
from quantize.graph.merged import first_step_of
from quantize.graph.record import TRAINABLE_VARIABLES, Record
from quantize.graph.roles import Roles
from quantize.metrics.fidelity import OutputError
from quantize.metrics.simulation import errors_before_and_after, simulated_errors
from quantize.optim.fit import Fit, FitState
from quantize.optim.learning_rates import learning_rates, measure_rates
from quantize.optim.optimizers import LearningRate
from quantize.optim.validation import Validator
from quantize.runtime.backend import Backend
from quantize.runtime.ranks import Ranks
from quantize.training.choice import NOTHING_HELD_OUT, advice_after_no_gain, gain_beyond_chance
from quantize.training.custom_loss import CustomObjective
from quantize.training.default_loss import reason_to_distill, with_loss_for_import
from quantize.training.feed import SampleFeed
from quantize.training.freezing import frozen_variables
from quantize.training.migration import RECIPE_OF_VERSION_1, rates_of_version_1
from quantize.training.objective import RECIPE, BuiltInObjective, TrainingObjective
from quantize.training.options import StepResult, TrainOptions, TrainReport
from quantize.training.scales import trains_scales, with_frozen_levels
from quantize.training.split import Split
from quantize.training.token_objective import TokenObjective
from quantize.training.variables import trainable_copy, write_state
from rewrites.errors import describe, first_few, quoted
from rewrites.values import Array, assign

_SAMPLES_TO_MEASURE, _SAMPLES_FOR_RATES = 64, 16
_TOKENS_TO_VALIDATE, _VALIDATIONS_OF_SCALES = 4096, 4

logger = logging.getLogger("onnx_qat")


@dataclass(frozen=True)
class Snapshot:
    """The state of a run, apart from its graph and its options. The step also gives the position in the data."""

    state: FitState
    variables: dict[str, Array]
    # These two hold sample indices.
    training: Array
    validation: Array
    teacher_outputs: dict[str, Array]
    # Why the default loss leaves out the labels, if it does.
    contradiction: str | None = None
    # Whether the run began in a checkpoint of version 1.
    is_migrated: bool = False


class Run:
    """One training run. It does not modify the calibrated graph."""

    def __init__(
        self,
        model: ir.Model,
        data: tuple[Samples, Samples | None],
        options: TrainOptions,
        backend: Backend,
        ranks: Ranks,
        saved: Snapshot | None = None,
        fewest_held_out: int = 0,
        scales_on: Split | None = None,
    ) -> None:
        """`data` holds the training samples and, if they are given separately, the validation samples.

        With `scales_on`, the run keeps to that split, and leaves the weights on their levels.
        """
        self.model, self.options, self._ranks, self._backend = model, options, ranks, backend
        samples, validation = data
        # A resumed run keeps its loss, since its optimizer's state and its validation losses belong to it.
        if saved is None or samples.guessed_key is not None:
            self._contradiction = reason_to_distill(model, data, options, backend, ranks)
        else:
            self._contradiction = saved.contradiction
        if self._contradiction is not None:
            logger.warning(
                "%s; training distills without the labels, unless you ask for the loss 'both' or 'cross-entropy'",
                self._contradiction,
            )
            options = replace(options, loss="distill")
        options = with_loss_for_import(model, samples, options)
        self._is_migrated = saved is not None and saved.is_migrated
        self.split = scales_on or _split(model, data, options, fewest_held_out, saved)
        self._feed = SampleFeed(samples, validation, self.split, options, ranks)
        frozen = frozen_variables(model, options.freeze)
        settings = options.fit_settings(self._feed.batch_size)
        self._trains_scales = trains_scales(model, None if saved is None else saved.variables)
        self._objective = self._objective_for(options, saved)
        if self._trains_scales:
            self._trained, rates = with_frozen_levels(model, frozen, options.learning_rate)
            # Each validation runs the teacher anew.
            every = settings.validate_every or math.ceil(settings.steps / _VALIDATIONS_OF_SCALES)
            settings = replace(settings, validate_every=every)
        elif saved is not None and saved.is_migrated:
            self._trained, rates = first_step_of(model), self._migrated_rates(options, saved)
        else:
            self._trained, rates = self._with_measured_rates(options, frozen, scales_on is not None)
        if validation is not None:
            self.check(validation)
        resumed = None if saved is None else self._resume(saved)
        self.fit = Fit(self._trained, self._objective, rates, self._feed, settings, backend, ranks, resumed)
        self._first_report = self._report_at_start(frozen)

    @property
    def _follows_float(self) -> bool:
        return self._objective.kind in ("distill", "both") and self.options.teacher is None

    def _objective_for(self, options: TrainOptions, saved: Snapshot | None) -> TrainingObjective:
        if options.loss_graph is not None:
            return CustomObjective(self.model, self._feed.samples, options, self._backend)
        if self._trains_scales or _has_token_loss(self.model, saved):
            return TokenObjective(self.model, self._feed.samples, options, self._backend)
        return self._built_in(options)

    def _built_in(self, options: TrainOptions) -> BuiltInObjective:
        recipe = RECIPE_OF_VERSION_1 if self._is_migrated else RECIPE
        return BuiltInObjective(
            self.model, self._feed.samples, self._feed.probes(), options, self._backend, recipe
        )

    def _with_measured_rates(
        self, options: TrainOptions, frozen: set[str], freezes_levels: bool
    ) -> tuple[ir.Model, dict[str, LearningRate]]:
        probes = self._feed.single_probes(_SAMPLES_FOR_RATES)
        copy = trainable_copy(self.model, frozen, probes, self._backend, self._follows_float)
        # A user's loss may have any offset, so its size says nothing. Distillation then sets the rates.
        objective = self._objective if options.loss_graph is None else self._built_in(options)
        units = {
            name: unit for name, unit in copy.units.items() if unit.kind != "weight" or not freezes_levels
        }
        rates = {}
        # Another processor would measure slightly different rates, and the ranks would drift apart.
        if self._ranks.leads:
            size = self._feed.batch_size
            measured = measure_rates(copy.model, objective, units, probes, size, self._backend)
            rates = learning_rates(units, measured, options.learning_rate)
        return copy.model, self._ranks.broadcast(rates)

    def _migrated_rates(self, options: TrainOptions, saved: Snapshot) -> dict[str, LearningRate]:
        objective, probes = self._built_in(options), self._feed.probes()
        rates = rates_of_version_1(self.model, objective, probes, options.learning_rate, self._backend)
        # What the release that saved the run did not train stays frozen.
        return self._ranks.broadcast({name: rate for name, rate in rates.items() if name in saved.variables})

    def _resume(self, saved: Snapshot) -> tuple[FitState, dict[str, Array]]:
        self._feed.skip(saved.state.step)
        if self._objective.teacher is not None:
            self._objective.teacher.restore(saved.teacher_outputs)
        return saved.state, saved.variables

    def _report_at_start(self, frozen_by_user: set[str]) -> TrainReport:
        program, split, step = self.fit.program, self._feed.split, self.fit.state.step
        parameters = Record.of(self._trained.graph).collection(TRAINABLE_VARIABLES)
        count = sum(program.trained.get(name, 0) for name in parameters)
        report = TrainReport(step, self._objective.kind, count, len(split.validation), split.held_out)
        report.frozen = [
            name for name in parameters if name not in program.trained and name not in frozen_by_user
        ]
        report.obstacles = list(dict.fromkeys(map(str, program.obstacles)))
        report.resumed_from, report.bytes_per_step = step, program.shared_bytes
        by_reason: dict[str, dict[str, None]] = {}
        for obstacle in program.obstacles:
            by_reason.setdefault(obstacle.reason, {})[describe(obstacle.node)] = None
        for reason, nodes in by_reason.items():
            logger.warning("no gradient passes %s: %s", first_few(list(nodes)), reason)
        if not split.held_out and not self._is_migrated:
            logger.warning("training can prove no gain: %s", NOTHING_HELD_OUT)
        if report.frozen and report.obstacles:
            logger.warning("these parameters stay frozen: %s", quoted(report.frozen))
        return report

    def snapshot(self) -> Snapshot:
        """Return the run's state, which is valid until the next step."""
        split, teacher = self._feed.split, self._objective.teacher
        indices = split.training, np.array(split.validation, np.int64)
        return Snapshot(
            self.fit.state,
            self.fit.variables(),
            *indices,
            {} if teacher is None else teacher.cache.as_arrays(),
            self._contradiction,
            self._is_migrated,
        )

    def check(self, samples: Samples) -> None:
        """Raise if the labels of these additional samples do not suit the loss."""
        self._objective.check(samples)

    def step(self, batch: Samples | None = None) -> StepResult:
        start = time.perf_counter()
        loss = self.fit.step(None if batch is None else self._feed.in_place_of_next_batch(batch))
        if self._objective.teacher is not None:
            self._objective.teacher.cache.share(self._ranks)
        state = self.fit.state
        return StepResult(state.step, loss, state.losses.get(state.step), time.perf_counter() - start)

    def outcome(self) -> tuple[TrainReport, dict[str, Array]]:
        """Return the report and the best variables as if training ended here. It may still go on."""
        state = self.fit.outcome()
        report = replace(self._first_report, steps=state.step, losses=state.losses, best_step=state.best_step)
        report.stopped_early = state.step < self.options.steps
        report = self._ranks.broadcast(self._judged(report, state.best) if self._ranks.leads else report)
        return report, state.best if report.best_step else {}

    def _judged(self, report: TrainReport, best: dict[str, Array]) -> TrainReport:
        """Keep the best step only if its gain is beyond chance, and no output pays for it."""
        # A released version promised such a run its best state, on whatever samples it validates.
        if report.best_step and (report.held_out or self._is_migrated):
            report.gain = gain_beyond_chance(report.loss, self._figures({}), self._figures(best))
        # The loss of a language model is the measure itself.
        can_measure = self._follows_float and not self._trains_scales
        batches = partial(self._feed.some_validation, _SAMPLES_TO_MEASURE)
        before: dict[str, OutputError] = {}
        if can_measure and report.gain is None:
            before = simulated_errors(self.model, batches(), self._backend)
        elif can_measure and report.gain != "accuracy":
            write_state(trained := self.model.clone(), best)
            before, after = errors_before_and_after(self.model, trained, batches, self._backend)
            report.harmed = [name for name in after if after[name].is_clearly_worse_than(before[name])]
        if report.gain is None or report.harmed:
            report.best_step, report.gain = 0, None
            epochs = report.steps * self._feed.batch_size / len(self.split.training)
            is_close = bool(before) and all(error.is_close for error in before.values())
            report.advice = advice_after_no_gain(report, self.options, epochs, is_close)
        return report

    def _figures(self, variables: dict[str, Array]) -> dict[str, Array]:
        model = self._trained.clone()
        for name, array in variables.items():
            assign(model.graph.initializers[name], array)
        # A user's loss may compare the samples of a batch with each other.
        groups = self._feed.validation_groups(smallest=1 if self.options.loss_graph is None else 2)
        return Validator(model, self._objective, self._backend, ()).figures_on(groups)


def _split(
    model: ir.Model,
    data: tuple[Samples, Samples | None],
    options: TrainOptions,
    fewest: int,
    saved: Snapshot | None,
) -> Split:
    (samples, validation), seed = data, options.seed
    if saved is not None:
        held_out = validation is not None or not np.isin(saved.validation, saved.training).any()
        return Split(saved.training, saved.validation.tolist(), held_out, seed)
    if validation is not None:
        return Split.beside(len(samples), len(validation), seed)
    trained = options.steps * options.batch_size_for(samples)
    held = held_out_count(len(samples), for_a_gate=False, trained=trained)
    held = max(min(held, max(samples.within_tokens(held, _TOKENS_TO_VALIDATE), 2 * FEWEST_HELD_OUT)), fewest)
    return Split.of(len(samples), held, seed, recall_fitted(model.graph, samples))


def _has_token_loss(model: ir.Model, saved: Snapshot | None) -> bool:
    """A run that kept the teacher's logits began with their squared error, and goes on with that."""
    roles = Roles.of(model.graph)
    return roles.predicts_tokens and len(roles.heads) == 1 and not (saved and saved.teacher_outputs)
