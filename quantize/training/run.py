"""Training as a `Fit` of the whole model: it chooses the loss, the learning rates and the split of the data."""

import logging
import math
import time
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantize.data import Samples
from quantize.graph.merged import first_step_of
from quantize.graph.quantizer import quantizers_in
from quantize.graph.record import TRAINABLE_VARIABLES, Record, editing_record
from quantize.graph.roles import Roles
from quantize.graph.weight_ranges import refresh_weight_ranges
from quantize.metrics.simulation import simulated_errors
from quantize.optim.fit import Fit, FitState, require_finite
from quantize.optim.learning_rates import choose_learning_rates
from quantize.optim.optimizers import LearningRate
from quantize.optim.validation import Validator
from quantize.runtime.backend import Backend
from quantize.runtime.ranks import Ranks
from quantize.training.custom_loss import CustomObjective
from quantize.training.default_loss import reason_to_distill, with_loss_for_import
from quantize.training.feed import SampleFeed
from quantize.training.freezing import frozen_variables
from quantize.training.objective import BuiltInObjective, TrainingObjective
from quantize.training.options import StepResult, TrainOptions, TrainReport
from quantize.training.scales import trains_scales, with_frozen_levels, with_gains_applied
from quantize.training.split import MOST_HELD_OUT, Split
from quantize.training.token_objective import TokenObjective
from rewrites.builder import Builder
from rewrites.errors import describe, first_few, quoted
from rewrites.values import Array, assign, name_of

_SAMPLES_TO_MEASURE = 64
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
    ) -> None:
        """`data` holds the training samples and, if they are given separately, the validation samples."""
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
        others, most = (
            None if validation is None else len(validation),
            samples.within_tokens(MOST_HELD_OUT, _TOKENS_TO_VALIDATE),
        )
        split = Split.of(len(samples), options.seed, others, fewest_held_out, most)
        if saved is not None:
            split = replace(split, training=saved.training, validation=saved.validation.tolist())
        self._feed = SampleFeed(samples, validation, split, options, ranks)
        frozen, settings = (
            frozen_variables(model, options.freeze),
            options.fit_settings(self._feed.batch_size),
        )
        self._trains_scales = trains_scales(model, None if saved is None else saved.variables)
        self._objective: TrainingObjective
        if self._trains_scales:
            trained, rates = with_frozen_levels(model, frozen, options.learning_rate)
            # Each validation runs the teacher anew.
            every = settings.validate_every or math.ceil(settings.steps / _VALIDATIONS_OF_SCALES)
            settings = replace(settings, validate_every=every)
        else:
            trained, rates = first_step_of(model), self._rates(options, frozen, saved)
        if options.loss_graph is not None:
            self._objective = CustomObjective(model, samples, options, backend)
        elif self._trains_scales or _has_token_loss(model, saved):
            self._objective = TokenObjective(model, samples, options, backend)
        if validation is not None:
            self.check(validation)
        resumed = None if saved is None else self._resume(saved)
        self.fit = Fit(trained, self._objective, rates, self._feed, settings, backend, ranks, resumed)
        self._first_report = self._report_at_start(trained, frozen)

    def _rates(
        self, options: TrainOptions, frozen: set[str], saved: Snapshot | None
    ) -> dict[str, LearningRate]:
        """Choose the rates for all parameters and ranges. This sets the built-in objective, which it measures with."""
        model, backend, probes = self.model, self._backend, self._feed.probes()
        self._objective = built_in = BuiltInObjective(model, self._feed.samples, probes, options, backend)
        # This is the quantized outputs' mean squared error, relative to the variance of the float ones.
        error = self._ranks.broadcast(
            Validator(model, built_in.as_squared_error(), backend, ()).loss_on(probes)
        )
        rates = choose_learning_rates(model.graph, math.sqrt(require_finite(error, 0)), options.learning_rate)
        # What the release that saved the run did not train stays frozen.
        return {
            name: rate
            for name, rate in rates.items()
            if name not in frozen and (saved is None or name in saved.variables)
        }

    def _resume(self, saved: Snapshot) -> tuple[FitState, dict[str, Array]]:
        self._feed.skip(saved.state.step)
        if self._objective.teacher is not None:
            self._objective.teacher.restore(saved.teacher_outputs)
        return saved.state, saved.variables

    def _report_at_start(self, trained: ir.Model, frozen_by_user: set[str]) -> TrainReport:
        program, split, step = self.fit.program, self._feed.split, self.fit.state.step
        parameters = Record.of(trained.graph).collection(TRAINABLE_VARIABLES)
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
        # The loss of a language model is the measure itself.
        may_harm = report.loss == "distill" and self.options.teacher is None and not self._trains_scales
        if state.best_step and may_harm:
            report.harmed = self._ranks.broadcast(self._harmed_by(state.best) if self._ranks.leads else [])
        return (replace(report, best_step=0), {}) if report.harmed else (report, state.best)

    def _harmed_by(self, variables: dict[str, Array]) -> list[str]:
        """Return the outputs that are clearly further from float than before. A loss may overlook a small channel."""
        trained = self.model.clone()
        write_state(trained, variables)
        before, after = (
            simulated_errors(each, self._feed.some_validation(_SAMPLES_TO_MEASURE), self._backend)
            for each in (self.model, trained)
        )
        return [name for name, error in after.items() if error.is_clearly_worse_than(before[name])]


def _has_token_loss(model: ir.Model, saved: Snapshot | None) -> bool:
    """A run that kept the teacher's logits began with their squared error, and goes on with that."""
    roles = Roles.of(model.graph)
    return roles.predicts_tokens and len(roles.heads) == 1 and not (saved and saved.teacher_outputs)


def write_state(model: ir.Model, state: dict[str, Array]) -> None:
    """Write the variables into the graph, which keeps the original float values for the teacher."""
    graph, op = model.graph, Builder(model.graph)
    with editing_record(graph) as record:
        ranges = {name_of(v) for quantizer in quantizers_in(graph) for v in quantizer.variables.values()}
        for name, array in with_gains_applied(model, state).items():
            if name not in ranges and array.dtype.kind == "f":
                record.keep_original(op, graph.initializers[name])
            assign(graph.initializers[name], array)
    refresh_weight_ranges(model)
