"""The figures by layer, against NumPy and against exports that have only one layer quantized."""

import numpy as np
import pytest

from tests.quantize.diagnosis import by_hand
from tests.quantize.diagnosis.by_hand import BIAS, FLOAT, W1, W2, X
from tests.support import images, normal, parse, run_plain, small_cnn, sqnr_db


def unfused_sqnr_db():
    """onnxruntime's fusions may round what the file does not."""
    data = dict(np.load("data.npz"))
    return sqnr_db(*(run_plain(path, data, optimize=False) for path in ("float.onnx", "small.onnx")))


def class_error(wanted, got):
    """The formula of docs/compare.md."""
    ranked = np.sort(wanted, axis=1)
    temperature = np.maximum((ranked[:, -1:] - ranked[:, -2:-1]) / 3, 1)
    p, q = (np.exp(each / temperature) for each in (wanted, got))
    p, q = (each / each.sum(axis=1, keepdims=True) for each in (p, q))
    return np.sum(p * np.log(p / q)) / np.sum(p * np.log(p / p.mean(axis=0)))


def test_each_figure_is_what_numpy_computes(given, compare):
    given(FLOAT, {"x": X}, by_hand.quantized())
    report = compare()
    first, second = report["layers"].values()
    (hidden, y), (got_hidden, got) = by_hand.outputs(), by_hand.outputs(first=True, second=True)
    assert (list(report["layers"]), report["unmatched"], report["layer_samples"]) == (
        ["first", "second"],
        [],
        64,
    )
    assert [(each["weight_bits"], each["activation_bits"]) for each in (first, second)] == [(4, 8), (7, 8)]
    assert first["sqnr_db"] == pytest.approx(sqnr_db(hidden, got_hidden), abs=0.02)
    assert second["sqnr_db"] == pytest.approx(sqnr_db(y, got), abs=0.02)
    levels = np.rint(X / by_hand.INPUT_STEP)
    assert first["clipped"] == np.mean((levels < -128) | (levels > 127)) > 0.1
    assert second["clipped"] == np.mean(hidden > 255.5 * by_hand.HIDDEN_STEP) < 0.01
    alone = [by_hand.outputs(first=True)[1], by_hand.outputs(second=True)[1]]
    assert [first["damage_db"], second["damage_db"]] == pytest.approx(
        [sqnr_db(y, x) for x in alone], abs=0.02
    )
    errors = [class_error(y, each) for each in alone]
    assert [first["damage"], second["damage"]] == pytest.approx(errors, rel=0.01)
    assert first["damage_share"] == pytest.approx(errors[0] / sum(errors), abs=0.0001)


FACTORS = np.exp(-np.abs(normal(5, 32)))


def test_a_rescaling_between_layers_is_no_error(given, compare):
    small = by_hand.quantized(
        W1 * FACTORS, W2 / FACTORS[:, None], BIAS * FACTORS, None, np.float32(0.015), (63, 63)
    )
    given(FLOAT, {"x": X / 3}, small)
    report = compare()
    first, second = report["layers"].values()
    assert report["sqnr_db"]["y"] > 20
    assert (first["rescaled"], second["rescaled"]) == (True, True)
    assert min(first["sqnr_db"], first["damage_db"], second["damage_db"]) > report["sqnr_db"]["y"] - 0.5


def test_an_inserted_mul_is_no_error(given, compare):
    before = FACTORS[:16]
    given(FLOAT, {"x": X}, by_hand.quantized(W1 / before[:, None], before=before, largest=(63, 63)))
    first = compare()["layers"]["first"]
    x = by_hand.rounded(X * before, by_hand.INPUT_STEP, -128, 127)
    alone = np.maximum(x @ np.multiply(*by_hand.on_grid(W1 / before[:, None], 63)) + BIAS, 0) @ W2
    assert first["damage_db"] == pytest.approx(sqnr_db(by_hand.outputs()[1], alone), abs=0.02)
    assert first["clipped"] == np.mean(np.abs(X * before / by_hand.INPUT_STEP + 0.5) > 128)


def test_a_factor_that_nothing_undoes_is_error(given, compare):
    given(FLOAT, {"x": X / 3}, by_hand.quantized(W1 * FACTORS, W2, BIAS * FACTORS, largest=(63, 63)))
    report = compare()
    first = report["layers"]["first"]
    assert (first["rescaled"], first["damage_share"] > 0.99) == (False, True)
    assert first["damage_db"] == pytest.approx(report["sqnr_db"]["y"], abs=0.1)


def test_factors_folded_into_a_normalization_are_no_error(given, compare):
    text = """g (float[N, 32] x) => (float[N, 8] y) { n = LayerNormalization (x, gamma) %s }"""
    levels, step = by_hand.on_grid(W2 / FACTORS[:, None], 127)
    small = parse(
        text % "w = DequantizeLinear <axis = 1> (l, s) y = MatMul (n, w)", gamma=FACTORS, l=levels, s=step
    )
    given(parse(text % "y = MatMul (n, w)", gamma=np.ones(32), w=W2), {"x": normal(6, 32, 32)}, small)
    (layer,) = compare()["layers"].values()
    assert layer["rescaled"]
    assert layer["damage_db"] == pytest.approx(unfused_sqnr_db(), abs=1)


@pytest.mark.parametrize(
    ("flags", "bits"),
    [
        ("--weight-bits 4 --activation-bits 5", (4, 5)),
        ("--weight-bits 3 --activation-bits 6 --symmetric", (3, 6)),
        ("--activation-bits 16", (8, 16)),
        ("--format qoperator --activation-bits 4", (8, 4)),
        ("--weight-bits 4 --block-size 16", (4, None)),
        ("--target tensorrt --float8", (8, 8)),
    ],
)
def test_damage_is_the_error_of_an_export_with_only_that_layer(given, export, compare, flags, bits):
    given(FLOAT, {"x": X})
    export(f"{flags} --calibrator minmax")
    second = compare()["layers"]["second"]
    export(f"{flags} --calibrator minmax --skip first")
    assert (second["weight_bits"], second["activation_bits"]) == bits
    assert second["damage_db"] == pytest.approx(unfused_sqnr_db(), abs=0.05)


def test_our_equalization_is_no_error(given, export, compare):
    model = small_cnn()
    (depthwise,) = (each for each in model.graph.initializer if each.name == "depthwise")
    loud = normal(6, 8, 1, 3, 3, scale=0.1) * np.geomspace(0.02, 1, 8, dtype=np.float32)[:, None, None, None]
    depthwise.raw_data = loud.tobytes()
    for each in model.graph.initializer:
        if each.name == "depthwise_bias":
            each.raw_data = bytes(32)
        if each.name == "pointwise":
            each.raw_data = (normal(8, 8, 8) / np.geomspace(0.02, 1, 8, dtype=np.float32)).tobytes()
    given(model, images(64))
    assert "e" in export()["equalized"]
    layers = compare()["layers"]
    assert [layers[name]["rescaled"] for name in ("block/depthwise", "block/pointwise")] == [True, True]
    assert min(each[key] for each in layers.values() for key in ("sqnr_db", "damage_db")) > 30


def test_a_skipped_layer_is_seen_to_run_in_float(given, export, compare):
    given(small_cnn(), images(16))
    export("--weight-bits 4 --skip block/pointwise --calibrator minmax")
    kernels = {name: (each["integer"], each["kernel"]) for name, each in compare()["layers"].items()}
    assert kernels == {
        "stem/conv": (True, "QLinearConv"),
        "block/depthwise": (True, "QLinearConv"),
        "block/pointwise": (False, None),
        "head/gemm": (True, "QGemm"),
    }


def test_the_work_is_bounded(given, compare, monkeypatch):
    given(FLOAT, {"x": np.tile(X, (10, 1))}, by_hand.quantized())
    monkeypatch.setattr("quantize.diagnosis.examining._MOST_SWITCHED", 1)
    report = compare()
    assert (report["samples"], report["layer_samples"]) == (640, 128)
    assert [each["damage_db"] is not None for each in report["layers"].values()] == [True, False]
    assert compare("--layer-samples 5")["layer_samples"] == 5
    assert "advice" not in compare("--layer-samples 0")


def test_nodes_that_a_newer_opset_rewrote_are_still_matched(given, export, compare):
    text = """g (float[N, 4, 6, 6] x) => (float[N, 4] y) {
        ["one"] a = Conv (x, w)  b = Pad (a, pads)  ["two"] c = Conv (b, w2)
        d = ReduceMean <axes = [2, 3], keepdims = 0> (c)  y = Tanh (d) }"""
    weights = {"w": normal(0, 4, 4, 1, 1), "w2": normal(1, 4, 4, 3, 3, scale=0.2)}
    given(parse(text, pads=np.int64([0, 0, 1, 1] * 2), **weights), {"x": normal(2, 16, 4, 6, 6)})
    export("--weight-bits 4 --calibrator minmax")
    report = compare()
    assert (report["unmatched"], list(report["layers"])) == ([], ["one", "two"])
    assert [each["activation_bits"] for each in report["layers"].values()] == [8, 8]


def test_a_layer_is_observed_after_its_clamps_however_they_are_spelt(given, export, compare):
    given(small_cnn(), images(16))
    export("--target tensorrt --float8 --calibrator minmax")
    assert min(each["sqnr_db"] for each in compare()["layers"].values()) > 20
