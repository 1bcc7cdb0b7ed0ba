import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from quantize.data import DataOptions
from rewrites.errors import QuantizeError

RAW = (["N", 4, 4, 3], np.uint8)


@pytest.fixture
def pixels(tmp_path, rng):
    """The one image in `tmp_path`, 2 high and 4 wide."""
    pixels = rng.integers(0, 256, (2, 4, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    return pixels


def test_bgr_takes_mean_and_std_in_its_own_order(read, tmp_path, pixels):
    options = DataOptions([0.1, 0.2, 0.3], [0.5, 0.25, 2], bgr=True)
    blue, _, red = read(tmp_path, images=options, x=["N", 3, 2, 4]).inputs["x"][0]
    assert_allclose(blue, (pixels[..., 2] / 255 - 0.1) / 0.5, atol=1e-6)
    assert_allclose(red, (pixels[..., 0] / 255 - 0.3) / 2, atol=1e-6)


def test_a_letterbox_has_grey_bars(read, tmp_path, pixels):
    Image.new("RGB", (1, 100)).save(tmp_path / "b.png")
    wide, thin = read(tmp_path, images=DataOptions(bgr=True, resize="letterbox"), x=RAW).inputs["x"]
    assert_array_equal(wide, np.pad(pixels[..., ::-1], [(1, 1), (0, 0), (0, 0)], constant_values=114))
    assert_array_equal(thin[..., 0], [[114, 0, 114, 114]] * 4)


def test_stretching_keeps_the_whole_image(read, tmp_path):
    columns = np.array([0, 80, 160, 240], np.uint8)
    Image.fromarray(columns[None]).save(tmp_path / "a.png")
    (image,) = read(tmp_path, images=DataOptions(resize="stretch"), x=RAW).inputs["x"]
    assert_array_equal(image[..., 0], [columns] * 4)


@pytest.mark.parametrize(
    ("mean", "std"), [([123.7, 116.3, 103.5], [58.4, 57.1, 57.4]), ([104, 117, 123], None)]
)
def test_the_numbers_in_the_units_error_give_what_was_meant(read, tmp_path, pixels, mean, std):
    with pytest.raises(QuantizeError, match="units of 0 to 255") as caught:
        DataOptions(mean, std)
    advice = re.search(r"pass mean (\S+) and std (\S+)", str(caught.value)).groups()
    options = DataOptions(*([float(n) for n in numbers.split(",")] for numbers in advice))
    got = read(tmp_path, images=options, x=["N", 2, 4, 3]).inputs["x"][0]
    assert_allclose(got, (pixels - np.array(mean)) / (std or 1), atol=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"std": [255]}, "pass std 1$"),
        ({"mean": [127.5], "std": [0.5]}, "pass mean 0.5 and std 0.5$"),
        ({"bgr": "no"}, "True or False"),
        ({"resize": "pad"}, "'letterbox'"),
        ({"preprocess": "function"}, "pass a function"),
        ({"preprocess": np.array, "mean": np.zeros(3), "resize": "stretch"}, "leave out mean and resize"),
    ],
)
def test_wrong_options(options, cause):
    with pytest.raises(QuantizeError, match=cause):
        DataOptions(**options)


@pytest.mark.usefixtures("pixels")
def test_options_that_do_not_suit_the_data(refused, tmp_path):
    refused("leave out bgr", tmp_path, images=DataOptions(bgr=True), x=["N", 1, 4, 4])
    refused("image files only: resize", [np.zeros((2, 3))], images=DataOptions(resize="stretch"), x=None)


@pytest.mark.parametrize("shape", [(24,), (1, 24)])
def test_preprocess_feeds_any_input(read, tmp_path, pixels, shape):
    options = DataOptions(preprocess=lambda image: np.reshape(image, shape) / 2)
    got = read(tmp_path, images=options, x=["N", 24]).inputs["x"]
    assert_array_equal(got, pixels.reshape(1, 24).astype(np.float32) / 2, strict=True)


def test_preprocess_gets_all_sixteen_bits(read, tmp_path):
    Image.fromarray(np.full((2, 2), 4001, np.uint16)).save(tmp_path / "a.png")
    options = DataOptions(preprocess=lambda image: np.array(image)[None])
    assert_array_equal(
        read(tmp_path, images=options, x=["N", 1, 2, 2]).inputs["x"], np.full((1, 1, 2, 2), 4001)
    )


@pytest.mark.usefixtures("pixels")
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda image: image.shape, "fails on 'a.png' .AttributeError"),
        (lambda _: None, "not an array"),
        (np.array, r"has shape \[2, 4, 3\].*return one sample, \[3, H, W\]"),
        (lambda _: np.full((3, 2, 2), np.nan), "holds NaN"),
        (lambda image: np.array(image).T, "for 'b.png', but .* one size"),
    ],
)
def test_a_wrong_preprocess(read, tmp_path, function, cause):
    Image.new("RGB", (5, 5)).save(tmp_path / "b.png")
    with pytest.raises(QuantizeError, match=cause):
        read(tmp_path, images=DataOptions(preprocess=function), x=["N", 3, "H", "W"])
