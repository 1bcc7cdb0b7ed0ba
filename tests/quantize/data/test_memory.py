import gc
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import quantize

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Prints how far each source raises the peak of resident memory, in MiB. That counts mapped pages too.
MEASURE = """
import re, sys
import numpy as np, onnx_ir as ir
from quantize.data import open_samples
from quantize.data.signature import signature_of

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

x = ir.Value(name="x", type=ir.TensorType(ir.DataType.FLOAT))
before = peak()
for data in [*sys.argv[1:], (np.ones((8, 8192), np.float32) for _ in range(256))]:
    samples = open_samples(data, signature_of([x]))
    order = np.random.default_rng(0).permutation(len(samples))
    assert sum(batch.inputs["x"].sum(dtype=float) for batch in samples.batches(order, 16)) == 2048 * 8192
    print(peak() - before)
"""


@linux_only
def test_resident_memory_stays_far_below_the_size_of_the_data(tmp_path, temporary_folder, monkeypatch):
    x = np.ones((2048, 8192), np.float32)  # 64 MiB
    np.save(tmp_path / "plain.npy", x)
    np.save(tmp_path / "fortran.npy", np.asfortranarray(x))
    np.savez(tmp_path / "plain.npz", x=x)
    np.savez_compressed(tmp_path / "compressed.npz", x=x)
    files = sorted(tmp_path.iterdir())
    monkeypatch.setenv("TMPDIR", str(temporary_folder))
    root = Path(quantize.__file__).parent.parent
    output = subprocess.check_output([sys.executable, "-c", MEASURE, *files], cwd=root, text=True)
    growth = [float(line) for line in output.split()]
    assert len(growth) == 5
    assert max(growth) < 20, growth
    assert not any(temporary_folder.glob("onnx-qat-*")), "temporary files outlived the process"
    for file in files:
        file.unlink()


@pytest.fixture
def traced():
    tracemalloc.start()
    yield
    tracemalloc.stop()


def test_an_array_in_memory_is_not_copied(opened, traced):
    x = np.ones((2048, 4096))[:, ::2]  # 32 MiB that need converting and are not contiguous.
    before, _ = tracemalloc.get_traced_memory()
    next(opened({"x": x}, x=None).batches(range(16), 16))
    assert tracemalloc.get_traced_memory()[1] - before < 4 * 2**20


def test_small_batches_leave_nothing_behind_in_memory(opened, traced):
    in_use = []

    def loader():
        for count in 20, 500:
            yield from (np.ones((1, 4)) for _ in range(count))
            gc.collect()  # It also empties the interpreter's free lists, which would count as in use.
            in_use.append(tracemalloc.get_traced_memory()[0])

    assert len(opened(loader(), x=None)) == 520
    assert in_use[1] - in_use[0] < 500 * 8  # Less than a pointer for each batch.


@linux_only
def test_no_file_stays_open(opened, tmp_path):
    for number in range(20):
        np.savez(tmp_path / f"{number}.npz", x=np.ones((1, 4)))
    before = len(list(Path("/proc/self/fd").iterdir()))
    samples = opened(tmp_path, x=None)
    assert next(samples.batches(range(20), 20)).count == 20
    assert len(list(Path("/proc/self/fd").iterdir())) <= before
