"""Exports for ort-cpu must be right on x86 without VNNI, where uint8 x int8 kernels can saturate."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import quantize
from tests.saturation import saturating_kernels
from tests.support import as_proto, count_kernels, initializers, normal, parse, run_plain, sqnr_db

RUN = """
import sys, numpy, onnxruntime
x = numpy.load(sys.argv[1] + "/x.npy")
for name in sys.argv[2:]:
    path = f"{sys.argv[1]}/{name}"
    numpy.save(path, onnxruntime.InferenceSession(path + ".onnx").run(None, {"x": x})[0])
"""
# Inputs and weights lie near the tops of their ranges, so that most pairs of products would overflow.
DATA = {"x": 1 + normal(3, 8, 16, 4, 4, scale=0.05)}
DENSE = 1 + normal(1, 16, 16, 1, 1, scale=0.05)


def float_layers():
    return parse(
        """g (float[N, 16, 4, 4] x) => (float[N, 8] y) {
            a = Conv <group = 16> (x, depthwise) b = Conv (a, dense) c = Flatten (b) y = MatMul (c, matrix)
        }""",
        depthwise=1 + normal(0, 16, 1, 3, 3, scale=0.05),
        dense=DENSE,
        matrix=1 + normal(2, 64, 8, scale=0.05),
    )


def between_pairs(weight, zero_point, **weights):
    return parse(
        f"""g (float[N, 16, 4, 4] x) => (float[N, 16, 4, 4] y) {{
            q = QuantizeLinear (x, s, z) d = DequantizeLinear (q, s, z) {weight}
            a = Conv (d, w) p = QuantizeLinear (a, u, z) y = DequantizeLinear (p, u, z)
        }}""",
        s=0.0044,
        u=0.08,
        z=zero_point,
        **weights,
    )


def imported_integers(zero_point=np.uint8(0)):  # noqa: B008 - a scalar cannot change
    levels = np.rint(DENSE * 127 / DENSE.max()).astype(np.int8)
    return between_pairs(
        "w = DequantizeLinear (levels, t, n)", zero_point, levels=levels, t=0.009, n=np.int8(0)
    )


def product_of_activations():
    return parse(
        """g (float[N, 16, 4, 4] x) => (float[N, 16, 4, 4] y) {
            a = Sqrt (x) b = MatMul (a, x) c = MatMul (x, w) y = Add (b, c)
        }""",
        w=normal(0, 4, 4, scale=0.01),
    )


def quantized(model, target, **options):
    return quantize.quantize_model(model, DATA, target=target, **options)


def by_stages(model, target):
    return quantize.export(quantize.create_training_graph(model, target))


# Each way in which an int8 operand reaches a kernel: the model, how it is exported, and with what options.
CASES = {
    "own_weights": (float_layers(), quantized, {}),
    "imported_weights": (imported_integers(), quantized, {}),
    "imported_weights_and_int8_inputs": (imported_integers(np.int8(-128)), quantized, {}),
    "float_weights_between_pairs": (
        between_pairs("", np.uint8(0), w=1 + normal(1, 16, 16, 1, 1, scale=0.005)),
        by_stages,
        {},
    ),
    "symmetric_activations": (product_of_activations(), quantized, {"symmetric": True}),
}


@pytest.fixture(scope="module")
def exports():
    return {
        (name, target): export(model, target, **options)
        for name, (model, export, options) in CASES.items()
        for target in ("ort-cpu", "ort-cpu-full")
    }


@pytest.mark.parametrize("name", CASES)
def test_only_the_export_for_full_range_has_kernels_that_can_saturate(exports, name):
    assert not saturating_kernels(exports[name, "ort-cpu"])
    assert saturating_kernels(exports[name, "ort-cpu-full"])


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("imported")])
def test_imported_weights_keep_their_values_and_their_integer_kernel(exports, name):
    model, export = CASES[name][0], exports[name, "ort-cpu"]
    (levels,) = (array for array in initializers(export).values() if array.ndim == 4)
    assert levels.dtype == np.uint8
    np.testing.assert_array_equal(levels.astype(int) - 128, initializers(model)["levels"])
    np.testing.assert_array_equal(*(run_plain(each, DATA, optimize=False) for each in (model, export)))
    assert count_kernels(export)["QLinearConv"] == 1


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_on_an_emulated_processor_just_those_exports_are_wrong(exports, tmp_path):
    np.save(tmp_path / "x.npy", DATA["x"])
    for (name, target), export in exports.items():
        onnx.save(as_proto(export), tmp_path / f"{name}-{target}.onnx")
    files = [f"{name}-{target}" for name, target in exports]
    subprocess.run(
        ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", RUN, tmp_path, *files], check=True
    )
    for name, (model, _, _) in CASES.items():
        (wanted,) = run_plain(model, DATA, optimize=False)
        assert sqnr_db(wanted, np.load(tmp_path / f"{name}-ort-cpu.npy")) > 40, name
        assert sqnr_db(wanted, np.load(tmp_path / f"{name}-ort-cpu-full.npy")) < 15, name
