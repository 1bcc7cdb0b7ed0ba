"""Keeps some samples from calibration, and measures a training graph on them."""

import numpy as np
import onnx_ir as ir

from quantize.calibration.source import Source
from quantize.graph.modes import float_model, leave_training, remove_rounding
from quantize.graph.quantizer import quantizers_in
from quantize.graph.roles import Roles
from quantize.metrics.fidelity import Fidelity, OutputError
from rewrites.builder import Builder
from rewrites.editing import keep_outputs
from rewrites.values import find_values

# One sample in this many is held out. A gate gets more, since it can only be as sure as they make it.
_SHARE, _SHARE_FOR_A_GATE = 5, 2
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 4, 512


def held_out_count(count: int, for_a_gate: bool) -> int:
    held = min(count // (_SHARE_FOR_A_GATE if for_a_gate else _SHARE), _MOST_HELD_OUT)
    return held if held >= _FEWEST_HELD_OUT else 0


def hold_out(count: int, held: int, seed: int) -> list[int]:
    """Return `held` of the indices. Those that training holds out are among them, as it draws the same order."""
    return sorted(np.random.default_rng(seed).permutation(count)[:held].tolist())


def simulated_errors(
    model: ir.Model, source: Source, only_activations: bool = False
) -> dict[str, OutputError]:
    """Measure what the graph's export would compute against the float model. All ranks get the leader's figures."""
    roles = Roles.of(model.graph)
    scores, names = [head.scores for head in roles.heads], [head.name for head in roles.heads]
    if not source.ranks.leads or not scores:
        return source.ranks.broadcast({})
    simulation = model.clone()
    graph, op = simulation.graph, Builder(simulation.graph, "simulated")
    outputs = [op.output("scores", value) for value in find_values(graph, scores)]
    leave_training(graph, still_observes=lambda quantizer: quantizer.is_weight)
    if only_activations:
        remove_rounding(op, keep={quantizer for quantizer in quantizers_in(graph) if not quantizer.is_weight})
    keep_outputs(graph, outputs)
    graph.sort()
    exact = float_model(model, original=not only_activations, outputs=scores)
    programs, fidelity = [source.backend.open(each) for each in (exact, simulation)], Fidelity(roles)
    for batch in source.watched_batches("Measuring"):
        wanted, got = (dict(zip(names, each.run(batch.inputs).values(), strict=True)) for each in programs)
        fidelity.add(batch, wanted, got)
    return source.ranks.broadcast(fidelity.result())
