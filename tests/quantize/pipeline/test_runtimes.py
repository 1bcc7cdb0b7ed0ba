"""The verification in a target's own runtime."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import quantize
from quantize.cli import main
from quantize.exporting import qdq
from quantize.pipeline.runtimes import vendors, worker
from quantize.pipeline.runtimes.vendors import RUNTIMES
from tests.conformance.patterns import ROWS
from tests.support import images, normal, parse, small_cnn

QUANTIZE = "quantize float.onnx --data data.npz -o small.onnx --calibrator minmax"
# It stands in for a runtime: onnxruntime computes, and then this happens to the outputs.
STAND_IN = """
import os, pickle, sys, onnxruntime
name, path, shapes, batches = pickle.load(open(sys.argv[1], "rb"))
session = onnxruntime.InferenceSession(path)
outputs = [{{"logits": session.run(None, batch)[0]}} for batch in batches]
{}
pickle.dump(outputs, open(sys.argv[2], "wb"))
"""


def needs(name):
    return pytest.mark.skipif(
        not RUNTIMES[name].installed(), reason=f"needs the extra [{RUNTIMES[name].extra}]"
    )


@pytest.fixture
def stand_in(monkeypatch, folder, given):
    def stand_in(fault):
        given(small_cnn(), images(32))
        Path("stand_in.py").write_text(STAND_IN.format(fault))
        monkeypatch.setattr(worker, "__file__", str(folder / "stand_in.py"))
        monkeypatch.setitem(
            vendors.RUNTIMES, "openvino", replace(RUNTIMES["openvino"], package="onnxruntime")
        )

    return stand_in


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("outputs[0]['logits'] *= -1", "the output 'logits' differs from the simulation"),
        ("outputs[0]['logits'][0, 0] = float('nan')", "the output 'logits' differs from the simulation"),
        ("outputs[0]['logits'] = outputs[0]['logits'].T", "another shape"),
        ("outputs = 'no such kernel'", "fails on the export (no such kernel)"),
        ("os._exit(11)", "fails on the export (it crashed with status 11)"),
    ],
    ids=["numbers", "NaN", "shape", "refusal", "crash"],
)
def test_a_disagreement_is_an_error_and_the_old_output_stays(stand_in, run, fault, finding):
    stand_in(fault)
    Path("small.onnx").write_text("what was there")
    status, _, err = run(f"{QUANTIZE} --target openvino")
    assert (status, Path("small.onnx").read_text()) == (2, "what was there")
    assert finding in err and "--skip-runtime-check" in err


def test_a_disagreement_names_the_node_at_which_it_starts(stand_in, run):
    stand_in("""
import onnx
model = onnx.load(path)
second = [node for node in model.graph.node if node.op_type == "Conv"][1]
(levels,) = [node.input[0] for node in model.graph.node if node.output[0] == second.input[1]]
(stored,) = [each for each in model.graph.initializer if each.name == levels]
stored.raw_data = stored.raw_data[::-1]
open("culprit", "w").write(second.name)
session = onnxruntime.InferenceSession(model.SerializeToString())
outputs = [{y.name: x for y, x in zip(session.get_outputs(), session.run(None, batch))} for batch in batches]
""")
    status, _, err = run(f"{QUANTIZE} --target openvino")
    assert status == 2 and f"it goes wrong at '{Path('culprit').read_text()}'" in err


def test_the_summary_says_where_the_file_was_verified_and_where_not(stand_in, run, monkeypatch):
    def verified(flags=""):
        status, out, err = run(f"{QUANTIZE} --target openvino --json {flags}")
        assert status == 0, err
        return [(each["by"], each["reason"]) for each in json.loads(out)["verified"]]

    stand_in("")
    assert verified() == [("numbers", None)] * 2
    stand_in("os._exit(11)")
    assert verified("--skip-runtime-check")[1] == ("nothing", "--skip-runtime-check was given")
    monkeypatch.setitem(
        vendors.RUNTIMES, "openvino", replace(RUNTIMES["openvino"], package="no-such-package")
    )
    assert "not in no-such-package: install the extra [openvino]" in run(f"{QUANTIZE} --target openvino")[1]


@pytest.mark.parametrize(
    ("target", "with_data", "without"),
    [
        pytest.param("openvino", "numbers", "load", marks=needs("openvino")),
        pytest.param("qnn", "numbers", "load", marks=needs("htp")),
        pytest.param("tensorrt", "build", "build", marks=needs("tensorrt")),
    ],
)
def test_each_real_runtime_verifies_a_file_with_external_data(given, run, capfd, target, with_data, without):
    given(small_cnn(), images(32))
    out = run(f"{QUANTIZE} --target {target} --external-data --json")[1]
    assert json.loads(out)["verified"][1]["by"] == with_data
    quantize.save(
        quantize.calibrate(quantize.create_training_graph(small_cnn(), target), images(8)), "graph.onnx"
    )
    assert main(["export", "graph.onnx", "-o", "small.onnx", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["verified"][1]["by"] == without


@needs("htp")
@pytest.mark.parametrize(("name", "finding"), [("LSTM", "Failed to finalize"), ("Resize, by 1.3", "differs")])
def test_the_simulator_shows_what_the_fallback_prevents(monkeypatch, name, finding):
    monkeypatch.setattr(qdq, "leave_floats_to_cpu", lambda *_: None)
    model, data = next(row for row in ROWS if row.name == name).build()
    with pytest.raises(quantize.QuantizeError, match=finding):
        quantize.quantize_model(model, data, target="qnn")


@pytest.mark.parametrize(
    "target", [pytest.param("openvino", marks=needs("openvino")), pytest.param("qnn", marks=needs("htp"))]
)
def test_a_model_with_a_selection_is_verified_by_its_numbers(given, run, target):
    model = parse(
        """g (float[1, 20, 8] x) => (float[1, 3, 4] y) {
            a = MatMul (x, w)  scores = ReduceMax <axes = [2], keepdims = 0> (a)  best, places = TopK (scores, three)
            flat = Reshape (places, three)  picked = Gather <axis = 1> (a, flat)  y = MatMul (picked, v) }""",
        w=normal(0, 8, 8),
        v=normal(1, 8, 4),
        three=np.array([3]),
    )
    given(model, {"x": normal(2, 32, 20, 8)})
    status, out, err = run(f"{QUANTIZE} --target {target} --json")
    assert status == 0, err
    assert json.loads(out)["selections"] and json.loads(out)["verified"][1]["by"] == "numbers"
