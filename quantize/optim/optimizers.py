"""The optimizer's update and its schedule, as nodes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantize.optim.settings import FitSettings
from quantize.runtime.backend import AdamUpdate, Backend
from quantize.runtime.state import State
from rewrites.builder import Builder
from rewrites.values import Array, name_of

_MOMENTUM, _SQUARE_DECAY = 0.9, 0.999
# Epsilon is far below any real gradient, because losses are relative and gradients come in all sizes.
_EPSILON = 1e-12
_WARM_UP_SHARE = 0.05


@dataclass(frozen=True)
class LearningRate:
    """The learning rate of one variable: how far a step moves it at most. `rate` may vary by channel."""

    rate: Array
    # Whether the rate is a distance whatever the size of the gradient, even for SGD.
    normalized: bool
    # Whether the variable's logarithm is trained, so that it moves by a share of itself and keeps its sign.
    logarithmic: bool = False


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
    schedule_factor = _schedule(op, step, settings)
    if settings.optimizer == "adam":
        # This is Adam's correction for the bias of its two averages, which start from 0.
        square_bias, bias = (
            op.Sub(1.0, op.Pow(op.constant(decay), step)) for decay in (_SQUARE_DECAY, _MOMENTUM)
        )
        schedule_factor = op.Mul(schedule_factor, op.Div(op.Sqrt(square_bias), bias))
    if settings.max_gradient_norm is not None:
        gradients = _clipped(op, gradients, float(settings.max_gradient_norm))
    for variable, gradient in gradients.items():
        learning_rate = rates[name_of(variable)]
        update = AdamUpdate(
            variable, gradient, learning_rate.rate, schedule_factor, _MOMENTUM, _SQUARE_DECAY, _EPSILON
        )
        if (
            settings.optimizer == "adam"
            and not learning_rate.logarithmic
            and backend.fuse_adam(op, state, update)
        ):
            continue
        slope = op.Mul(gradient, variable) if learning_rate.logarithmic else gradient
        if settings.optimizer == "adam":
            direction = _adam(op, state, variable, slope)
        else:
            direction = _sgd(op, state, variable, slope, learning_rate.normalized)
        move = op.Mul(direction, op.Mul(schedule_factor, learning_rate.rate.astype(np.float32)))
        following = op.Div(variable, op.Exp(move)) if learning_rate.logarithmic else op.Sub(variable, move)
        state.update(op, variable, following)


def _clipped(op: Builder, gradients: Mapping[ir.Value, ir.Value], limit: float) -> dict[ir.Value, ir.Value]:
    """Scale all gradients by one factor, so that their global norm is at most the limit."""
    norm = op.Sqrt(op.Sum(*(op.reduce("ReduceSumSquare", gradient) for gradient in gradients.values())))
    factor = op.Div(limit, op.Max(norm, limit))
    return {variable: op.Mul(gradient, factor) for variable, gradient in gradients.items()}


def _schedule(op: Builder, step: ir.Value, settings: FitSettings) -> ir.Value:
    """The schedule factor: a short linear warm-up, then a cosine decay that ends just after the last step."""
    if settings.schedule == "constant":
        return op.constant(1.0)
    rise = op.Min(op.Div(step, max(1.0, _WARM_UP_SHARE * settings.steps)), 1.0)
    angle = op.Mul(op.Sub(step, 1.0), math.pi / settings.steps)
    return op.Mul(rise, op.Mul(op.Add(op.Cos(angle), 1.0), 0.5))


def _adam(op: Builder, state: State, variable: ir.Value, slope: ir.Value) -> ir.Value:
    def average(name: str, sample: ir.Value, decay: float) -> ir.Value:
        before = state.zeros(op, f"optimizer/{variable.name}/{name}", like=variable)
        after = op.Add(before, op.Mul(op.Sub(sample, before), 1.0 - decay))
        state.update(op, before, after)
        return after

    mean, square = average("mean", slope, _MOMENTUM), average("square", op.Mul(slope, slope), _SQUARE_DECAY)
    return op.Div(mean, op.Add(op.Sqrt(square), _EPSILON))


def _sgd(op: Builder, state: State, variable: ir.Value, slope: ir.Value, normalized: bool) -> ir.Value:
    before = state.zeros(op, f"optimizer/{variable.name}/velocity", like=variable)
    velocity = op.Add(op.Mul(before, _MOMENTUM), slope)
    state.update(op, before, velocity)
    if not normalized:
        return velocity
    # Noise cancels in Adam's average, whose steps are therefore about a quarter of its rate.
    size = op.Mul(op.Sqrt(op.reduce("ReduceMean", op.Mul(velocity, velocity))), 4.0)
    return op.Div(velocity, op.Add(size, _EPSILON))
