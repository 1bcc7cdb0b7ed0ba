import numpy as np
import pytest
from PIL import Image

from quantize.data import require_variation
from rewrites.errors import QuantizeError

NOISE = np.random.default_rng(0).normal(size=(16, 6)).astype(np.float32)
ONE_EVENT = np.zeros((300, 6), np.float32)
ONE_EVENT[211, 4] = 1


@pytest.mark.parametrize("batch", ["N", 4])
@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (np.zeros((16, 6)), "'x' is 0 throughout"),
        (np.full((1, 6), 0.5), "'x' is 0.5 throughout"),
        (1 + NOISE * 2e-8, "'x' is 1 throughout"),
        (NOISE[[0] * 16], "16 samples hardly vary: they are copies"),
    ],
)
def test_samples_that_are_all_alike(opened, x, cause, batch):
    with pytest.raises(QuantizeError, match=cause):
        require_variation(opened(x, x=[batch, 6]))


def test_zeros_of_unlike_lengths_beside_a_constant_mask(opened):
    data = [{"ids": np.zeros((2, n), int), "mask": np.ones((2, n), int)} for n in (3, 5)]
    with pytest.raises(QuantizeError, match="'ids' is 0 and 'mask' is 1 throughout"):
        require_variation(opened(data, ids=(["N", "T"], np.int64), mask=(["N", "T"], np.int64)))


@pytest.mark.parametrize(
    "x",
    [
        101325 + NOISE / 10,
        (1013 + NOISE / 2).astype(np.float16),
        1.7e9 + NOISE.astype(np.float64),
        NOISE * 1e-20,
        2**60 + (NOISE > 0),
        NOISE > 0,
        NOISE[:, :1].repeat(6, 1),
        ONE_EVENT,
        NOISE[:1],
        NOISE[:1, :1],
        NOISE[[0, 0]],
    ],
)
def test_real_data_passes(opened, x):
    declared = {"mask": (["N", 6], np.int64), "x": (["N", "C"], x.dtype)}
    require_variation(opened({"mask": np.ones((len(x), 6), int), "x": x}, **declared))


def test_varied_data_is_hardly_read(opened, tmp_path, rng):
    for index in range(50):
        Image.fromarray(rng.integers(0, 256, (4, 4), np.uint8)).save(tmp_path / f"{index}.png")
    samples, read = opened(tmp_path, x=["N", 1, 4, 4]), []
    batches = samples.batches
    samples.batches = lambda indices, size: read.extend(indices) or batches(indices, size)
    require_variation(samples)
    assert len(read) == 2


@pytest.mark.parametrize(
    ("dtype", "white", "std", "passes"),
    [
        (np.uint16, 4095, None, False),
        (np.uint16, 255, [0.25], False),
        (np.uint16, 4095, [1 / 16], True),
        (np.uint16, 9000, None, True),
        (np.uint8, 5, None, True),
    ],
)
def test_unused_bits_are_told_from_dark_photos(opened, tmp_path, rng, dtype, white, std, passes):
    for index in range(4):
        Image.fromarray(rng.integers(0, white + 1, (4, 4), dtype)).save(tmp_path / f"{index}.png")
    samples = opened(tmp_path, std=std, x=["N", 1, 4, 4])
    if passes:
        require_variation(samples)
    else:
        with pytest.raises(QuantizeError, match=r"16-bit images in .* use 12 bits at most"):
            require_variation(samples)
