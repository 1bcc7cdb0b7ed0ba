import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

X = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (np.float64, np.float32),
        (np.uint8, np.float32),
        (np.int32, np.int64),
        (np.int64, np.int32),
        (np.float32, np.int64),
        (np.float32, np.float16),
        (np.float64, ml_dtypes.bfloat16),
        (ml_dtypes.bfloat16, np.float32),
        (">f4", np.float32),
    ],
)
def test_safe_conversions(read, given, wanted):
    batch = read(X.astype(given), x=(["N", 3], wanted))
    assert_array_equal(batch.inputs["x"], X.astype(wanted), strict=True)


def test_float64_is_rounded_and_masks_become_bool(read):
    batch = read({"x": [0.1, 1e-60], "mask": [0, 1]}, x=["N"], mask=(["N"], bool))
    assert_array_equal(batch.inputs["x"], np.array([0.1, 0], np.float32), strict=True)
    assert_array_equal(batch.inputs["mask"], np.array([False, True]), strict=True)


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        (0.5, np.int64),
        (2**31, np.int32),
        (-1, np.uint8),
        (-1, np.uint64),
        (2, bool),
        (1e39, np.float32),
        (70000.0, np.float16),
        (2**24 + 1, np.float32),
    ],
)
def test_lossy_conversions_are_refused(refused, value, wanted):
    refused("in sample 2, which would be lost", np.array([0, 1, value]), x=(["N"], wanted))


@pytest.mark.parametrize("key", ["x", "labels"])
@pytest.mark.parametrize(("value", "called"), [(np.nan, "NaN"), (-np.inf, "-inf")])
def test_values_that_are_not_finite_are_located(refused, tmp_path, key, value, called):
    arrays = {"x": np.zeros((300, 1000), np.float32), "labels": np.zeros((300, 2))}
    arrays[key][277, 1] = value
    np.savez(tmp_path / "a.npz", **arrays)
    refused(f"'{key}' in '.*a.npz' holds {called} in sample 277", tmp_path, x=["N", 1000])


@pytest.mark.parametrize(
    ("shape", "dims", "remedy"),
    [
        ((2, 8, 8, 3), ["N", 3, 8, 8], r"data is NHWC.*transpose\(0, 3, 1, 2\)"),
        ((2, 8, 6, 3), ["N", 3, "H", "W"], "data is NHWC"),
        ((2, 3, 8, 8), ["N", 8, 8, 3], r"data is NCHW.*transpose\(0, 2, 3, 1\)"),
        ((3, 8, 8), ["N", 3, 8, 8], "sample axis is missing"),
        ((), ["N"], "sample axis is missing"),
        ((5, 8, 8), ["N", 1, 8, 8], r"channel axis.*\[:, None\]"),
        ((5, 8, 8), ["N", 8, 8, 1], r"channel axis.*\[\.\.\., None\]"),
        ((2, 3, 9, 8), ["N", 3, 8, 8], r"shape \[2, 3, 9, 8\], but input 'x' takes \[N, 3, 8, 8\]; give"),
        ((0, 3), ["N", 3], "no samples"),
        ((0,), ["N", 3], "no samples"),
    ],
)
def test_wrong_shapes_get_a_remedy(refused, shape, dims, remedy):
    refused(remedy, np.zeros(shape), x=dims)


def test_keys(read, refused):
    assert_array_equal(read({"arr_0": X, "labels": [0, 1, 2, 3]}, x=["N", 3]).inputs["x"], X)
    assert list(read({"x": X, "files": ["a", None]}, x=["N", 3]).inputs) == ["x"]
    refused("'msk' names no input: did you mean 'mask'", {"x": X, "id": X, "msk": X}, x=None, mask=None)
    refused("no array for the model's input 'x'", {"a": X, "b": X}, x=None)
    refused("no array for the model's input 'x'; add one", {"labels": X}, x=None)
    refused("one input only, but the model has 'a', 'b'", X, a=None, b=None)


def test_an_input_named_labels_is_an_input(read):
    batch = read({"x": X, "labels": -X}, x=["N", 3], labels=["N", 3])
    assert batch.labels is None
    assert_array_equal(batch.inputs["labels"], -X)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": X, "labels": [0, 1]}, "'labels' in the data has 2 samples, but 'x' has 4"),
        ({"x": X, "labels": 1}, "no sample axis"),
        ({"x": X, "labels": list("abcd")}, "holds strings"),
        ({"x": X.astype(object)}, "Python objects"),
        ({"x": X + 1j}, "complex64"),
        ({"x": [[1, 2, 3], [1]]}, "cannot be read as an array"),
        (None, "type NoneType"),
    ],
)
def test_unusable_arrays(refused, data, message):
    refused(message, data, x=["N", 3])


def test_unequal_counts_and_misshapen_scalars(refused):
    refused("'b' in the data has 1 samples, but 'a' has 4", {"a": X, "b": X[:1]}, a=["N", 3], b=["N", 3])
    refused("'t' in the data has 2 samples", {"x": X, "t": [1, 2]}, x=["N", 3], t=[])
    refused("give one value of that shape", {"x": X, "t": X}, x=["N", 3], t=[])


def test_models_that_cannot_be_fed(refused):
    refused("no inputs", X)
    refused("input 'x' has type", X, x=(["N"], object))


def test_mean_and_std_are_for_images_only(refused, tmp_path):
    np.save(tmp_path / "x.npy", X)
    refused("image files only", X, mean=[0.5], x=None)
    refused("image files only", tmp_path, std=[0.5], x=None)


@pytest.mark.parametrize(
    ("labels", "expected", "label_range"),
    [
        (np.array([3, 1, 7, 2], np.uint8), np.array([3, 1, 7, 2]), (1, 7)),
        ([3.0, -1.0, 7.0, 2.0], np.array([3, -1, 7, 2]), (-1, 7)),
        ([[3.0], [1.0], [7.0], [2.0]], np.array([3, 1, 7, 2]), (1, 7)),
        ([True, False, True, True], np.array([1, 0, 1, 1]), (0, 1)),
        (X.astype(np.int32), X.astype(np.int64), (0, 11)),
        ([0.5, 1, 0, 1], np.array([0.5, 1, 0, 1], np.float32), None),
        (np.eye(4), np.eye(4, dtype=np.float32), None),
        (np.eye(4, dtype=bool), np.eye(4, dtype=np.float32), None),
    ],
)
def test_forms_of_labels(opened, labels, expected, label_range):
    samples = opened({"x": X, "labels": labels}, x=["N", 3])
    assert samples.label_range == label_range
    assert_array_equal(next(samples.batches(range(4), 4)).labels, expected, strict=True)


def test_the_form_of_labels_is_decided_over_all_batches(opened, read, refused):
    assert opened([(X[:2], [4, 5]), (X[2:], [[2.0], [3.0]])], x=None).label_range == (2, 5)
    soft = read([(X[:2], [0.0, 1.0]), (X[2:], [0.5, 1.0])], x=None)
    assert_array_equal(soft.labels, np.array([0, 1, 0.5, 1], np.float32), strict=True)
    refused("batch 1 of the data has labels, but batch 0 of the data has none", [X, (X, range(4))], x=None)
    refused("rank 1 in batch 0 of the data, but 2", [(X, range(4)), (X, np.eye(4))], x=None)
