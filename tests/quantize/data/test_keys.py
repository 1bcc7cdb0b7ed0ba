import numpy as np
import pytest
from numpy.testing import assert_array_equal

X = np.arange(12, dtype=np.float32).reshape(4, 3)
Y = np.array([2, 0, 1, 1])


@pytest.mark.parametrize("key", ["label", "y", "Y", "targets", "y_train", "class_ids"])
@pytest.mark.parametrize("input_key", ["x", "images"])
def test_labels_under_other_keys(opened, key, input_key):
    samples = opened({input_key: X, key: Y}, x=["N", 3])
    assert samples.guessed_key == key
    assert_array_equal(next(samples.batches(range(4), 4)).labels, Y)


def test_arrays_by_position_are_the_inputs_and_then_the_labels(read, refused, tmp_path):
    np.savez(tmp_path / "a.npz", X, -X, Y)
    batch = read(tmp_path, a=["N", 3], b=["N", 3])
    assert_array_equal(batch.inputs["b"], -X)
    assert_array_equal(batch.labels, Y)
    refused("no array for the model's input 'a'", tmp_path, a=["N", 3])


def test_a_file_of_labels_beside_one_of_inputs(read, tmp_path):
    np.save(tmp_path / "X.npy", X)
    np.save(tmp_path / "y.npy", Y)
    assert_array_equal(read(tmp_path, x=["N", 3]).labels, Y)


def test_an_input_comes_before_a_guess(read):
    assert read({"y": X}, x=["N", 3]).labels is None
    assert read({"x": X, "y": X}, x=["N", 3], y=["N", 3]).labels is None


@pytest.mark.parametrize(
    "data",
    [
        {"x": X, "y": list("abcd")},
        {"x": X, "y": Y[:3]},
        {"x": X, "y": Y * np.nan},
        {"x": X, "y": Y, "label": Y},
        [{"x": X}, {"x": X, "y": Y}],
    ],
)
def test_guesses_that_cannot_be_used_are_named(read, caplog, data):
    assert read(data, x=["N", 3]).labels is None
    (message,) = caplog.messages
    assert "'y'" in message
