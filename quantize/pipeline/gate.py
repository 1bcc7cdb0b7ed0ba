"""Decides whether an export is good enough to be written. docs/exporting.md states the rules."""

import logging
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Annotated, TypeAlias

import onnxruntime as ort

from quantize.calibration.options import Standing
from quantize.data.tokens import TokenInputs
from quantize.diagnosis.examining import ExamineOptions
from quantize.diagnosis.findings import Diagnosis
from quantize.graph.files import finished, open_model
from quantize.metrics.comparison import Comparison, default_session
from quantize.pipeline.measurement import Measurement
from rewrites.errors import QuantizeError, quoted, shortened
from rewrites.options import Flag, check_share
from rewrites.saving import save_model

Metric: TypeAlias = Callable[[ort.InferenceSession], float]

# Without `max_drop`, a metric may lose this share of the float model's score.
_METRIC_DROP = 0.01
# This budget, a fifth of that of `compare`, is enough to find the worst layers.
_MULTIPLICATIONS = 3e11
# The worst layers are named only if they do this share of the damage together.
_LEAST_SHARE_TO_NAME = 0.05
# A decoder drifts if its KL divergence on a long sequence is this many times the usual one, and at least so high.
_DRIFT_FACTOR, _LEAST_DRIFT = 5, 0.05
_flag = partial(Flag, "gate", is_share=True)

logger = logging.getLogger("onnx_qat")


class AccuracyError(QuantizeError):
    """The export is far from the float model, or misses a gate. `comparison` has what was measured."""

    def __init__(self, message: str, comparison: Comparison | None = None) -> None:
        super().__init__(message)
        self.comparison = comparison


@dataclass(frozen=True)
class GateOptions:
    """What the user demands of an export. `quantize.quantize_model` documents each."""

    min_agreement: Annotated[
        float | None, _flag("write nothing below this, such as 0.98; 0 writes anything")
    ] = None
    max_drop: Annotated[
        float | None, _flag("with labels: write nothing that loses more accuracy, such as 0.01 or 1%%")
    ] = None
    metric: Metric | None = None

    def __post_init__(self) -> None:
        if self.min_agreement is not None:
            check_share("the least agreement", self.min_agreement)
        if self.metric is not None and not callable(self.metric):
            raise QuantizeError(f"the metric is {self.metric!r}; pass a function from a session to a score")
        # A metric has units of its own, but an accuracy cannot lose more than all.
        limit = math.inf if self.metric is not None else 1
        if self.max_drop is not None and not (isinstance(self.max_drop, Real) and 0 <= self.max_drop < limit):
            raise QuantizeError(
                f"the greatest drop is {self.max_drop!r}; pass a number such as 0.01, which is one point of accuracy"
            )

    @property
    def can_fail(self) -> bool:
        return bool(self.min_agreement) or self.max_drop is not None or self.metric is not None

    @property
    def needs_labels(self) -> bool:
        return self.max_drop is not None and self.metric is None


@dataclass(frozen=True)
class _Check:
    finding: str
    # By how much the figure is better than the demand, and its standard error.
    margin: float
    uncertainty: float

    @property
    def standing(self) -> Standing:
        # The allowance is for the rounding of shares. A score of NaN misses.
        if not self.margin >= -1e-12:
            return Standing.MISSED
        return Standing.SURELY_MET if self.margin >= self.uncertainty else Standing.MET


class Gate:
    def __init__(self, options: GateOptions, measurement: Measurement) -> None:
        self._options, self._measurement = options, measurement
        self._float_score = math.nan

    def standing(self, comparison: Comparison, session: ort.InferenceSession) -> Standing:
        return min((each.standing for each in self._checks(comparison, session)), default=Standing.SURELY_MET)

    def require(
        self,
        path: Path,
        comparison: Comparison,
        session: ort.InferenceSession,
        must_be_close: bool,
        remedy: str,
    ) -> list[str]:
        """Raise if the file must not be written, and else return what it met. A poor file gets a warning.

        `remedy` says what to try then.
        """
        checks = self._checks(comparison, session)
        faults = [each.finding for each in checks if each.standing == Standing.MISSED]
        far = comparison.far_outputs
        way_out = "lower the gate" if faults else "write it anyway with --min-agreement 0"
        if must_be_close and not faults:
            ungated = [name for name in far if not self._speaks_for(name, comparison)]
            faults = [_far_from_float(ungated, comparison)] if ungated else []
        if (drift := _drift(comparison, self._measurement.samples.signature.tokens)) is not None:
            if self._options.min_agreement != 0:
                raise AccuracyError(
                    f"nothing was written: {drift}; leave out --activation-bits, or raise --sequence-length; "
                    "or write it anyway with --min-agreement 0",
                    comparison,
                )
            logger.warning("%s", drift)
        if not faults and not far:
            return [each.finding for each in checks]
        blame = self._blame(path, remedy)
        if faults:
            raise AccuracyError(
                f"nothing was written: {' and '.join(faults)}{blame}; or {way_out}", comparison
            )
        logger.warning("%s%s", _far_from_float(far, comparison), blame)
        return [each.finding for each in checks]

    def _speaks_for(self, output: str, comparison: Comparison) -> bool:
        """Whether the user's gate takes the place of the default one for this output."""
        if self._options.min_agreement == 0 or self._options.metric is not None:
            return True
        labelled = self._measurement.options.label_output or next(iter(comparison.errors))
        return self._options.can_fail and output == labelled

    def _checks(self, comparison: Comparison, session: ort.InferenceSession) -> list[_Check]:
        least, drop = self._options.min_agreement, self._options.max_drop
        # Accuracies differ only where predictions do, so the agreement's uncertainty also serves for the drop.
        uncertainty, on = comparison.agreement_uncertainty or 0.0, f"on {comparison.samples} samples"
        checks = []
        if least:
            agreement = comparison.agreement or 0.0
            finding = f"the agreement is {agreement:.2%} {on}, and at least {least:.2%} was asked for"
            checks.append(_Check(finding, agreement - least, uncertainty))
        if self._options.metric is not None:
            exact, score = self._float_score, self._score(session)
            drop = _METRIC_DROP * abs(exact) if drop is None else drop
            finding = f"the metric went from {exact:.6g} to {score:.6g}, and may drop by {drop:.6g}"
            checks.append(_Check(finding, drop - (exact - score), 0.0))
        elif drop is not None:
            if comparison.float_accuracy is None or comparison.accuracy is None:
                raise QuantizeError(
                    "--max-drop found no labels to measure on; check them, or use --min-agreement"
                )
            exact, score = comparison.float_accuracy, comparison.accuracy
            finding = f"the accuracy went from {exact:.2%} to {score:.2%} {on}, and may drop by {drop:.2%}"
            checks.append(_Check(finding, drop - (exact - score), uncertainty))
        return checks

    def score_float_model(self) -> None:
        """Call this first if there is a metric."""
        with tempfile.TemporaryDirectory(prefix="onnx-qat-") as folder:
            path = Path(folder, "float.onnx")
            save_model(finished(open_model(self._measurement.original)), path)
            score = self._score(default_session(path, self._measurement.options.threads))
        if not math.isfinite(score):
            raise QuantizeError(f"the metric of the float model is {score}; return a finite score")
        self._float_score = score

    def _score(self, session: ort.InferenceSession) -> float:
        assert self._options.metric is not None
        score = self._options.metric(session)
        try:
            return float(score)
        except (TypeError, ValueError):
            raise QuantizeError(
                f"the metric returned {score!r}; return one number, higher if better"
            ) from None

    def _blame(self, path: Path, remedy: str) -> str:
        """Name the layers that do most damage, and what to try next."""
        measured = self._measurement
        if measured.samples.signature.predicts_tokens:
            return f"; {remedy}"
        options = ExamineOptions(None, _MULTIPLICATIONS, measured.seed, measured.options.threads)
        try:
            found = measured.examine(path, options)
        except QuantizeError:
            found = Diagnosis()
        worst = found.culprits() or found.by_damage()[:3]
        if worst and sum(each.damage_share or 0 for each in worst) < _LEAST_SHARE_TO_NAME:
            return f"; the damage is spread over many layers; {remedy}"
        shares = ", ".join(f"'{shortened(each.name)}' ({each.damage_share:.0%})" for each in worst)
        where = f"; most damage comes from {shares}" if worst else ""
        return f"{where}; {remedy}"


def _drift(comparison: Comparison, tokens: TokenInputs | None) -> str | None:
    """Describe how a decoder fails on a long sequence or through its cache, if it does so there alone."""
    long, error = comparison.long_sequence, next(iter(comparison.errors.values()), None)
    if long is None or error is None or error.kl_divergence is None:
        return None
    worst = max(long.kl_divergence, long.cached_kl_divergence)
    # After an encoder, the joined samples do not follow from its states, and so are harder in themselves.
    usual = long.kl_divergence if tokens and tokens.follows_encoder else error.kl_divergence
    if worst <= max(_DRIFT_FACTOR * usual, _LEAST_DRIFT):
        return None
    where = "through the cache" if worst > long.kl_divergence else "in one run"
    return (
        f"the KL divergence is {error.kl_divergence:.2g} on the samples, "
        f"but {worst:.2g} on {long.tokens} tokens {where}"
    )


def _far_from_float(names: list[str], comparison: Comparison) -> str:
    """Describe the worst of these outputs, and name a few of the others."""
    name, *others = sorted(names, key=lambda each: -comparison.errors[each].error)
    also = f", as with {quoted(others)}" if others else ""
    figures = [f"an error of {comparison.errors[name].error:.0%} of its variation"]
    if comparison.agreement is not None and len(comparison.errors) == 1:
        figures.append(f"{comparison.agreement:.0%} agreement")
    return f"the output '{name}' is far from the float model's ({', '.join(figures)}){also}"
