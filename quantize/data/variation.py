"""Refusing samples that hardly vary: ranges calibrated on them fit nothing else, yet they measure as perfect.

No bound on the spread is safe, since real data comes in any units and at any offset. So samples count as alike only
if nothing but rounding tells them apart, and images only if their files show a mistake.
"""

from collections.abc import Iterator

import numpy as np

from quantize.data.conversion import is_floating
from quantize.data.images import ImageRows
from quantize.data.samples import Samples
from rewrites.errors import QuantizeError
from rewrites.values import Array

# The first difference ends the search, so only data that is then refused is read this far.
_MOST_SAMPLES, _MOST_IMAGES = 2048, 256
# Fewer copies than this are taken for a single sample that was repeated on purpose.
_FEWEST_COPIES = 8
_ROUNDING_STEPS = 2


def require_variation(samples: Samples) -> None:
    """Raise if calibration could learn nothing about real data from these samples."""
    for table in samples.tables:
        for rows in table.inputs.values():
            if isinstance(rows, ImageRows) and rows.lacks_high_bits(samples.shuffled(_MOST_IMAGES)):
                raise QuantizeError(
                    f"the samples hardly vary: the 16-bit images in {table.source} use 12 bits at most, so they "
                    "are read as almost black; scale their pixels to 0 to 65535, or prepare them yourself as "
                    "arrays or with preprocess"
                )
    others = _one_by_one(samples)
    first = next(others)
    if not all(_alike(x, other[name]) for other in others for name, x in first.items()):
        return
    filled = {name: x for name, x in first.items() if x.size}
    has_copies = len(samples) >= _FEWEST_COPIES
    # An input of one element, such as a single token, is flat in real data too.
    if filled and all(_is_flat(x) and (x.size > 1 or has_copies) for x in filled.values()):
        values = " and ".join(f"'{name}' is {float(x.flat[0]):g}" for name, x in filled.items())
        raise QuantizeError(
            f"the samples hardly vary: {values} throughout, so the calibrated ranges would fit nothing else; "
            "give real samples of what the model will see"
        )
    if has_copies:
        raise QuantizeError(
            f"the {len(samples):,} samples hardly vary: they are copies of one; give different samples, "
            "and check that the code that makes them does not reuse one array"
        )


def _one_by_one(samples: Samples) -> Iterator[dict[str, Array]]:
    # A model's fixed batch size would put several samples in one batch, so each is asked for alone.
    for index in samples.shuffled(_MOST_SAMPLES):
        yield next(samples.batches([index], 1)).inputs


def _alike(x: Array, other: Array) -> bool:
    if x.shape != other.shape:
        return _is_flat(np.concatenate([x.ravel(), other.ravel()]))
    if not is_floating(x.dtype):
        return np.array_equal(x, other)
    # One step of a 16-bit float can be a real difference, so those are held to the steps of float32.
    step = float(np.finfo(np.float64 if x.dtype == np.float64 else np.float32).eps)
    return np.allclose(x.astype(np.float64), other.astype(np.float64), rtol=_ROUNDING_STEPS * step, atol=0)


def _is_flat(x: Array) -> bool:
    return x.size == 0 or _alike(x, np.broadcast_to(x.flat[0], x.shape))
