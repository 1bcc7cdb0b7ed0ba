"""The rewriter's options."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from rewrites.errors import QuantizeError

BatchNormMode = Literal["fold", "live"]
ExportFormat = Literal["qdq", "qoperator"]

DEFAULT_BITS = 8


def check_count(label: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) < 2**63:
        raise QuantizeError(f"{label} is {value!r}; pass a whole number, at least {least}")


def check_choice(label: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise QuantizeError(f"{label} is {value!r}; choose from " + ", ".join(map(repr, choices)))


def _check_widths(weight_bits: int | None, activation_bits: int | None) -> None:
    for role, bits in (("weight", weight_bits), ("activation", activation_bits)):
        if bits is not None:
            check_count(f"the number of {role} bits", bits, 2)


@dataclass(frozen=True)
class LayerSettings:
    """What a plan file says about a node. None leaves a setting as it is."""

    weight_bits: int | None = None
    activation_bits: int | None = None
    symmetric: bool | None = None
    per_channel: bool | None = None
    skip: bool | None = None

    def __post_init__(self) -> None:
        _check_widths(self.weight_bits, self.activation_bits)


@dataclass(frozen=True)
class Rule:
    match: str | None
    op_type: str | None
    settings: LayerSettings


@dataclass(frozen=True)
class RewriteOptions:
    """`create_training_graph` documents each of them."""

    target: str = "ort-cpu"
    weight_bits: int | None = None
    activation_bits: int | None = None
    symmetric: bool = False
    quant_delay: int | None = 0
    freeze_bn_delay: int | None = None
    scope: str | None = None
    skip: Sequence[str] = ()
    batch_norm: BatchNormMode = "fold"
    rules: Sequence[Rule] = ()
    block_size: int | None = None
    float8: bool = False
    # It changes no training graph, but a format that will not do is refused before any work.
    format: ExportFormat = "qdq"

    def __post_init__(self) -> None:
        _check_widths(self.weight_bits, self.activation_bits)
        for name in ("quant_delay", "freeze_bn_delay", "block_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 0)
        check_choice("batch_norm", self.batch_norm, ("fold", "live"))
        if isinstance(self.skip, str):
            object.__setattr__(self, "skip", (self.skip,))
