"""The figures of layers in float, with dynamic quantizers, with rescaled channels, and with corrections."""

import numpy as np
import pytest

import quantize
from tests.quantize.diagnosis import by_hand
from tests.quantize.diagnosis.by_hand import BIAS, FLOAT, HEAD, W1, W2, X
from tests.quantize.diagnosis.networks import hard_swish_net, pictures, wide_net
from tests.support import normal, parse, run_plain, sqnr_db


def layers_of(model, quantized, data):
    report = quantize.compare(model, quantized, data, threads=1)
    assert report.unmatched == []
    return {each.name: each for each in report.layers}


@pytest.fixture(autouse=True)
def fewest_turns(monkeypatch):
    monkeypatch.setattr("quantize.metrics.latency._ENOUGH_SECONDS", 0)


def test_float_and_dynamic_layers_do_the_damage_of_an_export_with_only_them():
    model, data = wide_net(), pictures(16)
    layers = layers_of(model, quantize.quantize_model(model), data)
    assert {name: (each.widths, each.runs_in) for name, each in layers.items()} == {
        "conv": ("W8", "float"),
        "gemm": ("W7A8 dynamic", "integers"),
        "matmul": ("W7A8 dynamic", "integers"),
    }
    for name, layer in layers.items():
        alone = quantize.quantize_model(model, skip=[other for other in layers if other != name])
        wanted = sqnr_db(run_plain(model, data), run_plain(alone, data, optimize=False))
        assert (layer.damage_db, layer.corrected) == (pytest.approx(wanted, abs=0.05), False)
        assert (layer.sqnr_db > 30, layer.clipped or 0) == (True, 0)


def test_a_rescaled_result_is_rounded_channel_by_channel_and_its_flat_tail_is_not_clipped():
    head, x = "g (float[N, 4, 3, 3] x) => (float[N, 4, 3, 3] y)", normal(0, 32, 4, 3, 3)
    levels, sizes = np.int8(np.eye(4) * 100 + 20)[..., None, None], np.float32([0.05, 0.01, 0.002, 0.02])
    weight = levels * sizes[:, None, None, None]
    model = parse(head + "{ [conv] a = Conv (x, w, b) y = HardSwish (a) }", w=weight, b=np.ones(4))
    highest = (np.einsum("oc,nchw->nohw", weight[..., 0, 0], x) + 1).max((0, 2, 3))
    factors, shifts = (highest + 3) / 2, (highest - 3) / 2
    text = """{ w = DequantizeLinear <axis = 0> (l, s)  a = Conv (x, w, b)
        q = QuantizeLinear (a, step, zero)  d = DequantizeLinear (q, step, zero)
        m = Mul (d, f)  r = Add (m, o)  y = HardSwish (r) }"""
    restoring = {"f": factors[:, None, None], "o": shifts[:, None, None], "b": (1 - shifts) / factors}
    small = parse(head + text, l=levels, s=sizes / factors, step=1 / 127, zero=np.uint8(128), **restoring)
    (layer,) = layers_of(model, small, {"x": x}).values()
    wanted = sqnr_db(run_plain(model, {"x": x}), run_plain(small, {"x": x}, optimize=False))
    assert (layer.rescaled, layer.widths, layer.clipped) == (True, "W8A8", 0)
    assert layer.damage_db == pytest.approx(wanted, abs=0.05)
    assert layer.sqnr_db > 40


def test_the_rescalings_that_calibration_makes_are_no_error():
    small = quantize.quantize_model(hard_swish_net(), pictures(64), activation_bits=8, threads=1)
    layers = layers_of(hard_swish_net(), small, pictures(32, seed=1))
    assert [(each.rescaled, each.integer) for each in list(layers.values())[:2]] == [(True, True)] * 2
    assert min(min(each.sqnr_db, each.damage_db) for each in layers.values()) > 15


@pytest.mark.parametrize("refits", [False, True])
def test_making_up_for_an_earlier_layer_is_no_damage(refits):
    x, (l1, s1) = X + 2, by_hand.on_grid(W1, 3)
    exact, rounded = (np.maximum(x @ w + BIAS, 0) for w in (W1, l1 * s1))
    w2 = W2
    if refits:
        centred = rounded - rounded.mean(0)
        w2 = W2 + np.linalg.solve(centred.T @ centred + 10 * np.eye(32), centred.T @ (exact - rounded) @ W2)
    l2, s2 = by_hand.on_grid(w2, 127)
    text = """{ w1 = DequantizeLinear <axis = 1> (l1, s1)  a = Gemm (x, w1, bias)  h = Relu (a)
        w2 = DequantizeLinear <axis = 1> (l2, s2)  y = Gemm (h, w2, correction) }"""
    correction = (exact @ W2 - rounded @ (l2 * s2)).mean(0)
    small = parse(HEAD + text, l1=l1, s1=s1, l2=l2, s2=s2, bias=BIAS, correction=correction)
    first, second = layers_of(FLOAT, small, {"x": x}).values()
    assert sqnr_db(exact @ W2, exact @ (l2 * s2) + correction) < 20
    assert (first.corrected, second.corrected) == (False, True)
    assert (first.damage_share > 0.95, second.damage_db > 30) == (True, True)


def test_factors_on_a_layers_rows_are_not_taken_for_factors_on_its_input():
    factors = np.random.default_rng(0).uniform(0.3, 0.6, 32).astype(np.float32)
    text = "{ t = Tanh (x)  %s  [first] a = MatMul (t, w1)  h = Relu (a)  [second] y = MatMul (h, w2) }"
    (l1, s1), (l2, s2) = by_hand.on_grid(W1 * factors, 127), by_hand.on_grid(W2 / factors[:, None], 127)
    stored = "w1 = DequantizeLinear <axis = 1> (l1, s1)  w2 = DequantizeLinear <axis = 1> (l2, s2)"
    small = parse(HEAD + text % stored, l1=l1, s1=s1, l2=l2, s2=s2)
    layers = layers_of(parse(HEAD + text % "", w1=W1, w2=W2), small, {"x": X})
    assert min(min(each.sqnr_db, each.damage_db) for each in layers.values()) > 35
