"""Keeps some samples from calibration, and measures a training graph on them."""

import numpy as np
import onnx_ir as ir

from quantize.calibration.source import Source
from quantize.metrics.fidelity import OutputError
from quantize.metrics.simulation import FloatOutputs, simulated_errors

# One sample in this many is held out. A gate gets more, since it can only be as sure as they make it.
_SHARE, _SHARE_FOR_A_GATE = 5, 2
FEWEST_HELD_OUT, MOST_HELD_OUT = 4, 512
# A longer run can afford more of them, and they prove a smaller gain.
_TRAINED_PER_HELD_OUT, _MOST_FOR_A_LONG_RUN = 10, 4096


def held_out_count(count: int, for_a_gate: bool, trained: int = 0) -> int:
    """`trained` is the number of samples that all steps of training take together."""
    most = min(max(MOST_HELD_OUT, trained // _TRAINED_PER_HELD_OUT), _MOST_FOR_A_LONG_RUN)
    held = min(count // (_SHARE_FOR_A_GATE if for_a_gate else _SHARE), most)
    return held if held >= FEWEST_HELD_OUT else 0


def hold_out(count: int, held: int, seed: int) -> list[int]:
    """Return `held` of the indices. Those that training holds out are among them, as it draws the same order."""
    return sorted(np.random.default_rng(seed).permutation(count)[:held].tolist())


def errors_on(
    model: ir.Model, source: Source, only_activations: bool = False, exact: FloatOutputs | None = None
) -> dict[str, OutputError]:
    """Measure the graph against its float model. All ranks get the leader's figures."""
    errors = {}
    if source.ranks.leads:
        errors = simulated_errors(
            model, source.watched_batches("Measuring"), source.backend, only_activations, exact
        )
    return source.ranks.broadcast(errors)
