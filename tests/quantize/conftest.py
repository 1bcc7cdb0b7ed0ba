"""Fixtures that run the command in an empty folder, and one for the sanitizer."""

import json
import os

import numpy as np
import onnx
import pytest

from quantize.cli import main
from rewrites.program import SessionSettings
from tests.support import as_proto


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run(folder, capfd):
    """The command's status, output and errors."""

    def run(line):
        status = main([*line.split(), "--threads", "1"])
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def given(folder, monkeypatch):
    """Writes the float model, the data and perhaps the quantized model. Latency gets its fewest turns."""
    monkeypatch.setattr("quantize.metrics.latency._ENOUGH_SECONDS", 0)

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


@pytest.fixture(autouse=True)
def tensors_in_allocations_of_their_own(monkeypatch):
    """AddressSanitizer cannot see a kernel overrun a tensor that lies inside onnxruntime's arena."""
    if "asan" not in os.environ.get("LD_PRELOAD", ""):
        return
    usual = SessionSettings.options

    def without_arena(settings):
        options = usual(settings)
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        return options

    monkeypatch.setattr(SessionSettings, "options", without_arena)
