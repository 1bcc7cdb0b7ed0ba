import numpy as np
import pytest
from numpy.testing import assert_array_equal

from quantize.data import DataOptions, open_samples
from rewrites.errors import QuantizeError

X = np.arange(30, dtype=np.float32).reshape(10, 3)


def test_batches_hold_exactly_the_samples_asked_for(opened):
    samples = opened({"x": X, "labels": np.arange(10)}, x=["N", 3])
    batches = list(samples.batches(np.array([7, 2, 2, 9, 0]), 2))
    assert (len(samples), samples.uniform, samples.labelled) == (10, True, True)
    assert [batch.count for batch in batches] == [2, 2, 1]
    assert [batch.labels.tolist() for batch in batches] == [[7, 2], [2, 9], [0]]
    assert_array_equal(np.concatenate([batch.inputs["x"] for batch in batches]), X[[7, 2, 2, 9, 0]])


@pytest.mark.parametrize("size", [1, 64])
def test_a_fixed_batch_size_is_filled_with_repeats(opened, size):
    full, padded = opened({"x": X, "labels": np.arange(10)}, x=[4, 3]).batches(range(6), size)
    assert (full.count, padded.count) == (4, 2)
    assert_array_equal(padded.inputs["x"], X[[4, 5, 4, 5]])
    assert padded.labels.tolist() == [4, 5, 4, 5]


@pytest.mark.parametrize("dims", [[-1, 3], [0, 3], [None, None], None])
def test_every_spelling_of_a_free_batch(read, dims):
    assert_array_equal(read(X, x=dims).inputs["x"], X)


def test_a_batch_of_one_in_any_input_holds_for_all(opened):
    batches = list(opened({"a": X, "b": -X}, a=["N", 3], b=[1, 3]).batches([3, 5], 8))
    assert [batch.inputs["b"].tolist() for batch in batches] == [(-X[3:4]).tolist(), (-X[5:6]).tolist()]


def test_unlike_shapes_go_to_separate_batches(opened):
    samples = opened([X[:2], X[2:4, :2], X[4:7]], x=["N", "T"])
    wide, narrow, rest = samples.batches([6, 2, 0, 3, 4], 2)
    assert not samples.uniform
    assert_array_equal(wide.inputs["x"], X[[6, 0]])
    assert_array_equal(narrow.inputs["x"], X[2:4, :2])
    assert_array_equal(rest.inputs["x"], X[[4]])


@pytest.mark.parametrize("rate", [16000, np.array(16000.0), [16000], np.full(10, 16000)])
@pytest.mark.parametrize("dims", [[], [1]])
def test_one_value_serves_an_input_without_a_batch_axis(read, rate, dims):
    batch = read({"rate": rate, "x": X}, rate=(dims, np.int64), x=["N", 3])
    assert batch.count == 10
    assert_array_equal(batch.inputs["rate"], np.full(dims, 16000), strict=True)


def test_samples_with_unlike_scalars_go_to_separate_batches(opened):
    samples = opened({"x": X, "t": np.arange(10) % 2}, x=["N", 3], t=[])
    even, odd = samples.batches(range(10), 10)
    assert not samples.uniform
    assert (even.inputs["t"], odd.inputs["t"]) == (0, 1)
    assert_array_equal(odd.inputs["x"], X[1::2])


def test_a_recurrent_state_is_fed_one_sample_at_a_time(opened):
    states = np.arange(40, dtype=np.float32).reshape(10, 2, 1, 2)
    _, second = opened({"x": X, "h": states}, x=["N", 3], h=[2, "N", 2]).batches([1, 8], 8)
    assert_array_equal(second.inputs["h"], states[8])
    assert_array_equal(second.inputs["x"], X[8:9])


def test_a_batch_is_not_a_view_of_the_users_array(read):
    mine = X.copy()
    read(mine, x=["N", 3]).inputs["x"][:] = -1
    assert_array_equal(mine, X)


def test_open_samples_pass_through(opened):
    samples = opened(X, x=["N", 3])
    assert open_samples(samples, [], DataOptions(mean=[0])) is samples


def test_bad_requests(opened):
    samples = opened(X, x=["N", 3])
    with pytest.raises(IndexError, match="no sample 10"):
        list(samples.batches([10], 1))
    with pytest.raises(QuantizeError, match="at least 1"):
        list(samples.batches([0], 0))
