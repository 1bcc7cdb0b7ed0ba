"""A small channel beside a large one is where a falling loss can hide a loss of quality."""

import numpy as np

import quantize
from quantize.training import run
from quantize.training.migration import RECIPE_OF_VERSION_1
from tests.support import initializers, normal, parse, run_plain
from tests.training_support import calibrated

W = normal(0, 16, 2) * np.array([1, 1e-3], np.float32)
MODEL = parse("g (float[N, 16] x) => (float[N, 2] y) { y = Gemm (x, w, b) }", w=W, b=[0.0, 0.0])
DATA, FRESH = {"x": 3 + normal(1, 400, 16)}, {"x": 3 + normal(2, 200, 16)}


def test_training_gains_on_both():
    graph = calibrated(MODEL, DATA, weight_bits=3)
    before, after = (
        np.square(run_plain(quantize.export(each), FRESH)[0] - FRESH["x"] @ W).mean(axis=0)
        for each in (graph, quantize.train(graph, DATA, 60))
    )
    assert (after < before).all()


def test_a_state_that_gains_on_the_large_one_and_loses_the_small_one_is_not_kept(caplog, monkeypatch):
    # This loss has one variance for all channels.
    monkeypatch.setattr(run, "RECIPE", RECIPE_OF_VERSION_1)
    graph = quantize.calibrate(
        quantize.create_training_graph(MODEL, weight_bits=5), DATA, calibrator="minmax"
    )
    trained = quantize.train(graph, DATA, 30, learning_rate=2e-3)
    assert "training raised the error of 'y'" in caplog.text
    np.testing.assert_equal(initializers(trained), initializers(graph))
