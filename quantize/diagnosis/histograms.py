"""How a tensor's values lie on its grid."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from quantize.diagnosis.stored_tensors import SMALLEST_ROW, ActivationRounding, StoredTensor, bits_for
from rewrites.values import Array

_BINS = 56
# The bins reach this share of the grid's width beyond each end. The outermost take all that lies further out.
_MARGIN = 0.2
_MOST_BINNED = 1 << 17
# A weight with fewer elements may not reach the ends of its grid, so the limits of its type are used.
_FEWEST_TO_TELL = 4


@dataclass
class LevelHistogram:
    """The float model's values, counted in steps of the grid."""

    tensor: str
    is_weight: bool
    bits: int
    is_float8: bool
    first: float
    last: float
    # The grid's ends in the tensor's own units, unless they differ by channel or by batch.
    ends: tuple[float, float] | None
    is_dynamic: bool = False
    counts: Array = field(default_factory=lambda: np.zeros(_BINS, np.int64))
    outside: int = 0
    total: int = 0

    @classmethod
    def of_activation(cls, tensor: str, rounding: ActivationRounding) -> Self:
        levels, ends = (rounding.first, rounding.last), None
        if (parameters := rounding.per_tensor) is not None and rounding.shift is None:
            low, high = parameters.dequantized(np.array(levels)).tolist()
            ends = low, high
        is_float8 = rounding.dtype.is_floating_point()
        return cls(tensor, False, rounding.bits, is_float8, *levels, ends, rounding.is_dynamic)

    @classmethod
    def of_weight(cls, tensor: str, stored: StoredTensor, exact: Array) -> Self:
        """Count a weight, whose grid is assumed to end at the outermost levels in use. `exact` has their shape."""
        assert stored.scale is not None
        assert stored.zero is not None
        levels = float(stored.levels.min()), float(stored.levels.max())
        if stored.levels.size < _FEWEST_TO_TELL and stored.dtype.is_integer():
            levels = float(stored.dtype.min), float(stored.dtype.max)
        scale, zero = float(stored.scale.flat[0]), float(stored.zero.flat[0])
        ends = ((levels[0] - zero) * scale, (levels[1] - zero) * scale) if stored.per_tensor else None
        made = cls(
            tensor, True, bits_for(*levels, stored.dtype), stored.dtype.is_floating_point(), *levels, ends
        )
        with np.errstate(all="ignore"):
            made.add_levels(exact / stored.scale + stored.zero)
        return made

    @property
    def clipped(self) -> float:
        return self.outside / max(self.total, 1)

    @property
    def span(self) -> tuple[float, float]:
        """The levels at which the bins start and end."""
        margin = _MARGIN * max(self.last - self.first, 1)
        return self.first - margin, self.last + margin

    def add(self, values: Array, rounding: ActivationRounding) -> None:
        if rounding.per_row:
            values = values / np.abs(values).max(axis=-1, keepdims=True, initial=SMALLEST_ROW)
        if rounding.parameters is None:
            low, high = values.min(initial=0), values.max(initial=0)
            scale, zero = (high - low) / rounding.last or 1, low * -rounding.last / (high - low or 1)
        else:
            scale, zero = rounding.parameters.against(values.shape)
        with np.errstate(all="ignore"):
            self.add_levels(values / scale + zero)

    def add_levels(self, levels: Array) -> None:
        levels = levels.ravel()
        # The margin slightly exceeds half a step, to allow for float rounding of a value at the very end.
        outside = (levels < self.first - 0.501) | (levels > self.last + 0.501)
        self.outside += int(np.count_nonzero(outside))
        self.total += levels.size
        # An odd stride does not keep hitting the same channels.
        some = levels[:: levels.size // _MOST_BINNED | 1]
        self.counts += np.histogram(np.clip(np.nan_to_num(some), *self.span), _BINS, self.span)[0]
