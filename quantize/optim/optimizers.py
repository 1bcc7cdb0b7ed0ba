"""The optimizer's update and its schedule, as nodes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from quantize.optim.settings import FitSettings
from rewrites.builder import DOMAIN, Builder
from rewrites.program import VariableStore
from rewrites.values import Array, array_of, name_of

_MOMENTUM, _SQUARE_DECAY = 0.9, 0.999
# Far below any real gradient: losses are relative, so gradients come in all sizes.
_EPSILON = 1e-12
_WARM_UP_SHARE = 0.05


@dataclass(frozen=True)
class LearningRate:
    """How far one step moves a variable at most. `rate` may vary by channel."""

    rate: Array
    # Whether the rate is a distance whatever the size of the gradient, even for SGD.
    normalized: bool
    # Whether the variable's logarithm is trained, so that it moves by a share of itself and keeps its sign.
    logarithmic: bool = False


@dataclass
class State:
    """A graph's variables: what each starts from, and the output that holds its next value.

    Those that a kernel updates `in_place` have no such output. The kernels' `completion_flags` keep them in the graph.
    """

    initial: dict[str, Array] = field(default_factory=dict)
    updates: dict[str, str] = field(default_factory=dict)
    in_place: set[str] = field(default_factory=set)
    completion_flags: list[ir.Value] = field(default_factory=list)

    def store(self, blocks: Mapping[str, Sequence[str]] | None = None) -> VariableStore:
        return VariableStore(self.initial, self.in_place, blocks)

    def zeros(self, op: Builder, name: str, like: ir.Value | None = None) -> ir.Value:
        """A new variable. It is an input, as an initializer would only be a second copy of the zeros."""
        shape = () if like is None or like.shape is None else like.shape.numpy()
        value = op.input(name, like=ir.val("", ir.DataType.FLOAT, shape))
        self.initial[name_of(value)] = np.broadcast_to(np.float32(0), shape)
        return value

    def update(self, op: Builder, variable: ir.Value, following: ir.Value) -> None:
        if variable.is_initializer():
            self.initial[name_of(variable)] = array_of(variable)
        self.updates[name_of(variable)] = name_of(op.output(f"{variable.name}/next", following))


def add_optimizer(
    op: Builder,
    state: State,
    gradients: Mapping[ir.Value, ir.Value],
    rates: Mapping[str, LearningRate],
    settings: FitSettings,
) -> None:
    done = state.zeros(op, "optimizer/step")
    step = op.Add(done, 1.0)
    state.update(op, done, step)
    schedule_factor = _schedule(op, step, settings)
    if settings.optimizer == "adam":
        # Both averages start from 0, which this undoes.
        square_bias, bias = (
            op.Sub(1.0, op.Pow(op.constant(decay), step)) for decay in (_SQUARE_DECAY, _MOMENTUM)
        )
        schedule_factor = op.Mul(schedule_factor, op.Div(op.Sqrt(square_bias), bias))
    if settings.max_gradient_norm is not None:
        gradients = _clipped(op, gradients, float(settings.max_gradient_norm))
    for variable, gradient in gradients.items():
        learning_rate = rates[name_of(variable)]
        if settings.optimizer == "adam" and _suits_kernel(variable, learning_rate):
            _adam_in_kernel(
                op, state, variable, gradient, learning_rate.rate.astype(np.float32), schedule_factor
            )
            continue
        slope = op.Mul(gradient, variable) if learning_rate.logarithmic else gradient
        if settings.optimizer == "adam":
            direction = _adam(op, state, variable, slope)
        else:
            direction = _sgd(op, state, variable, slope, learning_rate.normalized)
        move = op.Mul(direction, op.Mul(schedule_factor, learning_rate.rate.astype(np.float32)))
        state.update(
            op,
            variable,
            op.Div(variable, op.Exp(move)) if learning_rate.logarithmic else op.Sub(variable, move),
        )


def _clipped(op: Builder, gradients: Mapping[ir.Value, ir.Value], limit: float) -> dict[ir.Value, ir.Value]:
    """All scaled by one factor, so that their length as one vector is at most the limit."""
    norm = op.Sqrt(op.Sum(*(op.reduce("ReduceSumSquare", gradient) for gradient in gradients.values())))
    factor = op.Div(limit, op.Max(norm, limit))
    return {variable: op.Mul(gradient, factor) for variable, gradient in gradients.items()}


def _suits_kernel(variable: ir.Value, learning_rate: LearningRate) -> bool:
    varying_axes = sum(size != 1 for size in learning_rate.rate.shape)
    return variable.dtype == ir.DataType.FLOAT and not learning_rate.logarithmic and varying_axes <= 1


def _adam_in_kernel(
    op: Builder, state: State, variable: ir.Value, gradient: ir.Value, rate: Array, schedule_factor: ir.Value
) -> None:
    """One pass over memory, and no second copy of the averages or, where that is safe, of the variable."""
    in_place = _is_unread_after(gradient, variable)
    averages = [state.zeros(op, f"optimizer/{variable.name}/{name}", variable) for name in ("mean", "square")]
    done, *following = op.custom(
        "AdamUpdate",
        *(variable, gradient, *averages, op.constant(rate.squeeze()), schedule_factor),
        like=[schedule_factor] if in_place else [schedule_factor, variable],
        axis=next((axis - rate.ndim for axis, size in enumerate(rate.shape) if size != 1), 0),
        mean_weight=1.0 - _MOMENTUM,
        square_weight=1.0 - _SQUARE_DECAY,
        epsilon=_EPSILON,
    ).outputs
    state.in_place.update(map(name_of, averages))
    if in_place:
        state.initial[name_of(variable)] = array_of(variable)
        state.in_place.add(name_of(variable))
        state.completion_flags.append(done)
    else:
        state.update(op, variable, *following)


def _is_unread_after(gradient: ir.Value, variable: ir.Value) -> bool:
    """Whether nothing reads the variable's memory once its gradient is known.

    Our kernels give no views of their inputs, and onnxruntime neither merges nor moves them.
    """
    readers = variable.consumers()
    if variable.is_graph_output() or any(reader.domain != DOMAIN for reader in readers):
        return False
    return _all_precede(set(readers), gradient)


def _all_precede(nodes: set[ir.Node], value: ir.Value) -> bool:
    """A search by breadth, which for a weight's quantizer and its gradient ends after two nodes."""
    queue, seen = [value.producer()], set[ir.Node]()
    for node in queue:
        if nodes <= seen:
            break
        if node is not None and node not in seen:
            seen.add(node)
            queue += node.predecessors()
    return nodes <= seen


def _schedule(op: Builder, step: ir.Value, settings: FitSettings) -> ir.Value:
    """The share of the full rate: a short linear rise, then half a cosine that ends just after the last step."""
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
