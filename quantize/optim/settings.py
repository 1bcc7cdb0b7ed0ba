"""The settings of a fit."""

from dataclasses import dataclass
from typing import Literal

Optimizer = Literal["adam", "sgd"]
Schedule = Literal["cosine", "constant"]


@dataclass(frozen=True)
class FitSettings:
    """Each field means the same as the argument of `quantize.train` with that name."""

    steps: int
    batch_size: int
    optimizer: Optimizer = "adam"
    schedule: Schedule = "cosine"
    max_gradient_norm: float | None = None
    validate_every: int | None = None
    patience: int | None = None
