"""How image files are to be prepared for a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from rewrites.errors import QuantizeError
from rewrites.options import Flag, check_choice
from rewrites.values import Array

if TYPE_CHECKING:
    from PIL import Image

Resize = Literal["crop", "letterbox", "stretch"]
Preprocess: TypeAlias = Callable[["Image.Image"], ArrayLike]

# A greater std would squeeze all pixels into a range of less than 0.1.
_GREATEST_STD = 10
_flag = partial(Flag, "data")


@dataclass(frozen=True)
class ImageOptions:
    """A pixel becomes (value / 255 - mean) / std, with one number of each for every channel of the model."""

    mean: Annotated[
        Sequence[float] | None, _flag("for images: subtracted after dividing by 255", "R,G,B")
    ] = None
    std: Annotated[Sequence[float] | None, _flag("for images: the divisor after that", "R,G,B")] = None
    bgr: Annotated[bool, _flag("feed images as BGR; --mean and --std are then in that order")] = False
    resize: Annotated[Resize, _flag("how an image gets the model's size")] = "crop"
    # It turns an image into one sample, in place of the options above.
    preprocess: Preprocess | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.bgr, bool | np.bool_):
            raise QuantizeError(f"bgr is {self.bgr!r}; pass True or False")
        check_choice("resize", self.resize, get_args(Resize))
        if self.preprocess is not None:
            if not callable(self.preprocess):
                raise QuantizeError(
                    f"preprocess is {self.preprocess!r}; pass a function from a Pillow image to an array"
                )
            if others := [name for name in self.given if name != "preprocess"]:
                raise QuantizeError(
                    f"preprocess does all the preparation of an image; leave out {' and '.join(others)}"
                )
        _check_units(_numbers(self.mean), _numbers(self.std))

    @property
    def given(self) -> list[str]:
        """The names of the options that are not at their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(ImageOptions))
        return [
            field.name
            for field, value in values
            if value is not None and (field.default is None or value != field.default)
        ]


def _numbers(given: Sequence[float] | None) -> Array:
    """Return no numbers for a malformed value, which is refused once the model's channels are known."""
    try:
        values = np.asarray(() if given is None else given, np.float64).ravel()
    except (TypeError, ValueError):
        return np.empty(0)
    return values if np.isfinite(values).all() else np.empty(0)


def _check_units(mean: Array, std: Array) -> None:
    """Refuse numbers that are meant for pixels from 0 to 255, and say what they are for pixels from 0 to 1."""
    if (mean > 1).any():
        wrong = f"mean {_show(mean)}"
        # Without a std, the model takes pixels minus the mean. A std below 1 is in the right units already.
        std = std if std.size else np.ones_like(mean)
        right = f"mean {_show(mean / 255)} and std {_show(std / 255 if (std >= 1).all() else std)}"
    elif (std > _GREATEST_STD).any():
        wrong, right = f"std {_show(std)}", f"std {_show(std / 255)}"
    else:
        return
    raise QuantizeError(
        f"{wrong} is in units of 0 to 255, but a pixel becomes (pixel / 255 - mean) / std, "
        f"so the samples would hardly vary; pass {right}"
    )


def _show(values: Array) -> str:
    return ",".join(f"{value:.6g}" for value in values)
