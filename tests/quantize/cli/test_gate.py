"""The command's status, and the files that it may touch."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.quantize.diagnosis import by_hand
from tests.support import parse

COMPARE = "compare float.onnx small.onnx --data data.npz"


@pytest.fixture(autouse=True)
def files(given):
    given(by_hand.FLOAT, {"x": by_hand.X}, by_hand.quantized())


def test_the_status_says_whether_the_agreement_is_reached(run, compare):
    agreement = np.mean(by_hand.outputs()[1].argmax(1) == by_hand.outputs(True, True)[1].argmax(1))
    assert compare(f"--layer-samples 0 --min-agreement {agreement}")["passed"]
    status, out, _ = run(f"{COMPARE} --min-agreement {100 * agreement + 0.1}% --html page.html")
    assert (status, "FAILED" in out, Path("page.html").exists()) == (1, True, True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{COMPARE} --html float.onnx", "replace the input"),
        (f"{COMPARE} --html small.onnx", "replace the input"),
        (f"{COMPARE} --html data.npz", "replace the input"),
        ("compare float.onnx outer.onnx --data data.npz --html weights.bin", "replace the input"),
        ("compare float.onnx small.onnx --data folder --html folder/data.npz", "replace the input"),
        (f"{COMPARE} --html nowhere/page.html", "cannot write"),
        (f"{COMPARE} --min-agreement 98", "0.98 or 98%"),
        (f"{COMPARE} --min-agreement nan", "0.98 or 98%"),
        (f"{COMPARE} --layer-samples -1", "at least 0"),
        (f"{COMPARE} --batch-size 0", "at least 1"),
        ("compare one.onnx one.onnx --data data.npz --min-agreement 0.9 --html page.html", "with classes"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(run, folder, line, cause):
    onnx.save(
        by_hand.quantized(),
        "outer.onnx",
        save_as_external_data=True,
        location="weights.bin",
        size_threshold=0,
    )
    onnx.save(
        parse("g (float[N, 16] x) => (float[N, 1] y) { y = MatMul (x, w) }", w=np.ones((16, 1))), "one.onnx"
    )
    Path("folder").mkdir()
    np.savez("folder/data.npz", x=by_hand.X)
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    status, out, err = run(line)
    assert (status, out, err.count("\n"), err.startswith("error: ")) == (2, "", 1, True)
    assert cause in err
    assert {path: path.read_bytes() for path in folder.rglob("*.*")} == before


def test_files_in_the_wrong_order_get_a_hint(run):
    assert "their order" in run("compare small.onnx float.onnx --data data.npz")[1]


def test_a_float_model_that_onnxruntime_refuses_only_lacks_a_latency(run):
    model = onnx.load("float.onnx")
    model.graph.node[2].name = model.graph.node[0].name
    onnx.save(model, "float.onnx")
    status, out, err = run(f"{COMPARE} --html page.html")
    assert (status, "Latency" in out, "Advice" in out, "no latency" in err) == (0, False, True, True)


def test_a_file_that_computes_nan_gets_its_report(given, run):
    given(by_hand.FLOAT, {"x": by_hand.X}, by_hand.quantized(w2=by_hand.W2 * 1e38))
    status, out, err = run(f"{COMPARE} --html page.html")
    assert (status, err, "not finite" in out, "'second' does 100%" in out) == (0, "", True, True)
