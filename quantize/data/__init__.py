"""Samples from wherever the user keeps them, checked once and then read at random in bounded memory."""

from quantize.data.image_options import Preprocess, Resize
from quantize.data.options import DataOptions, Tokenizer
from quantize.data.samples import Batch, Samples
from quantize.data.sources import Data, open_samples
from quantize.data.variation import require_variation

__all__ = [
    "Batch",
    "Data",
    "DataOptions",
    "Preprocess",
    "Resize",
    "Samples",
    "Tokenizer",
    "open_samples",
    "require_variation",
]
