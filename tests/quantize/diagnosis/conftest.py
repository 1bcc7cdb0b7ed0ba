import json

import numpy as np
import onnx
import pytest

from quantize.cli import main
from tests.support import as_proto


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run(capfd):
    """The command's status, output and errors."""

    def run(line):
        status = main([*line.split(), "--threads", "1"])
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def given(monkeypatch):
    """Writes the float model, the data and perhaps the quantized model. Latency gets its fewest turns."""
    monkeypatch.setattr("quantize.diagnosis.latency._ENOUGH_SECONDS", 0)

    def given(model, data, quantized=None):
        onnx.save(model, "float.onnx")
        np.savez("data.npz", **data)
        if quantized is not None:
            onnx.save(as_proto(quantized), "small.onnx")

    return given


@pytest.fixture
def export(run):
    def export(flags=""):
        status, out, err = run(f"quantize float.onnx --data data.npz -o small.onnx --json {flags}")
        assert status == 0, err
        return json.loads(out)

    return export


@pytest.fixture
def compare(run):
    """The summary, with the layers by name."""

    def compare(flags=""):
        status, out, err = run(f"compare float.onnx small.onnx --data data.npz --json {flags}")
        assert (status, err) == (0, "")
        summary = json.loads(out)
        return summary | {"layers": {each["name"]: each for each in summary.get("layers", ())}}

    return compare
