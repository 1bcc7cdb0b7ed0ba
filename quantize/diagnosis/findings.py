"""What the diagnosis finds, as plain data."""

from dataclasses import dataclass, field

from quantize.diagnosis.histograms import LevelHistogram

_MOST_CULPRITS = 8
_LEAST_CULPRIT_SHARE = 0.05
# One flipped rounding changes all later ones, so chance alone can make a session twice as noisy as another.
_SIGNIFICANT_FUSION_NOISE = 2.5
# Errors that interact can reach a few times their sum, but not this multiple.
_UNEXPLAINED_NOISE = 30


@dataclass
class LayerFindings:
    name: str
    op_type: str
    # False for a node that is listed only because the file quantizes its result or its constants.
    is_layer: bool
    # Whether a default session gives it an integer kernel, and which. None if the file has no such layer.
    integer: bool | None
    kernel: str | None
    # Whether the file has its channels rescaled, which the figures allow for.
    rescaled: bool
    # Whether its integer kernel can saturate on x86 without VNNI.
    can_saturate: bool
    # The SQNR of its result in the file, which includes the errors of all layers before it.
    sqnr_db: float | None
    tensors: list[LevelHistogram]
    # The worst output's SQNR when only this layer is quantized, and that noise's share of all layers' noise.
    damage_db: float | None = None
    damage_share: float | None = None
    # The share of that noise that its weights cause alone. It is measured only for the worst layers.
    weight_share: float | None = None

    @property
    def weights(self) -> list[LevelHistogram]:
        return [each for each in self.tensors if each.is_weight]

    @property
    def activations(self) -> list[LevelHistogram]:
        return [each for each in self.tensors if not each.is_weight]

    @property
    def weight_bits(self) -> int | None:
        return min((each.bits for each in self.weights), default=None)

    @property
    def activation_bits(self) -> int | None:
        return min((each.bits for each in self.activations), default=None)

    @property
    def clipped(self) -> float | None:
        return max((each.clipped for each in self.activations), default=None)

    @property
    def widths(self) -> str:
        """The bit widths as text, such as W4A8."""
        roles = (("W", self.weight_bits), ("A", self.activation_bits))
        return "".join(f"{role}{bits}" for role, bits in roles if bits) or "-"

    @property
    def runs_in(self) -> str:
        if self.integer is None:
            return "no match"
        return "integers" if self.integer else "float"


@dataclass
class Diagnosis:
    samples: int = 0
    layers: list[LayerFindings] = field(default_factory=list)
    # The file's nodes that have weights or quantized inputs, but no counterpart in the float model.
    unmatched: list[str] = field(default_factory=list)
    # How many times more noise the outputs have in a default session than with its optimizations off.
    fusion_noise: float = 1.0
    # The outputs' noise with the optimizations off, and the sum of what each layer makes alone, if all were tried.
    noise: float = 0.0
    explained_noise: float | None = None
    # Whether every activation is signed, which suggests a runtime that has nothing wider than 8 bits.
    all_signed: bool = False

    @property
    def fusion_is_to_blame(self) -> bool:
        return self.fusion_noise >= _SIGNIFICANT_FUSION_NOISE

    @property
    def computes_something_else(self) -> bool:
        return self.explained_noise is not None and self.noise > _UNEXPLAINED_NOISE * self.explained_noise

    def first_wrong_layer(self) -> LayerFindings | None:
        """The first layer whose result is about as wrong as the outputs."""
        known = (each for each in self.layers if each.sqnr_db is not None)
        return next((each for each in known if 10 ** (-(each.sqnr_db or 0) / 10) > self.noise / 4), None)

    def by_damage(self) -> list[LayerFindings]:
        return sorted(
            (each for each in self.layers if each.damage_share), key=lambda each: -(each.damage_share or 0)
        )

    def culprits(self) -> list[LayerFindings]:
        """Return the few layers, if any, that do at least twice the average damage."""
        ranked = self.by_damage()
        least = min(max(2 / max(len(ranked), 1), _LEAST_CULPRIT_SHARE), 0.5)
        return [each for each in ranked[:_MOST_CULPRITS] if (each.damage_share or 0) >= least]
