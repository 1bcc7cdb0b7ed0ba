"""The rewriter's options."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rewrites.options import check_choice, check_count

BatchNormMode = Literal["fold", "live"]
ExportFormat = Literal["qdq", "qoperator"]

DEFAULT_BITS = 8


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
class PlanRule:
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
    rules: Sequence[PlanRule] = ()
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
