"""Samples from wherever the user keeps them, checked once and then read at random in bounded memory."""

from quantize.data.image_options import ImageOptions, Preprocess, Resize
from quantize.data.samples import Batch, Samples
from quantize.data.sources import Data, open_more, open_samples
from quantize.data.variation import require_variation

__all__ = [
    "Batch",
    "Data",
    "ImageOptions",
    "Preprocess",
    "Resize",
    "Samples",
    "open_more",
    "open_samples",
    "require_variation",
]
