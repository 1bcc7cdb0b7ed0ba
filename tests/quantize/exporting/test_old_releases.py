"""`min_runtime`, in today's onnxruntime. tests/conformance/test_releases.py runs such files in the old ones."""

import numpy as np
import onnx
import pytest

import quantize
from tests.conformance.patterns import PATTERNS
from tests.quantize.targets.models import MODELS
from tests.support import as_proto, count_kernels, images, normal, parse, run_plain, small_cnn, sqnr_db


@pytest.mark.parametrize(
    ("name", "options", "needed"),
    [
        ("cnn", "", "1.17"),
        ("cnn", "--weight-bits 4", "1.23"),
        ("cnn", "--activation-bits 16", "1.18"),
        ("encoder", "--weight-bits 4 --block-size 16", "1.23"),
        ("encoder", "--weight-bits 8 --block-size 16", "1.19"),
    ],
)
def test_the_file_for_an_old_release_computes_the_same(given, export, name, options, needed):
    make, draw = MODELS[name]
    given(make(), data := draw(16))
    assert export(f"--calibrator minmax {options}")["min_runtime"] == needed
    usual = onnx.load("small.onnx")
    assert export(f"--calibrator minmax {options} --min-runtime 1.17")["min_runtime"] == "1.17"
    old = onnx.load("small.onnx")
    onnx.checker.check_model(old, full_check=True)
    assert old.ir_version <= 9 and all(each.version <= 20 for each in old.opset_import)
    assert sqnr_db(run_plain(usual, data, optimize=False)[0], run_plain(old, data, optimize=False)[0]) > 100


def test_four_bits_stay_small_and_fast_and_can_be_compared_and_imported():
    model = parse(
        "g (float[N, 256] x) => (float[N, 256] y) { [layer] y = MatMul (x, w) }", w=normal(0, 256, 256)
    )
    data, options = {"x": normal(1, 16, 256)}, {"weight_bits": 4, "calibrator": "minmax"}
    usual, old = (
        quantize.quantize_model(model, data, min_runtime=each, **options) for each in (None, "1.22")
    )
    assert as_proto(old).ByteSize() < as_proto(usual).ByteSize() + 1000
    assert count_kernels(old) == count_kernels(usual)
    (of_old,), (of_usual,) = (
        quantize.compare(model, each, data).as_json()["layers"] for each in (old, usual)
    )
    assert of_old["weight_bits"] == 4 and of_old == of_usual
    again = quantize.export(quantize.create_training_graph(old))
    np.testing.assert_array_equal(run_plain(again, data)[0], run_plain(old, data)[0])


@pytest.mark.parametrize("release", [1.2, "1.16", "2.0", "", "latest", "1,17"])
def test_what_is_no_release_is_refused(release):
    with pytest.raises(quantize.QuantizeError, match=r"from '1\.17' on"):
        quantize.quantize_model(small_cnn(), images(8), min_runtime=release)


def test_an_operator_that_the_release_lacks_is_named_before_any_work(monkeypatch):
    monkeypatch.setattr("quantize.pipeline.job.Job.train", None)
    text = "g (float[N, 8] x) => (float[N, 8] y) { a = MatMul (x, w)  y = RMSNormalization (a, g) }"
    model = parse(text, 23, w=normal(0, 8, 8), g=np.ones(8))
    with pytest.raises(quantize.QuantizeError, match=r"1\.23 for RMSNormalization"):
        quantize.quantize_model(model, {"x": normal(1, 8, 8)}, min_runtime="1.20.1")


@pytest.mark.parametrize("name", ["LSTM", "Attention, added mask"])
def test_enclosures_need_no_newer_release(name):
    model, data = next(row for row in PATTERNS if row.name == name).build()
    exported = quantize.quantize_model(model, data, target="qnn", calibrator="minmax", min_runtime="1.17")
    assert exported.opset_imports[""] <= 20
