import tempfile

import numpy as np
import onnx_ir as ir
import pytest

from quantize.data import DataOptions, open_samples
from quantize.data.signature import signature_of
from rewrites.errors import QuantizeError


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path_factory, monkeypatch):
    """Where the package's temporary files go."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def opened():
    """`opened(data, x=["N", 3], ids=(["N"], np.int64))` opens data for a model with these inputs."""

    def open_for(data, mean=None, std=None, images=None, **declared):
        inputs = []
        for name, spec in declared.items():
            dims, dtype = spec if isinstance(spec, tuple) else (spec, np.float32)
            shape = None if dims is None else ir.Shape(dims)
            element = ir.DataType.from_numpy(np.dtype(dtype))
            inputs.append(ir.Value(name=name, shape=shape, type=ir.TensorType(element)))
        return open_samples(data, signature_of(inputs), images or DataOptions(mean, std))

    return open_for


@pytest.fixture
def read(opened):
    """All samples, as one batch."""

    def read_all(data, **keywords):
        samples = opened(data, **keywords)
        (batch,) = samples.batches(range(len(samples)), len(samples))
        assert all(array.flags.c_contiguous for array in batch.inputs.values())
        return batch

    return read_all


@pytest.fixture
def refused(opened):
    """Opening fails with one line that holds a match of the pattern, and a remedy after a semicolon."""

    def check(pattern, data, **keywords):
        with pytest.raises(QuantizeError, match=pattern) as caught:
            opened(data, **keywords)
        assert "\n" not in str(caught.value)
        assert "; " in str(caught.value)

    return check
