"""`quantize.compare`, beside the command that shares its work."""

import json
from pathlib import Path

import numpy as np
import pytest

import quantize
from quantize import QuantizeError
from tests.quantize.diagnosis import by_hand
from tests.quantize.diagnosis.by_hand import FLOAT, X
from tests.support import run_plain, small_cnn

CLASSES = by_hand.outputs()[1].argmax(1)
# The summary of every command has these keys.
OF_OTHER_COMMANDS = {"gates", "left_float", "ranks", "steps", "trained_parameters", "resumed_from"}


@pytest.fixture(autouse=True)
def files(given):
    given(FLOAT, {"x": X, "labels": CLASSES}, by_hand.quantized())


def test_models_in_memory_get_the_report_of_the_command(run):
    printed = json.loads(
        run("compare float.onnx small.onnx --data data.npz --json --min-agreement 1 --html page.html")[1]
    )
    models = FLOAT, quantize.load(by_hand.quantized())
    report = quantize.compare(
        *models, {"x": X, "labels": CLASSES}, min_agreement=1, html="page.html", threads=1
    )
    agreement = np.mean(by_hand.outputs(True, True)[1].argmax(1) == CLASSES)
    assert (report.agreement, report.accuracy, report.float_accuracy) == (agreement, agreement, 1)
    assert (report.passed, report.verdict, report.latency.batch_size) == (False, "far", 8)
    assert report.output_bytes == pytest.approx(printed["output_bytes"], rel=0.2)
    ours = json.loads(json.dumps(report.as_json()))
    assert ours.keys() == printed.keys()
    assert {key for key in ours if ours[key] != printed[key]} <= {"latency", "float_bytes", "output_bytes"}
    assert {key for key in printed if not hasattr(report, key)} <= OF_OTHER_COMMANDS
    assert [{key: getattr(each, key) for key in printed["layers"][0]} for each in report.layers] == printed[
        "layers"
    ]


def test_without_layers_the_report_has_only_the_outputs():
    report = quantize.compare("float.onnx", Path("float.onnx"), iter([{"x": X}]), layer_samples=0)
    assert (report.agreement, report.verdict, report.accuracy, report.passed) == (1, "close", None, None)
    assert (report.layers, report.layer_samples, report.advice) == ([], 0, None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"min_agreement": 98}, "least agreement"),
        ({"threads": -1}, "threads"),
        ({"label_output": "z"}, "no float output 'z'"),
        ({"html": "small.onnx"}, "replace the input"),
        ({"quantized": b"bytes"}, "a model is a path"),
    ],
)
def test_bad_arguments_are_named(options, cause):
    with pytest.raises(QuantizeError, match=cause):
        quantize.compare(**{"float_model": FLOAT, "quantized": "small.onnx", "data": "data.npz"} | options)


def test_labels_in_another_order_give_no_accuracy(given, run):
    given(FLOAT, {"x": X, "labels": (CLASSES + 1) % 8})
    report = quantize.compare("float.onnx", "small.onnx", "data.npz", layer_samples=0)
    assert (report.accuracy, report.float_accuracy, report.agreement > 0.5) == (None, None, True)
    assert "in another order" in report.labels_ignored
    status, out, _ = run("compare float.onnx small.onnx --data data.npz --layer-samples 0")
    assert (status, f"not measured, as {report.labels_ignored}" in out) == (0, True)


def test_images_take_their_options_and_mere_folders_give_no_accuracy():
    image = pytest.importorskip("PIL.Image")
    pixels = np.random.default_rng(0).integers(0, 256, (7, 8, 8, 3), np.uint8)
    for number, each in enumerate(pixels):
        Path(f"photos/day{number}").mkdir(parents=True)
        image.fromarray(each).save(f"photos/day{number}/a.png")
    model, small = small_cnn(), quantize.quantize_model(small_cnn())
    report = quantize.compare(
        model, small, "photos", mean=[0.5] * 3, std=[0.1] * 3, bgr=True, layer_samples=0
    )
    assert (report.accuracy, "7 folders" in report.labels_ignored) == (None, True)
    inputs = {"image": np.float32((pixels[..., ::-1].transpose(0, 3, 1, 2) / 255 - 0.5) / 0.1)}
    (wanted,), (got,) = run_plain(model, inputs), run_plain(small, inputs)
    decibels = 10 * np.log10(np.square(wanted).sum() / np.square(wanted - got).sum())
    assert report.sqnr_db["logits"] == pytest.approx(decibels, abs=0.02)
