"""The precision that calibration chooses for each layer, judged by the exported file in a default session."""

import itertools

import numpy as np
import pytest

import quantize
from quantize.calibration.moments import Moments
from quantize.calibration.precision.solver import _best_closure
from quantize.calibration.windows import Windows
from quantize.graph.modes import float_model
from tests.quantize.calibration.networks import (
    FUNCTIONS,
    deep_chain,
    pictures,
    tokens,
    uneven_stem,
    uneven_tokens,
)
from tests.support import as_proto, count_kernels, initializers, normal, parse, run_plain, sqnr_db


def quality(model, exported, data):
    return sqnr_db(run_plain(model, data)[0], run_plain(exported, data)[0])


def matrices_of(model):
    return [array for array in initializers(model).values() if np.squeeze(array).ndim > 1]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_uneven_channels_before_a_float_function_are_rescaled_in_eight_bits(function):
    model, fresh = uneven_stem(function), pictures(64, seed=1)
    plain = quantize.quantize_model(model, pictures(64), activation_bits=8, calibrator="minmax")
    rescaled = quantize.quantize_model(model, pictures(64), activation_bits=8)
    assert quality(model, plain, fresh) < 15 < 27 < quality(model, rescaled, fresh)
    assert count_kernels(rescaled)["QLinearConv"] == 3


def test_layers_that_integers_would_slow_down_compute_in_float_on_integer_weights():
    model = uneven_stem(channels=16, side=48)
    exported = quantize.quantize_model(model, pictures(24, side=48))
    assert quality(model, exported, pictures(4, seed=1, side=48)) > 35
    assert [array.dtype for array in matrices_of(exported)] == [np.int8] * 3
    # The runtime has folded the weights, and runs just what it runs for the float model.
    assert count_kernels(exported) == count_kernels(model)


def test_rows_of_very_different_sizes_get_dynamic_scales_that_no_other_sample_affects():
    model, fresh = uneven_tokens(), tokens(8, seed=1)
    static, chosen = (quantize.quantize_model(model, tokens(40), activation_bits=bits) for bits in (8, None))
    assert quality(model, static, fresh) < 10 < 28 < quality(model, chosen, fresh)
    assert count_kernels(chosen)["MatMulIntegerToFloat"] == 2
    crowded = {"x": np.concatenate([fresh["x"][:1], 1000 * fresh["x"]])}
    np.testing.assert_array_equal(run_plain(chosen, crowded)[0][0], run_plain(chosen, fresh)[0][0])


@pytest.mark.parametrize("bits", [None, 8])
def test_a_ruinous_activation_gets_more_precision_unless_its_width_was_given(bits):
    """The weight is shared, so no rescaling can help."""
    model = parse(
        """g (float[N, 32] x) => (float[N, 8] y) {
            a = Mul (x, gain) p = MatMul (a, w) q = MatMul (x, w) y = Add (p, q)
        }""",
        gain=np.where(np.arange(32) == 3, 500.0, 1.0),
        w=normal(0, 32, 8) * (np.arange(32) != 3)[:, None],
    )
    exported = quantize.quantize_model(model, {"x": normal(1, 128, 32)}, activation_bits=bits)
    assert (quality(model, exported, {"x": normal(2, 128, 32)}) > 25) == (bits is None)
    assert [array.dtype for array in matrices_of(exported)] == [np.int8]


def test_weights_that_miss_the_tolerance_are_rounded_so_that_their_errors_cancel():
    """The inputs are nearly equal and the weights add up to 0, so what the nearest levels add up to is all error."""
    weight = normal(0, 64, 16)
    model = parse(
        "g (float[N, 64] x) => (float[N, 16] y) { y = MatMul (x, w) }", w=weight - weight.mean(axis=0)
    )

    def data(seed):
        return {"x": normal(seed, 256, 1, scale=30) + normal(seed + 1, 256, 64)}

    nearest = quantize.quantize_model(model, None, min_agreement=0)
    assert (
        quality(model, nearest, data(3))
        < 17
        < 25
        < quality(model, quantize.quantize_model(model, data(1)), data(3))
    )


def test_a_small_channel_of_an_output_survives_beside_a_large_one():
    model = parse(
        "g (float[N, 3, 6, 6] x) => (float[N, 2, 6, 6] y) { h = Conv (x, w) r = Relu (h) y = Conv (r, v, b) }",
        w=normal(0, 8, 3, 1, 1),
        v=normal(1, 2, 8, 1, 1),
        b=[1013.0, 0.0],
    )
    fresh, exported = pictures(32, seed=1), quantize.quantize_model(model, pictures(64))
    assert sqnr_db(run_plain(model, fresh)[0][:, 1], run_plain(exported, fresh)[0][:, 1]) > 25


def test_one_outlier_sets_no_range(caplog):
    model = parse(
        "g (float[N, 32] x) => (float[N, 8] y) { h = MatMul (x, w) r = Relu (h) y = MatMul (r, v) }",
        w=normal(0, 32, 16),
        v=normal(1, 16, 8),
    )
    x = normal(2, 128, 32)
    x[40, 3] = -9999
    exported = quantize.quantize_model(model, {"x": x}, activation_bits=8)
    assert quality(model, exported, {"x": normal(3, 256, 32)}) > 28
    assert "leaves out the samples 40" in caplog.text


CASES = {
    "rescaled": (uneven_stem, pictures, {"activation_bits": 8}),
    "float": (lambda: uneven_stem(channels=16, side=48), lambda *a, **k: pictures(*a, **k, side=48), {}),
    "dynamic": (uneven_tokens, tokens, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_every_choice_keeps_the_float_model_and_trains_what_ships(case, tmp_path):
    make, draw, options = CASES[case]
    model, data, fresh = make(), draw(24), draw(4, seed=1)
    graph = quantize.calibrate(quantize.create_training_graph(model, **options), data)
    quantize.save(graph, tmp_path / "graph.onnx")
    assert quality(model, float_model(graph, original=True), fresh) > 90
    trainer = quantize.Trainer(
        tmp_path / "graph.onnx", data, quantize.TrainOptions(2, batch_size=4, learning_rate=1e-3)
    )
    list(trainer)
    trained = trainer.to_model(best=False)
    before, after = (matrices_of(quantize.export(each)) for each in (graph, trained))
    assert len(before) > 1
    old, new = (initializers(each) for each in (graph, trained))
    weights = quantize.collections(graph)["trainable_variables"]
    assert not [name for name in weights if np.array_equal(old[name], new[name])]
    assert [each.shape for each in after] == [each.shape for each in before]
    simulated = quantize.Session(quantize.create_eval_graph(trained)).run(fresh)["y"]
    assert sqnr_db(simulated, run_plain(quantize.export(trained), fresh)[0]) > 40


def test_the_choice_is_repeatable():
    first, second = (as_proto(quantize.quantize_model(uneven_tokens(), tokens(24))) for _ in range(2))
    assert first.SerializeToString() == second.SerializeToString()


@pytest.mark.parametrize("bits", [None, 8])
def test_gelu_is_still_fused(bits):
    model = uneven_stem("Gelu")
    assert count_kernels(model)["Gelu"] == 1
    assert count_kernels(quantize.quantize_model(model, pictures(32), activation_bits=bits))["Gelu"] == 1


@pytest.mark.parametrize("centred", [False, True])
def test_the_gains_restore_the_spread_of_each_channel(centred):
    exact, weights = 2 + normal(0, 1, 500, 6), normal(1, 1, 4, 6)
    faded = exact.clip(0.5, 3.5)
    moments = Moments(weights, [slice(0, 6)], refits=False, rescales=True)
    for part in (slice(200), slice(200, None)):
        moments.add(*(Windows(x[0], np.arange(500)[part, None]) for x in (exact, faded)))
    wanted, got = exact[0] @ weights[0].T, faded[0] @ (weights * moments.gains(centred))[0].T
    spread = np.std if centred else np.linalg.norm
    np.testing.assert_allclose(spread(got, axis=0), spread(wanted, axis=0), rtol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_the_closure_is_the_best_of_all_subsets(seed):
    rng = np.random.default_rng(seed)
    gains = dict(enumerate(rng.normal(size=8)))
    needs = [tuple(map(int, rng.choice(8, 2, replace=False))) for _ in range(7)]
    subsets = (set(each) for size in range(9) for each in itertools.combinations(gains, size))
    closed = [each for each in subsets if all(b in each for a, b in needs if a in each)]
    assert _best_closure(gains, needs, 1.0) - {"source"} == max(
        closed, key=lambda each: sum(map(gains.get, each))
    )


def test_a_table_of_positions_that_is_resized_cubically_is_calibrated():
    """Vision transformers do this, in a layout for which onnxruntime has no cubic kernel."""
    model = parse(
        """g (float[N, 4, 4, 8] x) => (float[N, 4, 4, 3] y) {
            first = Transpose <perm = [0, 3, 1, 2]> (table)
            resized = Resize <mode = "cubic"> (first, , , sizes)
            last = Transpose <perm = [0, 2, 3, 1]> (resized)
            h = Add (x, last)
            y = MatMul (h, w)
        }""",
        table=normal(0, 1, 200, 200, 8),
        sizes=[1, 8, 4, 4],
        w=normal(1, 8, 3),
    )
    data = {"x": normal(2, 24, 4, 4, 8)}
    assert quality(model, quantize.quantize_model(model, data), data) > 30


def test_a_minority_of_large_samples_is_not_clipped():
    model = parse("g (float[N, 32] x) => (float[N, 8] y) { y = MatMul (x, w) }", w=normal(0, 32, 8))
    x = normal(1, 500, 32)
    x[::25] *= 8
    assert quality(model, quantize.quantize_model(model, {"x": x}), {"x": 6 * normal(2, 32, 32)}) > 25


def test_no_matrix_product_gets_the_sixteen_bits_that_onnxruntime_would_round_again():
    model = parse(
        """g (float[N, 16, 4, 4] x) => (float[N, 8] y) {
            c = Conv (x, k, offsets) p = GlobalAveragePool (c) f = Flatten (p) y = Gemm (f, w)
        }""",
        k=normal(0, 32, 16, 1, 1),
        offsets=normal(1, 32, scale=50),
        w=normal(2, 32, 8),
    )
    exported = quantize.quantize_model(model, {"x": normal(3, 64, 16, 4, 4)}, min_agreement=0)
    assert not count_kernels(exported)["MatMulNBits"]


def test_an_average_pool_gets_no_integer_kernel():
    model = parse(
        """g (float[N, 3, 6, 6] x) => (float[N, 4, 5, 5] y) {
            c = Conv (x, w) p = AveragePool <kernel_shape = [2, 2]> (c) y = Conv (p, v)
        }""",
        w=normal(0, 8, 3, 1, 1),
        v=normal(1, 4, 8, 1, 1),
    )
    kernels = count_kernels(quantize.quantize_model(model, pictures(24), activation_bits=8))
    assert (kernels["QLinearConv"], kernels["QLinearAveragePool"]) == (2, 0)


@pytest.mark.parametrize(("width", "layers", "kernels"), [(48, 50, 0), (256, 2, 2)])
def test_a_product_that_gains_less_than_its_integer_kernel_takes_to_start_stays_float(width, layers, kernels):
    exported = quantize.quantize_model(deep_chain(layers, width), normal(0, 24, width), min_agreement=0)
    assert count_kernels(exported)["QGemm"] == kernels
