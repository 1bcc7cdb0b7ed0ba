"""Keeps some samples from calibration, and measures a training graph on them."""

import numpy as np
import onnx_ir as ir

from quantize.calibration.source import Source
from quantize.metrics.fidelity import OutputError
from quantize.metrics.simulation import simulated_errors

# One sample in this many is held out. A gate gets more, since it can only be as sure as they make it.
_SHARE, _SHARE_FOR_A_GATE = 5, 2
_FEWEST_HELD_OUT, _MOST_HELD_OUT = 4, 512


def held_out_count(count: int, for_a_gate: bool) -> int:
    held = min(count // (_SHARE_FOR_A_GATE if for_a_gate else _SHARE), _MOST_HELD_OUT)
    return held if held >= _FEWEST_HELD_OUT else 0


def hold_out(count: int, held: int, seed: int) -> list[int]:
    """Return `held` of the indices. Those that training holds out are among them, as it draws the same order."""
    return sorted(np.random.default_rng(seed).permutation(count)[:held].tolist())


def errors_on(model: ir.Model, source: Source, only_activations: bool = False) -> dict[str, OutputError]:
    """Measure the graph against its float model. All ranks get the leader's figures."""
    errors = {}
    if source.ranks.leads:
        errors = simulated_errors(
            model, source.watched_batches("Measuring"), source.backend, only_activations
        )
    return source.ranks.broadcast(errors)
