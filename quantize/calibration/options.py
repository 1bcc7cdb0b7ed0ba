"""The options of calibration, and what it reports."""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Annotated, Literal, get_args

from rewrites.errors import QuantizeError
from rewrites.options import Flag, check_choice, check_count

Calibrator = Literal["auto", "minmax", "ema", "percentile", "mse", "entropy"]
# How a quantizer between a float operator and an integer layer rounds, and in which precision a layer computes.
Form = Literal["static", "rescaled", "dynamic", "16-bit"]
Precision = Form | Literal["float"]

DEFAULT_SAMPLE_LIMIT = 1024
# Below this bit width, clipping a few outliers costs less than rounding all values more coarsely.
FINE_GRID_BITS = 7
_flag = partial(Flag, "calibration")


class Standing(IntEnum):
    """How a candidate stands to the user's gate. `MET` is within the uncertainty of the measurement."""

    MISSED = 0
    MET = 1
    SURELY_MET = 2


@dataclass(frozen=True)
class CalibrateOptions:
    """The options of calibration. `quantize.calibrate` documents each of them."""

    calibrator: Annotated[Calibrator, _flag("by itself, only 'auto' corrects the weights")] = "auto"
    reconstruct: Annotated[bool, _flag("learn the rounding block by block; slow, for under 7 bits")] = False
    average_bits: Annotated[float | None, _flag("mix 4-bit and 8-bit weights to this average")] = None
    calibration_samples: Annotated[int, _flag("at most")] = DEFAULT_SAMPLE_LIMIT
    seed: Annotated[int, Flag("data", "decides every random choice")] = 0
    reconstruct_steps: Annotated[
        int | None, _flag("for each block; implies --reconstruct (by the model's size)")
    ] = None

    def __post_init__(self) -> None:
        if self.reconstruct_steps is not None:
            check_count("the number of steps for each block", self.reconstruct_steps, 0)
            object.__setattr__(self, "reconstruct", True)
        check_choice("the calibrator", self.calibrator, get_args(Calibrator))
        check_count("the number of calibration samples", self.calibration_samples, 1)
        check_count("the seed", self.seed, 0)
        bits = self.average_bits
        if bits is not None and not (isinstance(bits, int | float) and 4 <= bits <= 8):
            raise QuantizeError(f"the average number of bits is {bits!r}; pass a number from 4 to 8")


@dataclass(frozen=True)
class ReconstructionReport:
    steps_per_block: int
    blocks: int
    # The blocks that kept what they learned.
    improved_blocks: int
    # The outputs' mean error on held-out samples, in tolerances: after the closed form, and after learning.
    error_before: float
    error_after: float
    is_kept: bool


@dataclass
class CalibrationReport:
    calibration_samples: int
    # The samples that were kept from calibration, to measure on.
    held_out_samples: int = 0
    # Activations whose channels were rescaled, and those that now have 16 bits.
    equalized: list[str] = field(default_factory=list)
    widened: list[str] = field(default_factory=list)
    # Weights that got 4 bits to meet an average.
    narrowed: list[str] = field(default_factory=list)
    # Layers whose bias or rounding makes up for the error.
    compensated: list[str] = field(default_factory=list)
    # For each layer whose precision calibration was free to choose, that choice.
    precision: dict[str, Precision] = field(default_factory=dict)
    # None unless blocks were learned.
    reconstruction: ReconstructionReport | None = None
