import gc
import os
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from quantize.data.scratch import Scratch
from rewrites.errors import QuantizeError

X = np.arange(240, dtype=np.float32).reshape(10, 2, 3, 4)
DIMS = ["N", 2, 3, 4]
WRITERS = {
    "plain.npy": np.save,
    "plain.npz": lambda path, x: np.savez(path, x=x),
    "compressed.npz": lambda path, x: np.savez_compressed(path, x=x),
}


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    def write_array(array):
        WRITERS[request.param](tmp_path / request.param, array)
        return tmp_path / request.param

    return write_array


@pytest.mark.parametrize("stored", [X, np.asfortranarray(X), X.astype(">f8")], ids=["C", "F", "big-endian"])
def test_random_access(opened, write, stored):
    path = write(stored)
    before = path.read_bytes()
    (batch,) = opened(str(path), x=DIMS).batches([9, 3, 4, 5, 3, 0], 8)
    assert_array_equal(batch.inputs["x"], X[[9, 3, 4, 5, 3, 0]], strict=True)
    assert batch.inputs["x"].flags.c_contiguous
    assert path.read_bytes() == before


def test_fortran_order_larger_than_a_tile(read, tmp_path, rng):
    x = rng.random((1030, 13, 80), np.float32)
    np.save(tmp_path / "x.npy", np.asfortranarray(x))
    assert_array_equal(read(tmp_path / "x.npy", x=None).inputs["x"], x)


def test_empty_axes_scalars_and_unread_keys(read, tmp_path):
    np.savez(tmp_path / "a.npz", x=X, past=np.zeros((10, 0, 4)), t=2.5, notes=np.array([{}]))
    batch = read(tmp_path / "a.npz", x=DIMS, past=["N", "P", 4], t=[])
    assert batch.inputs["past"].shape == (10, 0, 4)
    assert_array_equal(batch.inputs["t"], np.array(2.5, np.float32), strict=True)


def test_a_folder_is_read_in_natural_order(opened, tmp_path):
    np.save(tmp_path / "part10.npy", X[5:])
    np.savez(tmp_path / "part2.npz", x=X[:3])
    np.savez(tmp_path / "part3.npz", x=X[3:5, :1])
    np.savez(tmp_path / "part4.npz", x=X[:0])
    (tmp_path / "._part2.npz").write_text("hidden")
    (tmp_path / "README").write_text("notes")
    wide, narrow = opened(tmp_path, x=["N", "C", 3, 4]).batches(range(10), 10)
    assert_array_equal(wide.inputs["x"], X[[0, 1, 2, 5, 6, 7, 8, 9]])
    assert_array_equal(narrow.inputs["x"], X[3:5, :1])


def test_npy_files_named_after_inputs_and_labels(read, tmp_path):
    np.save(tmp_path / "a.npy", X)
    np.save(tmp_path / "b.npy", -X)
    assert_array_equal(read(tmp_path, a=DIMS, b=DIMS).inputs["b"], -X)
    np.save(tmp_path / "labels.npy", np.arange(10))
    assert read(tmp_path, a=DIMS).labels.tolist() == list(range(10))


def test_only_some_files_labelled(refused, tmp_path):
    np.savez(tmp_path / "a.npz", x=X, labels=np.arange(10))
    np.savez(tmp_path / "b.npz", x=X)
    refused("a.npz' has labels, but '.*b.npz' has none", tmp_path, x=DIMS)


@pytest.mark.parametrize("kept", [0, 0.05, 0.5, 0.99])
def test_truncated_files(refused, write, kept):
    path = write(X)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    refused(f"{path.name}' is truncated", path, x=DIMS)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_bit_in_an_npz(refused, tmp_path, rng, save):
    path = tmp_path / "a.npz"
    save(path, x=rng.integers(0, 255, (100, 100), np.uint8))
    content = bytearray(path.read_bytes())
    content[5000] ^= 1
    path.write_bytes(content)
    refused("corrupt", path, x=None)


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("the data was unpickled",)


def test_nothing_is_unpickled(refused, write):
    path = write(np.array([Tripwire()]))
    refused("pickled data is never loaded", path, x=None)
    path.write_bytes(pickle.dumps(Tripwire()))
    refused("not a NumPy file", path, x=None)


def test_paths_without_data(refused, tmp_path):
    refused("does not exist", tmp_path / "absent.npz", x=DIMS)
    refused("does not exist", "", x=DIMS)
    refused("has no samples", tmp_path, x=DIMS)
    (tmp_path / "a.csv").write_text("1,2")
    refused("reads no token ids", tmp_path / "a.csv", x=DIMS)
    refused("not a known kind", (tmp_path / "a.csv").rename(tmp_path / "a.xlsx"), x=DIMS)


def test_a_file_that_shrinks_later(opened, tmp_path):
    np.save(tmp_path / "x.npy", X)
    samples = opened(tmp_path / "x.npy", x=DIMS)
    np.save(tmp_path / "x.npy", X[:2])
    with pytest.raises(QuantizeError, match="shorter"):
        next(samples.batches([9], 1))


def test_a_relative_path_survives_a_change_of_folder(opened, tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", X)
    monkeypatch.chdir(tmp_path)
    samples = opened("x.npy", x=DIMS)
    monkeypatch.chdir(tmp_path.parent)
    assert_array_equal(next(samples.batches([9], 1)).inputs["x"], X[9:])


def test_temporary_files_go_away(opened, tmp_path, temporary_folder):
    np.savez_compressed(tmp_path / "a.npz", x=X)
    samples = opened(tmp_path / "a.npz", x=DIMS)
    assert any(temporary_folder.iterdir())
    del samples
    gc.collect()
    assert not any(temporary_folder.iterdir())
    with pytest.raises(QuantizeError) as held_traceback:
        opened(tmp_path / "a.npz", x=["N", 5])
    assert held_traceback.tb and not any(temporary_folder.iterdir())


def write_data_set(folder, *named_arrays):
    folder.mkdir()
    for number, (name, array) in enumerate(named_arrays):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), folder / f"input_{number}.pb")
    (folder / "output_0.pb").write_text("never read")


def test_named_and_positional_test_data_sets(read, tmp_path):
    write_data_set(tmp_path / "test_data_set_2", ("b", -X[:4]), ("a", X[:4]))
    write_data_set(tmp_path / "test_data_set_10", ("", X[4:]), ("other", -X[4:]))
    batch = read(tmp_path, a=DIMS, b=DIMS)
    assert_array_equal(batch.inputs["a"], X)
    assert_array_equal(batch.inputs["b"], -X)
    assert_array_equal(read(tmp_path / "test_data_set_10", a=DIMS, b=DIMS).inputs["a"], X[4:])


def test_input_10_comes_after_input_9(read, tmp_path):
    write_data_set(tmp_path / "test_data_set_0", *(("", np.array([number])) for number in range(12)))
    batch = read(tmp_path, **{f"in{number}": ["N"] for number in range(12)})
    assert [batch.inputs[f"in{number}"][0] for number in range(12)] == list(range(12))


def test_bad_test_data_sets(refused, tmp_path):
    write_data_set(tmp_path / "test_data_set_0", ("", X))
    refused(r"has 1 input_N.pb files.*\(a, b\)", tmp_path, a=DIMS, b=DIMS)
    file = tmp_path / "test_data_set_0" / "input_0.pb"
    for content in file.read_bytes()[:100], b"":
        file.write_bytes(content)
        refused("input_0.pb' is truncated", tmp_path, a=DIMS)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_bfloat16_in_a_file_has_no_type_of_its_own(read, tmp_path, save):
    x = np.linspace(-2, 2, 12).reshape(4, 3).astype(ml_dtypes.bfloat16)
    save(tmp_path / "a.npz", x=x)
    assert_array_equal(read(tmp_path, x=(["N", 3], ml_dtypes.bfloat16)).inputs["x"], x, strict=True)


def test_a_wrong_shape_is_refused_before_it_is_unpacked(refused, tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((4, 5)))
    monkeypatch.delattr(Scratch, "write")
    refused(r"has shape \[4, 5\]", tmp_path, x=["N", 3])


def test_a_forked_child_leaves_the_temporary_files(opened, tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", x=np.ones((4, 3)))
    samples = opened(tmp_path, x=["N", 3])
    monkeypatch.setattr(os, "getpid", lambda: -1)
    samples._scratch.close()
    assert next(samples.batches([0], 1)).inputs["x"].all()
