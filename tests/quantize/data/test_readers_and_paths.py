import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime.quantization import CalibrationDataReader
from PIL import Image

X = np.arange(12, dtype=np.float32).reshape(4, 3)


class Once(CalibrationDataReader):
    def __init__(self):
        self.rows = iter(X)

    def get_next(self):
        return next(({"x": row[None]} for row in self.rows), None)


class Rewinding(Once):
    def rewind(self):
        self.rows = iter(X)


def test_a_reader_is_read_once(read, refused):
    reader = Once()
    assert_array_equal(read(reader, x=["N", 3]).inputs["x"], X)
    refused("read to its end before", reader, x=["N", 3])
    refused("give an instance", Once, x=["N", 3])


def test_a_reader_that_rewinds_is_read_whole_and_left_at_its_start(read, refused):
    reader = Rewinding()
    reader.get_next()
    assert_array_equal(read(reader, x=["N", 3]).inputs["x"], X)
    assert_array_equal(reader.get_next()["x"], X[:1])
    refused("batch 0", reader, x=["N", 5])
    assert_array_equal(reader.get_next()["x"], X[:1])


@pytest.mark.parametrize(("kind", "levels"), [(list, [2, 0, 1]), (iter, [2, 0, 1]), (set, [0, 1, 2])])
def test_image_paths(read, tmp_path, kind, levels):
    paths = [tmp_path / str(level) / "a.png" for level in (2, 0, 1)]
    for path in paths:
        path.parent.mkdir()
        Image.new("L", (2, 2), int(path.parent.name)).save(path)
    batch = read(kind([str(paths[0]), *paths[1:]]), std=[1 / 255], x=["N", 1, 2, 2])
    assert_allclose(batch.inputs["x"][:, 0, 0, 0], levels, atol=1e-5)
    assert batch.labels is None


def test_wrong_paths(refused, tmp_path):
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    for item, cause in (
        (tmp_path / "b.png", "cannot be found"),
        ("a.npz", "not named like"),
        (X, "only paths"),
    ):
        refused(cause, [tmp_path / "a.png", item], x=None)
