"""The default learning rates, held against the last state, where no fall-back hides harm."""

import numpy as np
import pytest

import quantize
from quantize import Trainer, TrainOptions
from tests.selection import full_only
from tests.support import images, initializers, normal, parse, run_plain, small_cnn, sqnr_db
from tests.training_support import calibrated, divergence_of, two_layers, vectors


def last_state(graph, data, steps, **options):
    trainer = Trainer(graph, data, TrainOptions(steps, 16, **options), threads=1)
    assert len(list(trainer)) == steps
    return trainer.to_model(best=False)


@pytest.mark.parametrize(("weight_bits", "activation_bits"), [(4, 4), full_only(4, 8), full_only(8, 8)])
def test_the_last_state_is_no_worse_than_a_good_calibration(weight_bits, activation_bits):
    graph = quantize.create_training_graph(
        small_cnn(), weight_bits=weight_bits, activation_bits=activation_bits
    )
    graph = quantize.calibrate(graph, images(500))
    before, after = (
        divergence_of(small_cnn(), quantize.export(each), images(3000, seed=7))
        for each in (graph, last_state(graph, images(500), 200))
    )
    assert after < 1.05 * before


def test_distillation_leaves_the_ranges_that_hold_rare_large_values():
    data = vectors(300)
    data["x"][::50] *= 4
    graph = quantize.calibrate(quantize.create_training_graph(two_layers(), activation_bits=8), data)
    start = initializers(graph)["r/act_quant/max"]
    assert initializers(last_state(graph, data, 50))["r/act_quant/max"] == start
    assert initializers(last_state(graph, data, 50, teacher=two_layers(seed=1)))["r/act_quant/max"] != start


def scaled_layers(inner, bias=1.0):
    """The same function whatever the size of its inner activation."""
    return parse(
        "g (float[N, 12] x) => (float[N, 6] y) { a = Gemm (x, w, b) r = Relu (a) y = Gemm (r, v, c) }",
        w=normal(0, 12, 24) * inner,
        b=normal(1, 24) * inner * bias,
        v=normal(2, 24, 6) / inner,
        c=normal(3, 6) * bias,
    )


@pytest.mark.full
def test_the_sizes_of_a_models_numbers_do_not_matter():
    qualities = []
    for model in map(scaled_layers, (1, 2.0**-10, 2.0**10)):
        trained = quantize.export(last_state(calibrated(model, vectors(200)), vectors(200), 40))
        qualities.append(sqnr_db(*(run_plain(each, vectors(500, 1))[0] for each in (model, trained))))
    assert np.ptp(qualities) < 0.3


def test_a_bias_of_zeros_trains():
    data = {"x": vectors(200)["x"] + 2}
    trained = initializers(last_state(calibrated(scaled_layers(1, bias=0), data), data, 20))
    assert np.abs(trained["c"]).min() > 1e-4 and np.abs(trained["b"]).mean() > 1e-3


def test_a_small_learning_rate_holds_the_ranges_too():
    graph = calibrated(two_layers(), vectors(100), activation_bits=4)
    start = initializers(graph)

    def largest_change(**options):
        end = initializers(last_state(graph, vectors(100), 10, **options))
        return max(np.abs(end[name] / start[name] - 1).max() for name in start if name.endswith("quant/max"))

    assert largest_change(learning_rate=1e-6) < 2e-5 < 1e-3 < largest_change()


@pytest.mark.parametrize("calibrator", ["mse", "minmax"])
@pytest.mark.full
def test_steps_after_any_calibrator_start_from_corrected_weights(calibrator):
    def quality(**options):
        exported = quantize.quantize_model(two_layers(), vectors(200), weight_bits=3, **options)
        return sqnr_db(*(run_plain(each, vectors(500, 1))[0] for each in (two_layers(), exported)))

    assert quality(calibrator=calibrator, steps=1) > quality(calibrator=calibrator) + 6
