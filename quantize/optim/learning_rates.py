"""Learning rates that are measured on the model at hand.

Adam moves each element by about its rate, whatever the size of its gradient. While gradients are mostly noise,
that keeps the loss above its minimum by about a quarter of sum(rate * |gradient|), whatever the curvature. So each
kind of variable gets the rate for which that sum is a fixed share of the loss, up to a limit in its own unit.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantize.data import Batch
from quantize.graph.modes import leave_training
from quantize.optim.fit import require_finite
from quantize.optim.objective import Objective
from quantize.optim.optimizers import LearningRate
from quantize.optim.step import specialized
from quantize.optim.units import Kind, Unit
from quantize.runtime.backend import Backend
from rewrites.autodiff import GradientBuilder
from rewrites.editing import keep_outputs
from rewrites.values import name_of

logger = logging.getLogger("onnx_qat")

_SHARES_OF_LOSS: dict[Kind, float] = {"weight": 1.0, "gain": 0.1, "vector": 0.1, "range": 0.05}
_HIGHEST_RATES: dict[Kind, float] = {"weight": 0.03, "gain": 0.005, "vector": 0.01, "range": 0.005}
# Weights stop after this share of the steps, so that what is continuous adapts to their final levels.
_WEIGHTS_UNTIL = 0.8


def measure_rates(
    model: ir.Model,
    objective: Objective,
    units: Mapping[str, Unit],
    samples: Sequence[Batch],
    batch_size: int,
    backend: Backend,
) -> dict[Kind, float]:
    """Return the rate of each kind, in its unit. Each of the `samples` is a batch of one."""
    loss, slopes = _loss_and_slopes(model, objective, units, samples, backend)
    rates = dict(_HIGHEST_RATES)
    for kind, slope in slopes.items():
        if slope > 0:
            # The noise of a batch's gradient falls with the root of its size.
            safe = _SHARES_OF_LOSS[kind] * max(loss, 0) * math.sqrt(batch_size) / slope
            rates[kind] = min(rates[kind], safe)
    logger.debug("learning rates: %s", rates)
    return rates


def learning_rates(
    units: Mapping[str, Unit], measured: Mapping[Kind, float], given: float | None
) -> dict[str, LearningRate]:
    """A `given` rate is that of all parameters. Gains and ranges then change by no larger a share of themselves."""
    rates = {}
    for name, unit in units.items():
        rate = measured[unit.kind] * unit.size
        if given is None:
            until = _WEIGHTS_UNTIL if unit.kind == "weight" else 1.0
            rates[name] = LearningRate(rate, True, logarithmic=unit.kind == "range", until=until)
        elif unit.kind in ("gain", "range"):
            rates[name] = LearningRate(np.minimum(rate, given), True, logarithmic=unit.kind == "range")
        else:
            rates[name] = LearningRate(np.array(given), normalized=False)
    return rates


def _loss_and_slopes(
    model: ir.Model,
    objective: Objective,
    units: Mapping[str, Unit],
    samples: Sequence[Batch],
    backend: Backend,
) -> tuple[float, dict[Kind, float]]:
    """Return the mean loss, and for each kind the mean of sum(unit * |gradient|)."""
    probe = model.clone()
    # The statistics of one sample would not do for a live batch normalization.
    leave_training(probe.graph, still_observes=lambda quantizer: quantizer.is_weight)
    probe = specialized(probe, None, objective.opset)
    backend.before_gradients(probe, units)
    graph = probe.graph
    op = GradientBuilder(graph, "slopes", on_missing=lambda _: None, overrides=backend.gradient_rules)
    loss_graph = objective.add_loss(op)
    loss = op.Sum(*loss_graph.terms)
    variables = [graph.initializers[name] for name in units if name in graph.initializers]
    gradients = op.backpropagate(list(graph), [(loss, op.constant(1.0))], variables)
    sums: dict[Kind, list[ir.Value]] = defaultdict(list)
    for variable, gradient in zip(variables, gradients, strict=True):
        if gradient is not None:
            unit = units[name_of(variable)]
            slope = op.Mul(gradient, variable) if unit.kind == "range" else gradient
            sums[unit.kind].append(op.reduce("ReduceL1", op.Mul(slope, unit.size.astype(np.float32))))
    figures = [op.output("figure", op.Sum(*each)) for each in ([loss], *sums.values())]
    keep_outputs(graph, figures)
    # Otherwise onnxruntime would fold the variables' quantizers, and keep a second copy of each weight.
    graph.inputs.extend(v for v in variables if v.graph is graph and not v.is_graph_input())
    program, results = backend.open(probe, keeps_memory=False), []
    for batch in samples:
        targets = dict(zip(loss_graph.inputs, objective.targets(batch), strict=True))
        results.append(list(program.run(batch.inputs | targets).values()))
    mean_loss, *slopes = np.array(results, np.float64).mean(axis=0).tolist()
    return require_finite(mean_loss, 0), dict(zip(sums, slopes, strict=True))
