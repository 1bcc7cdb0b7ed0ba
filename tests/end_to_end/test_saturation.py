"""Runs exports on an emulated processor with AVX2 but no VNNI, where uint8 x int8 kernels can saturate."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import quantize
from quantize.targets import planner
from tests.support import as_proto, normal, parse, run_plain, sqnr_db

RUN = """
import sys, numpy, onnxruntime
x = numpy.load(sys.argv[1] + "/x.npy")
for name in sys.argv[2:]:
    path = f"{sys.argv[1]}/{name}"
    numpy.save(path, onnxruntime.InferenceSession(path + ".onnx").run(None, {"x": x})[0])
"""


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_the_export_is_right_where_full_range_weights_are_not(tmp_path, monkeypatch):
    model = parse(
        """g (float[N, 16, 4, 4] x) => (float[N, 8] y) {
            a = Conv <group = 16> (x, depthwise) b = Conv (a, dense) c = Flatten (b) y = MatMul (c, matrix)
        }""",
        depthwise=1 + normal(0, 16, 1, 3, 3, scale=0.05),
        dense=1 + normal(1, 16, 16, 1, 1, scale=0.05),
        matrix=1 + normal(2, 64, 8, scale=0.05),
    )
    data = {"x": 1 + normal(3, 8, 16, 4, 4, scale=0.05)}
    np.save(tmp_path / "x.npy", data["x"])
    onnx.save(as_proto(quantize.quantize_model(model, data)), tmp_path / "ours.onnx")
    monkeypatch.setattr(planner, "_SAFE_WEIGHT_BITS", 8)
    onnx.save(as_proto(quantize.quantize_model(model, data)), tmp_path / "full.onnx")

    subprocess.run(
        ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", RUN, tmp_path, "ours", "full"], check=True
    )
    (wanted,) = run_plain(model, data)
    assert sqnr_db(wanted, np.load(tmp_path / "ours.npy")) > 40
    assert sqnr_db(wanted, np.load(tmp_path / "full.npy")) < 15
