import shutil
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from quantize.data import DataOptions
from rewrites.errors import QuantizeError

RAW = (["N", 4, 4, 3], np.uint8)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    return tmp_path / "images"


@pytest.fixture(params=["folder", "zip", "wrapped zip"])
def pack(request, folder, tmp_path):
    """The folder, once it is filled, in each form that a user may give it."""
    if request.param == "folder":
        return lambda: folder
    where = (folder,) if request.param == "zip" else (tmp_path, folder.name)
    return lambda: shutil.make_archive(tmp_path / "packed", "zip", *where)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return pixels


def plain(level):
    return np.full((4, 4, 3), level, np.uint8)


def test_layouts_and_normalization(read, folder, rng):
    pixels = save(folder / "a.png", rng.integers(0, 256, (4, 6, 3), np.uint8))
    mean, std = [0.1, 0.2, 0.3], [0.5, 0.25, 2]
    expected = ((pixels / 255 - mean) / std)[None]
    nchw = read(folder, mean=mean, std=std, x=["N", 3, 4, 6]).inputs["x"]
    assert nchw.dtype == np.float32
    assert_allclose(nchw, expected.transpose(0, 3, 1, 2), atol=1e-6)
    assert_allclose(read(folder, mean=mean, std=std, x=["N", 4, 6, 3]).inputs["x"], expected, atol=1e-6)
    assert_allclose(read(folder, x=["N", 4, 6, 3]).inputs["x"][0], pixels / 255, atol=1e-7)
    assert_array_equal(read(folder, x=(["N", 4, 6, 3], np.uint8)).inputs["x"][0], pixels, strict=True)


def test_the_long_side_is_cropped_around_the_centre(read, folder, rng):
    wide = save(folder / "a.png", rng.integers(0, 256, (4, 9, 3), np.uint8))
    tall = save(folder / "b.png", rng.integers(0, 256, (10, 4, 3), np.uint8))
    assert_array_equal(read(folder, x=RAW).inputs["x"], [wide[:, 2:6], tall[3:7]])


def test_the_short_side_is_resized(read, folder, rng):
    pixels = save(folder / "a.png", rng.integers(0, 256, (16, 32, 3), np.uint8))
    resized = np.asarray(Image.fromarray(pixels).resize((8, 4), Image.Resampling.BICUBIC))
    assert_array_equal(read(folder, x=RAW).inputs["x"][0], resized[:, 2:6])


@pytest.mark.parametrize(
    ("dims", "shape"),
    [
        (["N", "C", "H", "W"], (3, 224, 224)),
        (None, (3, 224, 224)),
        (["N", "H", "W", 3], (224, 224, 3)),
        (["N", 1, 32, "W"], (1, 32, 32)),
        (["N", 8, 6, 1], (8, 6, 1)),
    ],
)
def test_sizes(read, folder, dims, shape):
    save(folder / "a.png", plain(51))
    assert_allclose(read(folder, x=dims).inputs["x"], np.full((1, *shape), 0.2), atol=1e-7)


def test_a_one_channel_model_gets_luma(read, folder):
    save(folder / "red.png", plain([255, 0, 0]))
    assert_array_equal(read(folder, x=(["N", 1, 4, 4], np.uint8)).inputs["x"], np.full((1, 1, 4, 4), 76))


@pytest.mark.filterwarnings("error")
def test_pixel_formats(read, folder):
    save(folder / "a.png", np.full((4, 4), 100, np.uint8))
    save(folder / "b.png", np.full((4, 4), 100 * 257, np.uint16))
    save(folder / "c.png", np.full((4, 4, 4), [10, 20, 30, 128], np.uint8))
    palette = Image.new("P", (4, 4), 1)
    palette.putpalette([0, 0, 0, 40, 50, 60])
    palette.save(folder / "d.png", transparency=bytes([0, 128]))
    save(folder / "e.JPEG", plain(128))
    expected = [plain(100), plain(100), plain([10, 20, 30]), plain([40, 50, 60]), plain(128)]
    assert_array_equal(read(folder, x=RAW).inputs["x"], expected)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_exif_orientations(read, folder, rng, suffix):
    pixels, expected = rng.integers(0, 256, (4, 4, 3), np.uint8), []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        save(folder / f"{orientation}.{suffix}", pixels, exif=exif)
        with Image.open(folder / f"{orientation}.{suffix}") as image:
            expected.append(np.asarray(ImageOps.exif_transpose(image)))
    upright = read(folder, x=RAW).inputs["x"]
    assert_array_equal(upright, expected)
    assert_array_equal(upright[5], np.rot90(pixels, -1))


def test_class_folders_give_labels(opened, folder, pack):
    for level, name in enumerate(["cat/1.png", "cat/more/2.png", "dog/1.png", "fox/1.png"]):
        save(folder / name, plain(level))
    for name in ".cache/1.png", "__MACOSX/cat/1.png", "cat/._1.png", "annotations/boxes.txt", "README":
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("not an image")
    (folder / "elk").mkdir()
    samples = opened(pack(), x=RAW)
    (batch,) = samples.batches(range(len(samples)), 8)
    assert batch.inputs["x"][:, 0, 0, 0].tolist() == [0, 1, 2, 3]
    assert batch.labels.tolist() == [0, 0, 1, 3]
    assert samples.label_range == (0, 3)


def test_a_flat_folder_has_no_labels(read, folder, pack):
    save(folder / "a.png", plain(1))
    save(folder / "b.bmp", plain(2))
    batch = read(pack(), x=RAW)
    assert batch.labels is None
    assert_array_equal(batch.inputs["x"], [plain(1), plain(2)])


def test_links_are_followed_but_not_in_circles(read, folder, tmp_path):
    save(folder / "a" / "1.png", plain(1))
    save(tmp_path / "elsewhere" / "1.png", plain(2))
    (folder / "b").symlink_to(tmp_path / "elsewhere")
    (folder / "a" / "up").symlink_to(folder)
    assert read(folder, x=RAW).labels.tolist() == [0, 1]


def test_an_image_outside_the_class_folders(refused, folder, pack):
    for name in "a/1.png", "loose.png", "z/1.png":
        save(folder / name, plain(1))
    refused("loose.png' is in none", pack(), x=RAW)


@pytest.mark.parametrize("kept", [0, 300])
def test_an_undecodable_image_is_named(read, folder, pack, rng, kept):
    save(folder / "bad.png", rng.integers(0, 256, (16, 16, 3), np.uint8))
    (folder / "bad.png").write_bytes((folder / "bad.png").read_bytes()[:kept])
    with pytest.raises(QuantizeError, match=r"cannot decode the image '.*bad\.png'"):
        read(pack(), x=RAW)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mean": [0.5, 0.5]}, r"mean is \[0.5, 0.5\]; give 3"),
        ({"std": [1, 1, 1], "x": ["N", 1, 4, 4]}, "give 1 finite number,"),
        ({"mean": [0, np.nan, 0]}, "finite"),
        ({"mean": "0.5,0.5,0.5"}, "give 3"),
        ({"std": [1, 0, 1]}, "above 0"),
        ({"std": [1, 1, 1], "x": RAW}, "raw pixels"),
        ({"x": (["N", 3, 4, 4], np.int8)}, "cannot hold pixels"),
        ({"x": ["N", 784]}, "not NCHW, NHWC"),
        ({"x": ["N", 4, 8, 8]}, "1 or 3 channels"),
        ({"mask": ["N", 4]}, "one input only"),
    ],
)
def test_options_and_models_that_do_not_suit(refused, folder, keywords, message):
    save(folder / "a.png", plain(1))
    refused(message, folder, **{"x": ["N", 3, 4, 4]} | keywords)


def test_a_corrupt_zip(refused, tmp_path):
    (tmp_path / "a.zip").write_bytes(b"PK\x03\x04 cut short")
    refused("not a zip file", tmp_path / "a.zip", x=RAW)


def test_without_pillow(refused, folder, monkeypatch):
    save(folder / "a.png", plain(1))
    monkeypatch.setitem(sys.modules, "PIL", None)
    refused(r"pip install 'onnx-qat\[images\]'", folder, x=RAW)


@pytest.mark.parametrize(("dims", "axes"), [([3, 4, 4], (2, 0, 1)), ([4, 4, 3], (0, 1, 2))])
def test_an_input_of_one_picture(opened, folder, rng, dims, axes):
    pixels = save(folder / "a.png", rng.integers(0, 256, (4, 4, 3), np.uint8))
    own = DataOptions(preprocess=lambda image: np.transpose(image, axes))
    for options in (None, own):
        (batch,) = opened(folder, images=options, x=(dims, np.uint8)).batches([0], 8)
        assert_array_equal(batch.inputs["x"], pixels.transpose(axes), strict=True)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    "exif", [b"nonsense", b"II*\0", b"II*\0\x08\0\0\0\x09\0\x12\x01", b"MM\0*\xff\xff\xff\xff"]
)
def test_broken_exif_does_not_stop_an_image(read, folder, suffix, exif):
    save(folder / f"a.{suffix}", plain(90), exif=b"Exif\0\0" + exif)
    assert_allclose(read(folder, x=RAW).inputs["x"][0], plain(90), atol=2)
