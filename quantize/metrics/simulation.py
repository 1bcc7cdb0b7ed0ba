"""Measures what a training graph's export would compute against the graph's float model."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from quantize.data import Batch
from quantize.graph.modes import float_model, leave_training, remove_rounding
from quantize.graph.quantizer import quantizers_in
from quantize.graph.roles import Roles
from quantize.metrics.fidelity import Fidelity, OutputError
from quantize.runtime.backend import Backend
from rewrites.builder import Builder
from rewrites.editing import keep_outputs
from rewrites.values import find_values


def simulated_errors(
    model: ir.Model, batches: Iterable[Batch], backend: Backend, only_activations: bool = False
) -> dict[str, OutputError]:
    return _simulated(model, batches, backend, only_activations).result()


def errors_before_and_after(
    before: ir.Model, after: ir.Model, batches: Callable[[], Iterable[Batch]], backend: Backend
) -> tuple[dict[str, OutputError], dict[str, OutputError]]:
    """Measure two states of a graph, with the same kind of error for each output."""
    first, second = (_simulated(each, batches(), backend, only_activations=False) for each in (before, after))
    return first.result(beside=second), second.result(beside=first)


def _simulated(
    model: ir.Model, batches: Iterable[Batch], backend: Backend, only_activations: bool
) -> Fidelity:
    roles = Roles.of(model.graph)
    scores, names = [head.scores for head in roles.heads], [head.name for head in roles.heads]
    if not scores:
        return Fidelity(roles)
    simulation = model.clone()
    graph, op = simulation.graph, Builder(simulation.graph, "simulated")
    outputs = [op.output("scores", value) for value in find_values(graph, scores)]
    leave_training(graph, still_observes=lambda quantizer: quantizer.is_weight)
    if only_activations:
        remove_rounding(op, keep={quantizer for quantizer in quantizers_in(graph) if not quantizer.is_weight})
    keep_outputs(graph, outputs)
    graph.sort()
    exact = float_model(model, original=not only_activations, outputs=scores)
    programs, fidelity = [backend.open(each) for each in (exact, simulation)], Fidelity(roles)
    for batch in batches:
        wanted, got = (dict(zip(names, each.run(batch.inputs).values(), strict=True)) for each in programs)
        fidelity.add(batch, wanted, got)
    return fidelity
