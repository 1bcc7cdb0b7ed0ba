from dataclasses import replace

import numpy as np
import pytest

from quantize.data import Batch
from quantize.data.augmentation import augmented, holds_pictures
from tests.support import normal


def batch_of(pictures, **others):
    places = tuple((0, row) for row in range(len(pictures)))
    return Batch({"x": pictures} | others, None, len(pictures), places=places)


@pytest.mark.parametrize(
    ("shape", "dtype", "holds"),
    [
        ((3, 96, 128), "f4", True),
        ((96, 128, 3), "u1", True),
        ((3, 32, 32), "f4", False),
        ((1, 128, 128), "f4", False),
        ((3, 128, 128), "i8", False),
        ((3, 128), "f4", False),
    ],
)
def test_only_large_colour_pictures_alone_are_augmented(shape, dtype, holds):
    pictures = np.zeros((1, *shape), dtype)
    assert holds_pictures(batch_of(pictures)) == holds
    assert not holds_pictures(batch_of(pictures, size=np.ones((1, 2))))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["NCHW", "NHWC"])
def test_a_ramp_stays_a_ramp_and_only_left_and_right_change_places(order):
    rows, columns = np.mgrid[:100, :120].astype(np.float32)
    pictures = np.tile([rows, columns, 0 * rows + 7], (40, 1, 1, 1)).transpose(order)
    new = augmented(batch_of(pictures), [0]).inputs["x"].transpose(np.argsort(order))
    down, right = np.diff(new[:, 0, :, 0]), np.diff(new[:, 1, 0])
    assert np.ptp(down, axis=1).max() < 1e-3 and np.ptp(right, axis=1).max() < 1e-3
    assert 0.59 < down.min() < 0.7 and 0.9 < down.max() < 1.01
    assert 10 < (right[:, 0] < 0).sum() < 30 and (new[:, 2] == 7).all()


def test_a_picture_does_not_depend_on_its_batch():
    whole = batch_of(normal(0, 4, 3, 96, 96))
    part = replace(batch_of(whole.inputs["x"][2:]), places=whole.places[2:])
    np.testing.assert_array_equal(augmented(part, [1]).inputs["x"], augmented(whole, [1]).inputs["x"][2:])
