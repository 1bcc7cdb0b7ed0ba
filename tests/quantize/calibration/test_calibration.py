import numpy as np
import pytest

import quantize
from quantize import Session
from quantize.calibration.gptq import Compensator
from quantize.calibration.held_out import held_out_count, hold_out
from quantize.calibration.layers import correctable_layers
from quantize.calibration.windows import sampled_windows
from quantize.graph.modes import float_model
from tests.support import (
    as_proto,
    count_kernels,
    images,
    initializers,
    normal,
    parse,
    run_plain,
    small_cnn,
    sqnr_db,
    with_outputs,
)


def calibrated(data):
    return quantize.calibrate(quantize.create_training_graph(small_cnn()), data, calibrator="minmax")


def test_minmax_ranges_are_the_float_models_own():
    data = images(37)
    variables = Session(calibrated(data)).variables
    _, *tensors = run_plain(with_outputs(small_cnn(), "c", "f"), data)
    for name, tensor in zip(("image", "c", "f"), (data["image"], *tensors), strict=True):
        got = variables[f"{name}/act_quant/min"], variables[f"{name}/act_quant/max"]
        assert got == pytest.approx((min(tensor.min(), 0), tensor.max()), rel=1e-5)


def test_the_average_goes_on_from_the_calibrated_range():
    session = Session(calibrated(images(32)))
    before = session.variables["image/act_quant/max"]
    session.run({"image": np.zeros((1, 3, 8, 8), np.float32)})
    assert session.variables["image/act_quant/max"] == pytest.approx(0.999 * before, rel=1e-5)


def test_narrow_ranges_clip_outliers_and_are_never_observed_again():
    model = parse(
        "g (float[N, 64] x) => (float[N, 64] y) { a = Mul (x, x) b = Mul (a, x) y = MatMul (b, w) }",
        w=normal(0, 64, 64),
    )
    data, fresh = {"x": normal(1, 512, 64)}, {"x": normal(2, 512, 64)}
    graph = quantize.create_training_graph(model, weight_bits=3, activation_bits=4)
    observing, searched = Session(graph), Session(quantize.calibrate(graph, data))
    before = dict(searched.variables)
    wanted = run_plain(model, fresh)[0]
    assert sqnr_db(wanted, searched.run(fresh)["y"]) > sqnr_db(wanted, observing.run(fresh)["y"]) + 1
    assert before["b/act_quant/max"] < 0.8 * (data["x"] ** 3).max()
    assert (before["w/weights_quant/max"] < observing.variables["w/weights_quant/max"]).mean() > 0.9
    np.testing.assert_equal(dict(searched.variables), before)


def test_the_sample_limit_draws_from_the_whole_data():
    data = {
        "image": np.ones((200, 3, 8, 8), np.float32) * np.arange(200, dtype=np.float32).reshape(-1, 1, 1, 1)
    }
    graph = quantize.create_training_graph(small_cnn(), activation_bits=8)
    highs = [
        Session(quantize.calibrate(graph, data, calibration_samples=5, seed=seed)).variables[
            "image/act_quant/max"
        ]
        for seed in (0, 0, 1)
    ]
    assert 5 < highs[0] == highs[1] != highs[2]


def layer_pair(activation, imbalance, residual=False):
    """Two convolutions with channels of very different sizes between them."""
    sizes = np.geomspace(1 / imbalance, 1, 8, dtype=np.float32).reshape(8, 1, 1, 1)
    joined = "s = Conv (x, skip) j = Add (r, s)" if residual else "j = Identity (r)"
    return parse(
        f"""g (float[N, 3, 6, 6] x) => (float[N, 4, 4, 4] y) {{
            a = Conv (x, first, bias) r = {activation} {joined} y = Conv (j, second)
        }}""",
        first=normal(0, 8, 3, 1, 1) * sizes,
        skip=normal(3, 8, 3, 1, 1) * sizes,
        bias=normal(1, 8) * sizes.ravel(),
        second=normal(2, 4, 8, 3, 3) / sizes.reshape(1, 8, 1, 1),
        zero=0.0,
        two=2.0,
    )


def quality(model, data, fresh, **options):
    exported = quantize.quantize_model(model, data, min_agreement=0, **options)
    return sqnr_db(run_plain(model, fresh)[0], run_plain(exported, fresh)[0]), exported


@pytest.mark.parametrize(
    ("activation", "residual"), [("Relu (a)", False), ("Clip (a, zero, two)", False), ("Relu (a)", True)]
)
def test_unequal_channels_are_equalized_at_no_cost(activation, residual):
    model, data, fresh = (
        layer_pair(activation, 300, residual),
        {"x": normal(4, 64, 3, 6, 6)},
        {"x": normal(5, 64, 3, 6, 6)},
    )
    (plain, before), (corrected, after) = (
        quality(model, data, fresh, calibrator=each) for each in ("minmax", "auto")
    )
    assert plain < 15 < 28 < corrected
    assert count_kernels(after) == count_kernels(before)
    graph = quantize.calibrate(quantize.create_training_graph(model), data)
    loud = {"x": 5 * fresh["x"]}
    assert sqnr_db(run_plain(model, loud)[0], run_plain(float_model(graph, original=True), loud)[0]) > 100


def outlier_model(nodes="a = Mul (x, gain) y = MatMul (a, w)"):
    gain = np.where(np.arange(32) == 3, 500, 1).astype(np.float32)
    return parse(
        f"g (float[N, 32] x) => (float[N, 8] y) {{ {nodes} }}", gain=gain, w=normal(0, 32, 8) / gain[:, None]
    )


def test_an_outlying_channel_moves_into_the_weights():
    data, fresh = {"x": normal(1, 128, 32)}, {"x": normal(2, 128, 32)}
    assert quality(outlier_model(), data, fresh, calibrator="minmax")[0] < 5
    corrected, exported = quality(outlier_model(), data, fresh)
    assert corrected > 20
    assert count_kernels(exported)["MatMulIntegerToFloat"] == 1


def test_the_bias_takes_the_mean_error():
    model = parse(
        "g (float[N, 64] x) => (float[N, 8] y) { m = MatMul (x, w) y = Add (m, b) }",
        w=normal(0, 64, 8),
        b=normal(1, 8),
    )
    data, fresh = {"x": 10 + normal(2, 128, 64)}, {"x": 10 + normal(3, 512, 64)}
    exports = (quality(model, data, fresh, calibrator=each)[1] for each in ("minmax", "auto"))
    plain, corrected = (
        np.abs((run_plain(each, fresh)[0] - run_plain(model, fresh)[0]).mean(0)).mean() for each in exports
    )
    assert corrected < plain / 10


@pytest.mark.parametrize("reconstruct", [False, True])
def test_compensated_rounding_beats_the_nearest_level(reconstruct):
    data, fresh = images(128), images(128, seed=1)
    plain = quality(small_cnn(), data, fresh, weight_bits=3, calibrator="mse")[0]
    assert quality(small_cnn(), data, fresh, weight_bits=3, reconstruct=reconstruct)[0] > plain + 4


def test_reconstruction_says_where_it_does_not_apply():
    with pytest.raises(quantize.QuantizeError, match="without quant_delay"):
        quantize.quantize_model(small_cnn(), images(8), reconstruct=True, quant_delay=5)


@pytest.mark.parametrize(
    ("weight", "x", "attributes"),
    [
        ((4, 3, 3, 2), (2, 3, 7, 6), "strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]"),
        ((6, 2, 3), (2, 4, 8), 'group = 2, strides = [3], auto_pad = "SAME_LOWER"'),
        ((2, 1, 2, 2, 2), (1, 2, 3, 4, 5), 'group = 2, auto_pad = "SAME_UPPER"'),
    ],
)
def test_a_convolution_is_its_windows_times_its_matrices(weight, x, attributes):
    sizes = ", ".join("?" * len(x))
    model = parse(
        f"g (float{list(x)} x) => (float[{sizes}] y) {{ y = Conv <{attributes}> (x, w) }}",
        w=normal(0, *weight),
    )
    (layer,) = correctable_layers(quantize.create_training_graph(model).graph)
    wanted = np.moveaxis(run_plain(model, {"x": normal(1, *x)})[0], 1, -1)
    matrices = layer.matrices()
    ((windows, _, _),) = sampled_windows(layer, [(normal(1, *x), normal(1, *x), None)], 10_000, None)
    rows = windows.rows(len(matrices)).reshape(len(matrices), -1, *matrices.shape[2:])
    np.testing.assert_allclose(
        np.einsum("gnck,gock->ngo", rows, matrices).reshape(wanted.shape), wanted, atol=1e-5
    )
    outputs = windows.outputs(matrices.reshape(*matrices.shape[:2], -1))
    np.testing.assert_allclose(outputs.swapaxes(0, 1).reshape(wanted.shape), wanted, atol=1e-5)


@pytest.mark.parametrize("share", [1, 0.6], ids=["whole range", "clipped"])
def test_the_compensator_reports_the_true_error_and_lowers_it(share):
    x = normal(0, 2, 400, 150) @ normal(1, 2, 150, 150) + normal(2, 2, 400, 1, scale=30)
    covariance, rows = (x.mT @ x / 400).astype(np.float64), normal(3, 2, 5, 150)
    scales = share * np.abs(rows).max(axis=2, keepdims=True) / 7
    latent, errors = Compensator(covariance).round(rows, scales, (-7, 7))
    misses = (np.rint(each / scales).clip(-7, 7) * scales - rows for each in (latent, rows))
    compensated, nearest = (np.einsum("goi,gij,goj->go", miss, covariance, miss) for miss in misses)
    np.testing.assert_allclose(errors, compensated, rtol=1e-3)
    assert compensated.sum() < nearest.sum() / 3


def input_range(x, **options):
    model = parse(
        "g (float[N, 500] x) => (float[N, 2] y) { y = MatMul (x, w) }", w=np.sign(normal(0, 500, 2))
    )
    graph = quantize.create_training_graph(model, activation_bits=8)
    variables = Session(quantize.calibrate(graph, {"x": x}, **options)).variables
    return float(variables["x/act_quant/min"]), float(variables["x/act_quant/max"])


def test_each_calibrator_keeps_its_promise():
    x = np.random.default_rng(0).laplace(size=(1000, 500)).astype(np.float32)
    x[0, 0] = 60
    batches = x.reshape(-1, 8 * 500)
    assert input_range(x, calibrator="minmax") == (x.min(), 60)
    assert input_range(x, calibrator="ema") == pytest.approx(
        (batches.min(1).mean(), batches.max(1).mean()), rel=0.02
    )
    assert input_range(x, calibrator="percentile") == pytest.approx(
        np.percentile(x, [0.001, 99.999]), abs=0.3
    )
    assert 4 < input_range(x, calibrator="entropy")[1] < 20

    def error(low, high):
        step = (high - low) / 255
        return np.mean((np.rint(x.clip(low, high) / step) * step - x) ** 2)

    best = min(error(low, high) for low in np.linspace(-14, -6, 5) for high in np.linspace(10, 60, 11))
    assert error(*input_range(x, calibrator="mse")) < 1.05 * best


def test_a_clip_before_a_sum_keeps_its_channels():
    model = layer_pair("Clip (a, zero, two)", 300, residual=True)
    data = {"x": 3 * normal(4, 64, 3, 6, 6)}
    assert quality(model, data, data)[0] > quality(model, data, data, calibrator="minmax")[0] - 1


@pytest.mark.parametrize("stage", [lambda graph: graph, quantize.create_eval_graph])
def test_calibrating_again_loses_nothing(stage):
    data, fresh = images(64), images(64, seed=1)
    once = quantize.calibrate(quantize.create_training_graph(small_cnn(), weight_bits=4), data)
    twice = quantize.calibrate(stage(once), data)
    first, second = (
        sqnr_db(run_plain(small_cnn(), fresh)[0], run_plain(quantize.export(g), fresh)[0])
        for g in (once, twice)
    )
    assert second > first - 2
    with pytest.raises(quantize.QuantizeError, match="start from the prepared graph"):
        quantize.calibrate(stage(once), data, reconstruct=True)


def test_a_fixed_range_that_is_too_coarse_is_widened():
    model = parse(
        "g (float[N, 600] x) => (float[N, 8] y) { p = Softmax (x) y = Gemm (p, w, b) }",
        w=normal(0, 600, 8),
        b=np.zeros(8),
    )
    data = {"x": normal(1, 32, 600, scale=0.5)}
    assert quality(model, data, data)[0] > 25


@pytest.mark.covering
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("calibrator", ["minmax", "ema", "percentile", "mse", "entropy"])
def test_every_calibrator_gives_a_usable_model(calibrator, symmetric):
    assert (
        quality(small_cnn(), images(128), images(64, seed=1), calibrator=calibrator, symmetric=symmetric)[0]
        > 20
    )


def test_a_range_stops_where_a_relu_hides_the_rest():
    model = parse(
        """g (float[N, 2, 4, 4] x) => (float[N, 2, 4, 4] y) {
            a = Conv (x, w) b = Conv (x, v) s = Add (a, b) y = Relu (s)
        }""",
        w=-20 * np.eye(2).reshape(2, 2, 1, 1),
        v=np.eye(2).reshape(2, 2, 1, 1),
    )
    x = np.random.default_rng(0).uniform(-0.1, 1, (256, 2, 4, 4)).astype(np.float32)
    plain, default = (quality(model, {"x": x}, {"x": x}, calibrator=each)[1] for each in ("minmax", "auto"))
    for exported, width in ((plain, 22), (default, 3)):
        (rounding,) = (node for node in as_proto(exported).graph.node if node.input[0] == "a")
        assert initializers(exported)[rounding.input[1]] == pytest.approx(width / 255, rel=0.01)


def test_the_default_leaves_room_for_what_few_samples_did_not_show():
    x = np.random.default_rng(0).laplace(size=(1024, 500)).astype(np.float32)
    assert x[:32].max() < input_range(x[:32])[1] < 1.5 * x.max()
    seen = np.delete(x, hold_out(len(x), held_out_count(len(x), for_a_gate=False), seed=0), axis=0)
    assert input_range(x) == (seen.min(), seen.max())
    assert input_range(x[:32].clip(-1, 1)) == pytest.approx((-1, 1))


@pytest.mark.parametrize("options", [{}, {"block_size": 16}], ids=str)
def test_reconstruction_uses_every_level_and_beats_the_nearest(options):
    model = parse("g (float[N, 64] x) => (float[N, 24] y) { y = MatMul (x, w) }", w=normal(0, 64, 24))
    train, test = ({"x": normal(seed, 256, 64) @ normal(3, 64, 64) ** 3} for seed in (1, 2))
    nearest, rebuilt = (
        quantize.quantize_model(model, train, weight_bits=4, **options, **method)
        for method in ({"calibrator": "mse"}, {"reconstruct": True})
    )
    (wanted,), (before,), (after,) = (
        run_plain(each, test, optimize=False) for each in (model, nearest, rebuilt)
    )
    assert sqnr_db(wanted, after) > sqnr_db(wanted, before) + 2
    (levels,) = (x.astype(int) for x in initializers(rebuilt).values() if x.shape == (64, 24))
    assert (levels.min(), levels.max()) == (-8, 7)


def test_a_feature_map_loses_its_rarest_peaks_but_not_its_usual_ones():
    model = parse(
        "g (float[N, 4, 64, 64] x) => (float[N, 2, 64, 64] y) { y = Conv (x, w) }", w=normal(0, 2, 4, 1, 1)
    )
    x = np.random.default_rng(0).uniform(0, 1, (100, 4, 64, 64)).astype(np.float32)
    x[:, 0, 0, 0] = 3
    x[::25, 0, 0, 0] = 4
    graph = quantize.calibrate(quantize.create_training_graph(model, activation_bits=8), {"x": x})
    assert 3 <= Session(graph).variables["x/act_quant/max"] < 3.7
