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
    """One row of the figures by layer. docs/compare.md explains each."""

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
    tensors: list[LevelHistogram] = field(repr=False)
    # Whether its weights or its bias make up for errors, as after bias correction, GPTQ or training.
    corrected: bool = False
    # With only this layer quantized: the worst output's error and lowest SQNR, and its share of all layers' errors.
    damage: float | None = None
    damage_db: float | None = None
    damage_share: float | None = None
    # The share of that error that its weights cause alone. It is measured only for the worst layers.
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
    def dynamic(self) -> bool:
        return any(each.is_dynamic for each in self.activations)

    @property
    def clipped(self) -> float | None:
        return max((each.clipped for each in self.activations), default=None)

    @property
    def widths(self) -> str:
        """The bit widths as text, such as W4A8."""
        roles = (("W", self.weight_bits), ("A", self.activation_bits))
        widths = "".join(f"{role}{bits}" for role, bits in roles if bits) or "-"
        return f"{widths} dynamic" if self.dynamic else widths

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
    # Whether no layer is corrected, although the default calibration would have corrected some.
    lacks_corrections: bool = False

    @property
    def has_ranges(self) -> bool:
        """Whether any activation has a static range, which takes samples to find."""
        return any(not x.is_dynamic for each in self.layers for x in each.activations)

    @property
    def is_static_throughout(self) -> bool:
        """Whether every quantized layer has static activations of at most 8 bits, as if none was free to choose."""
        layers = [x for x in self.layers if x.weights and x.op_type in ("Conv", "Gemm", "MatMul")]
        return bool(layers) and all(0 < (x.activation_bits or 0) <= 8 and not x.dynamic for x in layers)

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
