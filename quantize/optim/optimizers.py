"""The optimizer's update and its schedule, as nodes."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from quantize.optim.packing import Pack
from quantize.optim.settings import FitSettings
from quantize.runtime.backend import AdamUpdate, Backend
from quantize.runtime.state import State
from rewrites.builder import Builder
from rewrites.values import Array, array_of, name_of

_MOMENTUM, _SQUARE_DECAY = 0.9, 0.999
# Epsilon is far below any real gradient, because losses are relative and gradients come in all sizes.
_EPSILON = 1e-12
_WARM_UP_SHARE = 0.05
# The pull of soft rounding grows from the first to the second, where 1 is what a steady gradient achieves.
_FIRST_PULL, _LAST_PULL = 0.07, 1.2


@dataclass(frozen=True)
class LearningRate:
    """The learning rate of one variable: how far a step moves it at most. `rate` may vary by channel."""

    rate: Array
    # Whether the rate is a distance whatever the size of the gradient, even for SGD.
    normalized: bool
    # Whether the variable's logarithm is trained, so that it moves by a share of itself and keeps its sign.
    logarithmic: bool = False
    # The share of the steps after which a cosine schedule has brought it to 0.
    until: float = 1.0
    # For soft rounding: the variable counts levels from the first to the last, and is on one by `until`.
    levels: tuple[int, int] | None = None


def add_optimizer(
    op: Builder,
    state: State,
    gradients: Mapping[ir.Value, ir.Value],
    rates: Mapping[str, LearningRate],
    settings: FitSettings,
    backend: Backend,
) -> None:
    done = state.zeros(op, "optimizer/step")
    step = op.Add(done, 1.0)
    state.update(op, done, step)
    correction = op.constant(1.0)
    if settings.optimizer == "adam":
        # This is Adam's correction for the bias of its two averages, which start from 0.
        square_bias, bias = (
            op.Sub(1.0, op.Pow(op.constant(decay), step)) for decay in (_SQUARE_DECAY, _MOMENTUM)
        )
        correction = op.Div(op.Sqrt(square_bias), bias)
    kinds = sorted({(rate.until, rate.levels is not None) for rate in rates.values()})
    schedules = {kind: _schedule(op, step, settings, *kind) for kind in kinds}
    factors = {kind: op.Mul(schedule, correction) for kind, schedule in schedules.items()}
    if settings.max_gradient_norm is not None:
        gradients = _clipped(op, gradients, float(settings.max_gradient_norm))
    for pack in _packs(op, gradients, rates, backend.largest_packed if settings.optimizer == "adam" else 0):
        first = pack.variables[0]
        learning_rate = rates[name_of(first)]
        kind = learning_rate.until, learning_rate.levels is not None
        schedule_factor, projection = factors[kind], None
        if learning_rate.levels is not None:
            progress = op.Div(step, learning_rate.until * settings.steps)
            projection = partial(_pulled, op, learning_rate, schedules[kind], progress)
        if settings.optimizer == "adam" and len(pack.variables) == 1 and not learning_rate.logarithmic:
            decays = _MOMENTUM, _SQUARE_DECAY, _EPSILON
            update = AdamUpdate(
                first, gradients[first], learning_rate.rate, schedule_factor, *decays, projection
            )
            if backend.fuse_adam(op, state, update):
                continue
        slope = pack.joined(
            [op.Mul(gradients[x], x) if learning_rate.logarithmic else gradients[x] for x in pack.variables]
        )
        if settings.optimizer == "adam":
            direction = _adam(op, state, pack, slope)
        else:
            direction = _sgd(op, state, pack, slope, learning_rate.normalized)
        rate = pack.joined_arrays([rates[name_of(x)].rate.astype(np.float32) for x in pack.variables])
        move = op.Mul(direction, op.Mul(schedule_factor, rate))
        moves = pack.parts(op.Exp(move) if learning_rate.logarithmic else move)
        for variable, own in zip(pack.variables, moves, strict=True):
            following = op.Div(variable, own) if learning_rate.logarithmic else op.Sub(variable, own)
            state.update(op, variable, following if projection is None else projection(following))


def _packs(
    op: Builder, variables: Iterable[ir.Value], rates: Mapping[str, LearningRate], largest: int
) -> list[Pack]:
    """Variables of up to that size that move in the same way share a pack. Every other has one of its own."""
    groups: dict[object, list[ir.Value]] = {}
    for variable in variables:
        rate = rates[name_of(variable)]
        is_shared = 0 < array_of(variable).size <= largest and rate.levels is None
        groups.setdefault((rate.until, rate.logarithmic) if is_shared else variable, []).append(variable)
    return [Pack(op, group) for group in groups.values()]


def _pulled(op: Builder, rate: LearningRate, schedule: ir.Value, progress: ir.Value, x: ir.Value) -> ir.Value:
    """Move x towards its nearest level by k (1 - 2 |x - level|), but not past it. From a progress of 1, round it.

    That is a step down the penalty of AdaRound. Taken apart from Adam's, it needs no weight that suits the loss.
    """
    assert rate.levels is not None
    strength = op.Mul(op.Pow(op.constant(_LAST_PULL / _FIRST_PULL), op.Min(progress, 1.0)), _FIRST_PULL)
    k = op.Mul(op.Mul(schedule, strength), float(rate.rate))
    stretch = op.Add(op.Add(k, k), 1.0)
    reach = op.Where(op.Less(progress, 1.0), op.Div(k, stretch), 1.0)
    x = op.Clip(x, *map(float, rate.levels))
    level = op.Round(x)
    offset = op.Sub(x, level)
    return op.Add(level, op.Mul(op.Sub(offset, op.Clip(offset, op.Neg(reach), reach)), stretch))


def _clipped(op: Builder, gradients: Mapping[ir.Value, ir.Value], limit: float) -> dict[ir.Value, ir.Value]:
    """Scale all gradients by one factor, so that their global norm is at most the limit."""
    norm = op.Sqrt(op.Sum(*(op.reduce("ReduceSumSquare", gradient) for gradient in gradients.values())))
    factor = op.Div(limit, op.Max(norm, limit))
    return {variable: op.Mul(gradient, factor) for variable, gradient in gradients.items()}


def _schedule(op: Builder, step: ir.Value, settings: FitSettings, until: float, is_soft: bool) -> ir.Value:
    """The schedule factor: a short linear warm-up, then a cosine decay over that share of the steps."""
    if settings.schedule == "constant":
        return op.constant(1.0)
    rise = op.Min(op.Div(step, max(1.0, _WARM_UP_SHARE * settings.steps)), 1.0)
    if is_soft:
        # Weights must still make up for each other when the last of them settle, so the rate only halves.
        progress = op.Div(step, until * settings.steps)
        return op.Where(op.Less(progress, 1.0), op.Mul(rise, op.Sub(1.0, op.Mul(progress, 0.5))), 0.0)
    angle = op.Min(op.Mul(op.Sub(step, 1.0), math.pi / (until * settings.steps)), math.pi)
    return op.Mul(rise, op.Mul(op.Add(op.Cos(angle), 1.0), 0.5))


def _adam(op: Builder, state: State, pack: Pack, slope: ir.Value) -> ir.Value:
    def average(name: str, sample: ir.Value, decay: float) -> ir.Value:
        before = pack.zeros(state, name)
        after = op.Add(before, op.Mul(op.Sub(sample, before), 1.0 - decay))
        state.update(op, before, after)
        return after

    mean, square = average("mean", slope, _MOMENTUM), average("square", op.Mul(slope, slope), _SQUARE_DECAY)
    return op.Div(mean, op.Add(op.Sqrt(square), _EPSILON))


def _sgd(op: Builder, state: State, pack: Pack, slope: ir.Value, normalized: bool) -> ir.Value:
    before = pack.zeros(state, "velocity")
    velocity = op.Add(op.Mul(before, _MOMENTUM), slope)
    state.update(op, before, velocity)
    if not normalized:
        return velocity
    # Noise cancels in Adam's average, whose steps are therefore about a quarter of its rate.
    size = op.Mul(op.Sqrt(op.reduce("ReduceMean", op.Mul(velocity, velocity))), 4.0)
    return op.Div(velocity, op.Add(size, _EPSILON))
