"""Measures what each layer does to the outputs when it alone is quantized."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import onnxruntime as ort

from quantize.data import Batch
from quantize.diagnosis.ablation import LayerAblation
from quantize.diagnosis.files import FloatModel
from quantize.diagnosis.findings import Diagnosis, LayerFindings
from quantize.diagnosis.parts import Part
from quantize.metrics.comparison import BEST_SQNR_DB, Noise, run_session
from quantize.metrics.fidelity import TOLERANCES, Fidelity
from quantize.runtime.progress import Progress
from rewrites.values import Array

# Summing floats in another order causes about this much relative noise.
FLOAT_NOISE = 1e-12
# `Noise` reports this much for an output that is not finite.
_NOT_FINITE = 10 ** (BEST_SQNR_DB / 10)


@dataclass(frozen=True)
class Damage:
    # The error of the worst output, and how many times its tolerance that is.
    error: float
    tolerances: float
    # The greatest energy of an output's error, relative to that of the output. Unlike the error, it has no cap.
    noise: float


class DamageMeter:
    def __init__(self, reference: FloatModel, ablation: LayerAblation, batches: list[Batch]) -> None:
        self._names, self._ablation, self._batches = list(reference.results), ablation, batches
        self._roles = reference.roles
        self._exact = [self._outputs(batch) for batch in batches]

    def _outputs(self, batch: Batch) -> dict[str, Array]:
        return dict(zip(self._names, self._ablation.run(batch.inputs), strict=True))

    def _feed(self, outputs: Callable[[Batch], dict[str, Array]], *measures: Noise | Fidelity) -> None:
        for batch, exact in zip(self._batches, self._exact, strict=True):
            got = outputs(batch)
            for measure in measures:
                measure.add(batch, exact, got)

    def damage(self, part: Part, activations: bool = True) -> Damage:
        noise, fidelity = Noise(self._roles), Fidelity(self._roles)
        with self._ablation.switched(part, activations):
            self._feed(self._outputs, noise, fidelity)
        errors = ((each.error / TOLERANCES[each.kind], each.error) for each in fidelity.result().values())
        tolerances, error = max(errors, default=(0.0, 0.0))
        # The error's cap must not let a layer that overflows share the blame.
        return Damage(error, _NOT_FINITE if noise.worst() >= _NOT_FINITE else tolerances, noise.worst())

    def noise_of(self, session: ort.InferenceSession) -> float:
        noise = Noise(self._roles)
        self._feed(lambda batch: run_session(session, self._names, batch), noise)
        return noise.worst()


def share_damage(
    meter: DamageMeter, layers: dict[Part, LayerFindings], found: Diagnosis, progress: Progress
) -> float:
    """Ablate each layer, record its damage in its findings, and return the sum of the layers' noise."""
    progress.start("Trying each layer", len(layers))
    damages = {}
    for part in layers:
        damages[part] = meter.damage(part)
        progress.advance(1)
    total = sum(each.tolerances for each in damages.values())
    for part, each in layers.items():
        if (damage := damages[part]).noise:
            each.damage, each.damage_db = damage.error, round(-10 * math.log10(damage.noise), 2)
            each.damage_share = damage.tolerances / total if damage.noise > FLOAT_NOISE and total else 0.0
    culprits = {each.name for each in found.culprits()}
    for part, each in layers.items():
        if each.name in culprits:
            of_weights = meter.damage(part, activations=False).tolerances if each.weights else 0
            each.weight_share = min(of_weights / damages[part].tolerances, 1)
    return sum(each.noise for each in damages.values())
