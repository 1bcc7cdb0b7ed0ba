"""Give 16 bits to the few activations that cause most of a poor result."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantize.calibration.source import Source
from quantize.graph.modes import leave_training, remove_rounding
from quantize.graph.quantizer import Quantizer, quantizers_in
from quantize.graph.roles import Roles
from quantize.graph.switches import Switches
from rewrites.builder import Builder
from rewrites.editing import keep_outputs, replace_uses
from rewrites.values import Array, find_values

WIDENED_BITS = 16

# Above this output noise relative to the variance (15 dB), widening is worth the loss of an integer kernel.
_POOR_NOISE = 10**-1.5
# A tensor is widened only if it alone causes this share of the noise.
_LEAST_NOISE_SHARE = 0.25
_MOST_WIDENED_SHARE = 0.1


class _ActivationAblation:
    """The float model, in which any of these activations can be rounded."""

    def __init__(self, model: ir.Model, candidates: Sequence[Quantizer], source: Source) -> None:
        model = model.clone()
        graph, place = model.graph, {quantizer.node.name: index for index, quantizer in enumerate(candidates)}
        leave_training(graph)
        op = Builder(graph, "switch")
        self._roles = Roles.of(graph)
        scores = find_values(graph, [head.scores for head in self._roles.heads])
        keep_outputs(graph, [op.output("head", value) for value in scores])
        self._switches = Switches(op, len(candidates))
        numbers = {q: place[q.node.name] for q in quantizers_in(graph) if q.node.name in place}
        remove_rounding(op, keep=numbers)
        for quantizer, number in numbers.items():
            self._add_switch(quantizer, number)
        keep_outputs(graph, list(graph.outputs))
        graph.sort()
        self._program, self._batches = source.backend.open(model), list(source.batches())
        self._exact = self._outputs([])

    def _add_switch(self, quantizer: Quantizer, number: int) -> None:
        readers = tuple(quantizer.y.uses())
        replace_uses(readers, self._switches.choose(number, quantizer.x, lambda _: quantizer.y))

    def _outputs(self, rounded: list[int]) -> list[Array]:
        on = self._switches.feed(rounded)
        by_batch = []
        for batch in self._batches:
            outputs = self._program.run(batch.inputs | on).values()
            masks = [self._roles.real_positions(batch.inputs, y) for y in outputs]
            by_batch.append(
                [(y if m is None else y[m[..., 0]]).ravel() for y, m in zip(outputs, masks, strict=True)]
            )
        return [np.concatenate(parts).astype(np.float64) for parts in zip(*by_batch, strict=True)]

    def noise(self, rounded: list[int]) -> float:
        """Return the worst output's noise relative to its variance, when only these candidates are quantized."""
        pairs = zip(self._exact, self._outputs(rounded), strict=True)
        usable = [
            (exact, got) for exact, got in pairs if exact.size and np.isfinite(exact).all() and exact.var()
        ]
        return max(
            (float(np.mean(np.square(got - exact)) / exact.var()) for exact, got in usable), default=0.0
        )


def find_tensors_to_widen(
    model: ir.Model, candidates: Sequence[Quantizer], source: Source
) -> list[Quantizer]:
    """Find the noisiest activations by bisection.

    Returns none unless the result is poor, and widening up to a tenth of the candidates quarters its noise.
    """
    if not candidates or not Roles.of(model.graph).heads:
        return []
    ablation = _ActivationAblation(model, candidates, source)
    narrow = list(range(len(candidates)))
    widened: list[int] = []
    noise = at_first = ablation.noise(narrow)
    while noise > _POOR_NOISE and narrow and len(widened) < max(1, _MOST_WIDENED_SHARE * len(candidates)):
        suspects, their_noise = narrow, noise
        while len(suspects) > 1:
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            their_noise, suspects = max((ablation.noise(half), half) for half in halves)
        if their_noise < _LEAST_NOISE_SHARE * noise:
            break
        widened += suspects
        narrow = [index for index in narrow if index not in suspects]
        noise = ablation.noise(narrow)
    return [candidates[index] for index in widened] if noise <= at_first / 4 else []
