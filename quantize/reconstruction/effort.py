"""How long reconstruction learns by default. It follows from the model's size, and never from a timing."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from quantize.calibration.source import Source
from quantize.graph.modes import float_model
from quantize.reconstruction.partition import is_layer
from rewrites.layers import weights_of
from rewrites.values import array_of, name_of

# Work is counted in multiplications for one sample. An activation takes as long as this many, to move and round.
_WORK_OF_AN_ACTIVATION = 100
# This work times steps is about a quarter of an hour on one core.
_BUDGET = 2e12
_FEWEST_STEPS, _MOST_STEPS, _STEPS_PER_SAMPLE = 200, 2000, 5
_WORK_OF_A_BATCH, _SMALLEST_BATCH, _LARGEST_BATCH = 8e9, 8, 64
_SHARE_FOR_SCALES = 0.2


@dataclass(frozen=True)
class Effort:
    steps_per_block: int
    # These are for the last stage, which trains the scales of the whole model.
    steps_for_scales: int
    batch_size: int

    @classmethod
    def of(cls, exact: ir.Model, source: Source, steps: int | None) -> Self:
        work = max(_work(exact, source), 1)
        if steps is None:
            affordable = min(_BUDGET / work, _STEPS_PER_SAMPLE * len(source.indices))
            steps = int(np.clip(affordable, _FEWEST_STEPS, _MOST_STEPS))
        batch_size = int(np.clip(_WORK_OF_A_BATCH / work, _SMALLEST_BATCH, _LARGEST_BATCH))
        return cls(steps, max(round(steps * _SHARE_FOR_SCALES), 1), max(batch_size, source.ranks.size))


def _work(exact: ir.Model, source: Source) -> float:
    layers = [node for node in exact.graph if is_layer(node) and node.outputs[0].name]
    probe = float_model(exact, original=False, outputs=[name_of(node.outputs[0]) for node in layers])
    batch = next(source.samples.batches(source.indices[:1], 1))
    work = 0.0
    for node, y in zip(layers, source.backend.open(probe).run(batch.inputs).values(), strict=True):
        weight = weights_of(node)[0]
        shape = array_of(weight.value).shape
        work += y.size * (np.prod(shape) / shape[weight.axis or 0] + _WORK_OF_AN_ACTIVATION)
    return work / max(len(batch.places), 1)
