"""Predicts the error at the outputs that each quantizer causes alone, in each form, from one backward pass a sample.

A rounding error d of a tensor changes the outputs by J d. With a random direction u of the outputs, scaled as
their measure demands, the error is the mean of (u . J d)^2 = (g . d)^2, where g is the gradient of u . outputs.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from quantize.calibration.backward import BackwardPass
from quantize.calibration.options import Form
from quantize.calibration.precision.structure import activation_quantizers
from quantize.calibration.source import Source
from quantize.graph.modes import float_model, leave_training, remove_rounding
from quantize.graph.roles import Roles
from quantize.metrics.fidelity import TOLERANCES, Fidelity
from rewrites.builder import Builder
from rewrites.editing import keep_outputs, replace_value
from rewrites.values import Array, find_values, name_of

Rounding = Callable[[Array], Array]
# For each quantizer and form, the error in units of the outputs' tolerances.
Errors = dict[str, dict[Form, float]]


def predict_errors(
    model: ir.Model, roundings: Mapping[str, Mapping[Form, Rounding]], source: Source
) -> Errors:
    """`roundings` says for each quantizer how each of its forms rounds an array."""
    roles = Roles.of(model.graph)
    forward = source.backend.open(float_model(model, original=False, outputs=[h.scores for h in roles.heads]))
    backward, tensors = _backward_pass(model, roles, source)

    def outputs_for(inputs: dict[str, Array]) -> dict[str, Array]:
        return dict(zip((head.name for head in roles.heads), forward.run(inputs).values(), strict=True))

    # The measures need to know how much the outputs vary over all the samples.
    fidelity = Fidelity(roles)
    for batch in source.batches():
        outputs = outputs_for(batch.inputs)
        fidelity.add(batch, outputs, outputs)

    totals: dict[tuple[str, Form], float] = defaultdict(float)
    own = source.ranks.share_of(source.indices)
    # One sample at a time bounds the memory, as all tensors and their gradients are held at once.
    for index in own:
        (batch,), rng = source.samples.batches([index], 1), np.random.default_rng([source.seed, index])
        outputs = outputs_for(batch.inputs)
        seeds = [fidelity.direction(batch, name, y, rng).astype(y.dtype) for name, y in outputs.items()]
        figures = backward.run(batch.inputs, seeds)
        for name, forms in roundings.items():
            x, *gradient = figures.get(tensors[name]) or [np.zeros(0, np.float32)]
            for form, rounding in forms.items() if x.size else ():
                totals[name, form] += _error(x, rounding(x) - x, *gradient)
    by_rank = source.ranks.gather(dict(totals))
    return {
        name: {
            form: sum(each.get((name, form), 0.0) for each in by_rank) / len(source.indices) for form in forms
        }
        for name, forms in roundings.items()
    }


def _backward_pass(model: ir.Model, roles: Roles, source: Source) -> tuple[BackwardPass, dict[str, str]]:
    """Return a pass that gives each quantizer's input with the gradient of its output, and the names of those."""
    probe = model.clone()
    graph, op = probe.graph, Builder(probe.graph, "probe")
    leave_training(graph)
    ends = find_values(
        graph, [head.logits if head.kind == "classes" else head.scores for head in roles.heads]
    )
    keep_outputs(graph, [op.output("end", value) for value in ends])
    tensors = dict.fromkeys(activation_quantizers(model.graph), "")
    for name, quantizer in activation_quantizers(graph).items():
        # A copy has only the gradient of the quantizer's own readers.
        copy = op.Identity(quantizer.x)
        replace_value(op, quantizer.y, copy)
        tensors[name] = name_of(copy)
    remove_rounding(op)
    keep_outputs(graph, list(graph.outputs))
    graph.sort()

    def figures(_: Builder, __: str, x: ir.Value, gradient: ir.Value | None) -> list[ir.Value]:
        return [x] if gradient is None else [x, gradient]

    return BackwardPass(probe, list(tensors.values()), figures, source.backend), tensors


def _error(x: Array, change: Array, gradient: Array | None = None) -> float:
    if gradient is None:
        # No gradient reaches the tensor, so its relative error is taken to reach the outputs undiminished.
        error = float(np.square(change).mean() / (x.var() or 1)) / TOLERANCES["values"]
    else:
        # Channels round independently, so squaring each one's sum apart gives the same mean with less noise.
        effects = np.atleast_2d(gradient * change)
        axis = 1 if effects.ndim > 3 else effects.ndim - 1
        sums = effects.sum(axis=tuple(each for each in range(effects.ndim) if each != axis))
        error = float(np.square(sums, dtype=np.float64).sum())
    return error if np.isfinite(error) else 1 / TOLERANCES["values"]
