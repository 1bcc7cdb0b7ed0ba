"""How a tensor is quantized, as plain data. Rules attach specs to tensors, and the rewriter carries them out.

A tensor with a `QuantizationSpec` gets a quantizer. The other specs take their parameters from elsewhere.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import onnx_ir as ir

from quantize.graph.quantizer import Imported
from quantize.operators.grid import Grid
from rewrites.values import Array


@dataclass(frozen=True)
class Granularity:
    """One range for the tensor; one for each channel along `axis`; or one for each block of a channel's inputs."""

    axis: int | None = None
    block_size: int | None = None


PER_TENSOR = Granularity()


@dataclass(frozen=True)
class OwnRange:
    """A range that is observed, calibrated or learned, starting from these ends."""

    low: float = -6.0
    high: float = 6.0


@dataclass(frozen=True)
class FixedRange:
    """A range that is known from the operator that computes the tensor, such as a Sigmoid."""

    low: float
    high: float


@dataclass(frozen=True, eq=False)
class ImportedRange:
    """A range that another tool chose, and that is kept as it is."""

    low: Array
    high: Array
    imported: Imported


@dataclass(frozen=True)
class QuantizationSpec:
    # The bit width, the sign and the rounding.
    grid: Grid
    granularity: Granularity = PER_TENSOR
    range: OwnRange | FixedRange | ImportedRange = field(default_factory=OwnRange)
    # Whether calibration may choose another bit width, as the user did not ask for this one.
    width_is_free: bool = False

    def with_bits(self, num_bits: int) -> Self:
        return replace(self, grid=replace(self.grid, num_bits=num_bits))


@dataclass(frozen=True)
class SharedSpec:
    """For the outputs of a node that only moves values: they have the scale and zero point of `source`."""

    source: ir.Value


@dataclass(frozen=True)
class DerivedSpec:
    """For a bias: int32, at the scale of its layer's input times that of its weight."""

    input: ir.Value
    weight: ir.Value
    # Whether the bias must still fit int32 if the layer comes to read its input at 16 bits.
    may_widen: bool = False


@dataclass(frozen=True, eq=False)
class ImportedBiasSpec:
    """For a bias that another tool rounded: int32, at its own scale."""

    scale: Array
