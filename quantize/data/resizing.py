"""Giving an image the size that a model takes."""

from typing import TYPE_CHECKING

from quantize.data.image_options import Resize

if TYPE_CHECKING:
    from PIL import Image

# The YOLO family is trained with bars of this grey.
LETTERBOX_GREY = 114


def resized(image: "Image.Image", size: tuple[int, int], how: Resize) -> "Image.Image":
    from PIL import Image

    if how == "stretch":
        return image.resize(size, Image.Resampling.BICUBIC)
    if how == "crop":
        return image.resize(size, Image.Resampling.BICUBIC, _centre_box(image.size, size))
    # ImageOps.pad fails on an image so narrow that a side rounds to no pixels.
    left, top, right, bottom = _centre_box(size, image.size)
    canvas = Image.new("L", size, LETTERBOX_GREY).convert(image.mode)
    canvas.paste(image.resize((right - left, bottom - top), Image.Resampling.BICUBIC), (left, top))
    return canvas


def _centre_box(size: tuple[int, int], target: tuple[int, int]) -> tuple[int, int, int, int]:
    """The largest centred box with the target's proportions, on whole pixels so that a mere crop is exact."""
    scale = min(size[0] / target[0], size[1] / target[1])
    width, height = (max(1, round(side * scale)) for side in target)
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    return left, top, left + width, top + height
