import os
import tempfile

import numpy as np
import onnx
import pytest

from rewrites import mapped
from rewrites.loading import load_model
from tests.support import parse


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(mapped, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(mapped, "_FILE_BYTES", 1 << 16)


def test_arrays_keep_their_values_beyond_the_spill_and_a_release():
    rng, spill = np.random.default_rng(0), mapped.Spill()
    arrays = [rng.standard_normal((rows, 333)).astype(np.float32).T for rows in (5, 7, 30, 200, 9)]
    kept = list(map(spill.keep, arrays))
    del spill
    mapped.release_pages()
    np.testing.assert_equal(kept, arrays)
    assert not any(array.flags.writeable or array.ctypes.data % 64 for array in kept)


def test_without_a_disk_an_array_stays_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "nowhere"))
    array = np.ones(10_000)
    assert mapped.Spill().keep(array) is array


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it counts open files")  # noqa: PTH112
def test_the_tensors_of_one_data_file_share_a_descriptor(tmp_path):
    weights = {f"w{number}": np.full(4, number, np.float32) for number in range(200)}
    model = parse(f"g (float[4] x) => (float[4] y) {{ y = Sum(x, {', '.join(weights)}) }}", **weights)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    loaded = load_model(tmp_path / "model.onnx")
    assert len(os.listdir("/proc/self/fd")) < before + 5  # noqa: PTH208
    np.testing.assert_equal(
        {name: x.const_value.numpy() for name, x in loaded.graph.initializers.items()}, weights
    )
