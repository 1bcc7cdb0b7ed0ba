"""Reading an image file with Pillow, which is imported only when there are images."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from quantize.data.image_files import ImageSource
from quantize.data.numpy_files import ZIP_ERRORS
from rewrites.errors import QuantizeError, one_line

if TYPE_CHECKING:
    from PIL import Image, ImageFile

# Pillow goes by content, not by suffix, and hands some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
TURNS = {  # By EXIF orientation.
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def decode(files: ImageSource, name: str, channels: int, keeps_depth: bool = False) -> "Image.Image":
    """Return the image upright, in 8-bit RGB or grey. With `keeps_depth`, deeper grey pixels stay as stored."""
    with _opened(files, name) as stored:
        image = _upright(stored)
        if keeps_depth and image.mode.startswith(("I", "F")):
            return image.copy()
        return _eight_bits(image).convert("RGB" if channels == 3 else "L")


def has_sixteen_bits(files: ImageSource, name: str) -> bool:
    with _opened(files, name) as stored:
        # Pillow has no mode for 16-bit colour, so only the decoder's settings show it.
        return stored.mode.startswith("I") or re.search(";16[BLN]", str(stored.tile)) is not None


@contextlib.contextmanager
def _opened(files: ImageSource, name: str) -> Iterator["ImageFile.ImageFile"]:
    from PIL import Image, UnidentifiedImageError

    try:
        # Pillow warns of damaged metadata, in lines that name no file.
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),
            Image.open(files.read(name), formats=FORMATS) as stored,
        ):
            yield stored
    except (*ZIP_ERRORS, SyntaxError, Image.DecompressionBombError) as error:
        cause = "it is in no known format" if isinstance(error, UnidentifiedImageError) else one_line(error)
        raise QuantizeError(
            f"cannot decode the image '{name}' in {files.source} ({cause}); remove or replace it"
        ) from error


def _upright(image: "Image.Image") -> "Image.Image":
    """ImageOps.exif_transpose also rewrites the other EXIF tags, and fails where one of them is malformed."""
    from PIL import Image

    image.load()  # A TIFF turns itself as it loads.
    turn = TURNS.get(_orientation(image))
    return image if turn is None else image.transpose(Image.Transpose[turn])


def _orientation(image: "Image.Image") -> int:
    """Pillow raises errors of many kinds for broken EXIF. The pixels are then taken as they are stored."""
    from PIL import ExifTags

    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _eight_bits(image: "Image.Image") -> "Image.Image":
    from PIL import Image

    if image.mode == "F":
        raise ValueError("its pixels are floats, of unknown range")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit values at 255 instead of scaling them.
        return Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    return (
        image.convert("RGBA") if image.mode == "P" else image
    )  # Else a transparent palette draws a warning.
