"""Whether a trained state is better than the calibrated one beyond chance, and why not."""

import math
from collections.abc import Mapping

import numpy as np

from quantize.training.options import Gain, TrainedLoss, TrainOptions, TrainReport
from rewrites.values import Array

# Each figure has one number for each group of validation samples. Lower is better.
Figures = Mapping[str, Array]
LOSS, DISTANCE, MISTAKES = "loss", "distance", "mistakes"

NOTHING_HELD_OUT = (
    "no sample is left that calibration did not see, so pass 20 or more different ones, or --validation-data"
)

# These are quantiles of the normal distribution, for 5% and 1%. Mistakes are few, and so easier to get by luck.
_LIKELY, _SURE = 1.645, 2.326
# Groups with less than this share of the mean error hardly count in a ratio.
_NEGLIGIBLE = 0.1
# After so many passes over the data, a run that gains nothing has more likely run out of samples than of steps.
_MANY_EPOCHS = 10


def gain_beyond_chance(loss: TrainedLoss, before: Figures, after: Figures) -> Gain | None:
    """Say what has improved on the validation samples, if anything has.

    The cross-entropy also falls when predictions only get sharper. So labels count by the mistakes.
    """
    if MISTAKES in before:
        change = after[MISTAKES] - before[MISTAKES]
        if _is_negative(change, _SURE):
            return "accuracy"
        if change.mean() > 0 if loss == "cross-entropy" else _is_negative(-change, _LIKELY):
            return None
    if DISTANCE in before:
        return "fidelity" if _has_fallen(before[DISTANCE], after[DISTANCE]) else None
    return "loss" if _has_fallen(before[LOSS], after[LOSS]) else None


def _has_fallen(before: Array, after: Array) -> bool:
    """A few samples hold most of an error, and would drown a gain on all others. Ratios count each alike."""
    if not after.mean() < before.mean():
        return False
    if min(before.min(), after.min()) < -_NEGLIGIBLE * before.mean() / 2 or before.mean() <= 0:
        return _is_negative(after - before, _LIKELY)
    floor = _NEGLIGIBLE * before.mean()
    return _is_negative(np.log((after + floor) / (before + floor)), _LIKELY)


def _is_negative(differences: Array, z: float) -> bool:
    """Student's one-sided t-test, with the Cornish-Fisher expansion of its quantile."""
    freedom = len(differences) - 1
    if freedom < 1:
        return False
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return bool(differences.mean() + t * differences.std(ddof=1) / math.sqrt(len(differences)) < 0)


def advice_after_no_gain(report: TrainReport, options: TrainOptions, epochs: float, is_close: bool) -> str:
    """Give the likely cause, and a remedy. `is_close` says that the calibrated model is within its tolerances."""
    fell = min(report.losses.values()) < report.losses[0]
    if not report.held_out:
        return NOTHING_HELD_OUT
    if options.learning_rate is not None and not fell:
        return "the learning rate may not suit this model, so leave it out to have it measured"
    if is_close and report.loss in ("distill", "both") and options.teacher is None:
        return "it is so close to float that little is left to gain, so leave out --steps, or use fewer bits"
    if fell and not report.harmed:
        return "a small gain takes many samples to show, so pass more, or more --steps"
    if epochs > _MANY_EPOCHS:
        return f"it saw each sample {epochs:.0f} times, so pass more of them"
    return "short runs seldom beat calibration, so try ten times the steps, or --reconstruct if you have not"
