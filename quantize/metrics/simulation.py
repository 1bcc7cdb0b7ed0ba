"""Measures what a training graph's export would compute against the graph's float model."""

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from quantize.data import Batch
from quantize.graph.modes import float_model, leave_training, rounding_bypasses
from quantize.graph.quantizer import quantizers_in
from quantize.graph.roles import Roles
from quantize.metrics.fidelity import Fidelity, OutputError
from quantize.runtime.backend import Backend
from rewrites.copying import copy_behind
from rewrites.values import Array, find_values

# The float model's outputs are kept for the next measurement if they take no more than this.
_MOST_BYTES_TO_KEEP = 64 << 20


class FloatOutputs:
    """Runs the float model for `simulated_errors`. Share one among graphs of one float model, on the same batches."""

    def __init__(self) -> None:
        self._kept: list[list[Array]] | None = None

    def on(
        self, model: ir.Model, batches: Iterable[Batch], backend: Backend
    ) -> Iterator[tuple[Batch, list[Array]]]:
        if self._kept is not None:
            yield from zip(batches, self._kept, strict=True)
            return
        scores = [head.scores for head in Roles.of(model.graph).heads]
        program, kept, size = backend.open(float_model(model, original=True, outputs=scores)), [], 0
        for batch in batches:
            outputs = list(program.run(batch.inputs).values())
            size += sum(y.nbytes for y in outputs)
            if size <= _MOST_BYTES_TO_KEEP:
                kept.append(outputs)
            yield batch, outputs
        if size <= _MOST_BYTES_TO_KEEP:
            self._kept = kept


def simulated_errors(
    model: ir.Model,
    batches: Iterable[Batch],
    backend: Backend,
    only_activations: bool = False,
    exact: FloatOutputs | None = None,
) -> dict[str, OutputError]:
    return _simulated(model, batches, backend, only_activations, exact or FloatOutputs()).result()


def errors_before_and_after(
    before: ir.Model, after: ir.Model, batches: Callable[[], Iterable[Batch]], backend: Backend
) -> tuple[dict[str, OutputError], dict[str, OutputError]]:
    """Measure two states of a graph, with the same kind of error for each output."""
    exact = FloatOutputs()
    first, second = (
        _simulated(each, batches(), backend, only_activations=False, exact=exact) for each in (before, after)
    )
    return first.result(beside=second), second.result(beside=first)


def _simulated(
    model: ir.Model, batches: Iterable[Batch], backend: Backend, only_activations: bool, exact: FloatOutputs
) -> Fidelity:
    roles = Roles.of(model.graph)
    scores, names = [head.scores for head in roles.heads], [head.name for head in roles.heads]
    fidelity = Fidelity(roles)
    if not scores:
        return fidelity
    activations = {quantizer for quantizer in quantizers_in(model.graph) if not quantizer.is_weight}
    bypasses = rounding_bypasses(model.graph, keep=activations) if only_activations else {}
    simulation = copy_behind(model, find_values(model.graph, list(dict.fromkeys(scores))), bypasses)
    leave_training(simulation.graph, still_observes=lambda quantizer: quantizer.is_weight)
    program = backend.open(simulation)
    for batch, wanted in exact.on(model, batches, backend):
        got = program.run(batch.inputs)
        by_name = {name: got[each] for name, each in zip(names, scores, strict=True)}
        fidelity.add(batch, dict(zip(names, wanted, strict=True)), by_name)
    return fidelity
