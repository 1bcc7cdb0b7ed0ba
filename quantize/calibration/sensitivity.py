"""How much each weight's rounding harms the outputs, from the trace of the loss's Hessian, as in HAWQ-V2.

The loss is the outputs' squared error relative to their variance. It is 0 at the float weights, so there its
Hessian is exactly 2 J^T J / n, with J the Jacobian of the n scaled outputs. Hutchinson's estimator with random
signs u on the outputs then needs only |J^T u|^2: one backward pass, never negative, and with no noise from
one layer in the estimate for another.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantize.calibration.backward import BackwardPass
from quantize.calibration.search import best_range_for_weight
from quantize.calibration.source import Source
from quantize.data import Batch
from quantize.graph.modes import float_model
from quantize.graph.quantizer import Quantizer, quantizers_in
from quantize.graph.roles import Roles
from quantize.graph.weight_ranges import by_channel, full_range, quantized_weights
from quantize.metrics.tokens import TokenMeasure
from quantize.operators.channels import Channels
from quantize.operators.grid import NUMPY
from rewrites.builder import Builder
from rewrites.errors import QuantizeError
from rewrites.values import Array, name_of

LOW_BITS, HIGH_BITS = 4, 8
SAMPLES_TO_PROBE = 128
# A small data set is repeated with new random signs until the estimate rests on this many batches.
_FEWEST_PROBES = 16


@dataclass(frozen=True)
class Sensitivity:
    """The sensitivity of one weight. Losses are the outputs' squared error relative to their variance.

    Attributes:
        size: Its number of elements.
        trace: The trace of the loss's Hessian with respect to it. Infinite if no gradient reaches it.
        loss: For 4 and for 8 bits, the loss that rounding this weight alone is predicted to cause.
    """

    size: int
    trace: float
    loss: Mapping[int, float]


def measure_sensitivities(model: ir.Model, source: Source) -> dict[Quantizer, Sensitivity]:
    weights = [q for q in quantizers_in(model.graph) if q.is_weight and not q.is_fixed]
    traces = _traces_by_channel(model, weights, source)
    found = {}
    for quantizer, weight in quantized_weights(model):
        if (trace := traces.get(quantizer)) is None:
            found[quantizer] = Sensitivity(weight.size, np.inf, {LOW_BITS: np.inf, HIGH_BITS: 0.0})
            continue
        errors = {bits: _rounding_errors(quantizer, weight, bits) for bits in (LOW_BITS, HIGH_BITS)}
        losses = {bits: float(np.ravel(trace) @ error) / 2 for bits, error in errors.items()}
        found[quantizer] = Sensitivity(weight.size, float(trace.sum()), losses)
    return found


def _rounding_errors(quantizer: Quantizer, weight: Array, bits: int) -> Array:
    """Return each channel's mean squared rounding error at this bit width."""
    grid = replace(
        quantizer.grid, num_bits=min(bits, quantizer.grid.num_bits) if quantizer.width_is_free else bits
    )
    rows, ends = by_channel(weight, quantizer.axis), full_range(quantizer, weight)
    low, high = best_range_for_weight(grid, rows, *ends) if bits == LOW_BITS else ends
    errors: Array = np.square(grid.fake_quantize(NUMPY, rows, low[:, None], high[:, None]) - rows).mean(
        axis=1
    )
    return errors


def _traces_by_channel(
    model: ir.Model, quantizers: list[Quantizer], source: Source
) -> dict[Quantizer, Array]:
    roles = Roles.of(model.graph)
    heads = [head.logits for head in roles.heads]
    if not heads:
        raise QuantizeError(
            "the model has no float output, so no sensitivity; give each layer its width in a plan"
        )
    probe = float_model(model, original=False, outputs=heads)
    forward = source.backend.open(probe.clone())
    axes = {name_of(quantizer.x): quantizer.axis for quantizer in quantizers}

    def squares(op: Builder, name: str, _: ir.Value, gradient: ir.Value | None) -> list[ir.Value]:
        if gradient is None:
            return []
        return [Channels(gradient, axes[name]).gather(op, "ReduceSum", op.Mul(gradient, gradient))]

    backward = BackwardPass(probe, list(axes), squares, source.backend)
    rng, own = np.random.default_rng([source.seed, source.ranks.rank]), source.share()
    totals: dict[str, Array] = {}
    probes = 0
    while probes < _FEWEST_PROBES:
        count = 0
        for batch in own.watched_batches("Probing sensitivity"):
            outputs = forward.run(batch.inputs).values()
            signs = [
                _token_direction(rng, roles, batch, y)
                if head.kind == "tokens"
                else _scaled_signs(rng, y, roles.real_positions(batch.inputs, y), len(heads))
                for head, y in zip(roles.heads, outputs, strict=True)
            ]
            for name, (square,) in backward.run(batch.inputs, signs).items():
                totals[name] = totals.get(name, np.zeros(())) + square
            count += 1
        probes += sum(source.ranks.gather(count))
    by_rank = source.ranks.gather(totals)
    parts = {q: [each[name_of(q.x)] for each in by_rank if q.x.name in each] for q in quantizers}
    return {quantizer: 2 * sum(own, np.zeros(())) / probes for quantizer, own in parts.items() if own}


def _token_direction(rng: np.random.Generator, roles: Roles, batch: Batch, logits: Array) -> Array:
    """A language model's loss is the KL divergence, to which most of its logits add nothing."""
    measure = TokenMeasure(roles)
    measure.add(batch, logits, logits)
    return measure.direction(batch, logits, rng) / np.float32(batch.count**0.5)


def _scaled_signs(rng: np.random.Generator, y: Array, real: Array | None, outputs: int) -> Array:
    counted = np.isfinite(y) & (True if real is None else real)
    normalizer = float(y[counted].var(dtype=np.float64)) * counted.sum() * outputs if counted.any() else 0.0
    signs: Array = rng.choice([-1.0, 1.0], y.shape) * counted / (np.sqrt(normalizer) or 1.0)
    return signs.astype(y.dtype)
