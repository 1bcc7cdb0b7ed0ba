"""Measures what a training graph's export would compute against the graph's float model."""

from collections.abc import Iterable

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
    roles = Roles.of(model.graph)
    scores, names = [head.scores for head in roles.heads], [head.name for head in roles.heads]
    if not scores:
        return {}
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
    return fidelity.result()
