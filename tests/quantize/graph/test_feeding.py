import numpy as np
import onnx
import onnx_ir as ir
import pytest
from numpy.testing import assert_array_equal

import quantize
from quantize.data import DataOptions, batch_axis
from quantize.graph.feeding import samples_for
from rewrites.errors import QuantizeError
from tests.selection import full_only
from tests.support import normal, parse, run_plain

W = normal(1, 8, 8, scale=0.4)
GRAPH_NETWORK = parse(
    """g (float[nodes, 8] x, int64[2, edges] edge_index) => (float[nodes, 8] y) {
        sources = Gather (edge_index, zero)
        targets = Gather (edge_index, one)
        messages = Gather (x, sources)
        column = Unsqueeze (targets, last)
        summed = ScatterND <reduction = "add"> (x, column, messages)
        y = MatMul (summed, w)
    }""",
    zero=0,
    one=1,
    last=[1],
    w=W,
)
PICTURE = parse(
    """g (float[3, H, W] x) => (float[8] y) {
        batch = Unsqueeze (x, first)
        maps = Conv (batch, w)
        y = ReduceMean <axes = [0, 2, 3], keepdims = 0> (maps)
    }""",
    first=[0],
    w=normal(2, 8, 3, 1, 1),
)
MASKED = """g (float[N, 8] x, float[N, 8] mask) => (float[N, 8] y) {{
    scores = MatMul (x, w)
    masked = Add (scores, mask)
    p = {} (masked)
    y = MatMul (p, v)
}}"""


def over_time(dims, mixing="h = CumSum (x, zero)", ending="y = MatMul (h, w)"):
    return parse(f"g (float[{dims}] x) => (float[] y) {{ {mixing} \n {ending} }}", zero=0, w=W)


def batches(model, data):
    samples = samples_for(ir.from_proto(model), data, DataOptions(), 1)
    return list(samples.batches(range(len(samples)), 64))


def assert_fed_as_given(model, data, feeds):
    found = batches(model, data)
    assert [batch.count for batch in found] == [1] * len(feeds)
    for batch, feed in zip(found, feeds, strict=True):
        assert batch.shared == batch.inputs.keys() == feed.keys()
        for name, array in feed.items():
            assert_array_equal(batch.inputs[name], array, strict=True)


def graphs(*sizes):
    rng = np.random.default_rng(0)
    return [
        {"x": normal(seed, nodes, 8), "edge_index": rng.integers(0, nodes, (2, 2 * nodes))}
        for seed, nodes in enumerate(sizes)
    ]


def stacked(feeds):
    return {name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]}


@pytest.mark.parametrize(
    ("model", "feeds"),
    [
        (GRAPH_NETWORK, graphs(5, 7, 5)),
        (PICTURE, [{"x": normal(seed, 3, 4, 4 + seed)} for seed in range(3)]),
        (over_time("T, 8"), [{"x": normal(steps, steps, 8)} for steps in (1, 6, 4)]),
        (over_time("T, N, 8"), [{"x": normal(steps, steps, 2, 8)} for steps in (5, 6)]),
        (over_time("5, 1, 8"), [{"x": normal(seed, 5, 1, 8)} for seed in range(2)]),
        (
            over_time("T, 8", "h = MatMul (x, w)", "y = ReduceMean <axes = [0]> (h)"),
            [{"x": normal(seed, 5, 8)} for seed in range(2)],
        ),
    ],
)
def test_each_feed_or_file_is_one_run(model, feeds, tmp_path):
    for number, feed in enumerate(feeds):
        np.savez(tmp_path / f"{number}.npz", **feed)
    assert_fed_as_given(model, iter(feeds), feeds)
    assert_fed_as_given(model, tmp_path, feeds)


def test_one_more_axis_counts_runs_and_a_value_given_once_serves_all():
    feeds = graphs(5, 5, 5)
    assert_fed_as_given(GRAPH_NETWORK, stacked(feeds), feeds)
    once = {"edge_index": feeds[0]["edge_index"]}
    assert_fed_as_given(GRAPH_NETWORK, stacked(feeds) | once, [feed | once for feed in feeds])


def test_a_state_with_one_layer_does_not_make_time_a_batch():
    model = parse(
        """g (float[T, N, 8] x, float[1, N, 8] h) => (float[T, 1, N, 8] y) {
            y = RNN <hidden_size = 8> (x, w, w, , , h)
        }""",
        w=W[None],
    )
    feeds = [{"x": normal(seed, 5, 2, 8), "h": normal(9, 1, 2, 8)} for seed in range(2)]
    assert_fed_as_given(model, feeds, feeds)


def test_concatenated_runs_are_refused_or_named(caplog, monkeypatch):
    with pytest.raises(QuantizeError, match=r"no batch axis.*np\.stack"):
        batches(PICTURE, normal(0, 12, 4, 4))
    x = normal(0, 12, 8)
    assert_fed_as_given(over_time("T, 8"), x, [{"x": x}])
    assert "one run and no batch" in caplog.text
    monkeypatch.setattr(batch_axis, "_LARGEST_RUN_BYTES", 100)
    with pytest.raises(QuantizeError, match="one run and no batch"):
        batches(over_time("T, 8"), x)


@pytest.mark.parametrize(
    "model",
    [
        over_time("N, 8", "h = Relu (x)"),
        over_time("N, 8", "t = Transpose (x)", "y = MatMul (w, t)"),
        over_time("N, 8", "noise = RandomNormalLike (x) \n h = Add (x, noise)"),
        over_time("N, 8", "h = MatMul (x, w)", "y = ReduceMean (h)"),
        over_time("batch_size, 8"),
    ],
)
def test_real_batches_are_still_split_and_joined(model):
    (batch,) = batches(model, normal(0, 12, 8))
    assert (batch.count, batch.shared) == (12, set())


def test_a_free_batch_that_only_runs_with_one_row():
    model = parse(
        "g (float[N, 8] x) => (float[1, 8] y) { h = Reshape (x, one) \n y = MatMul (h, w) }", one=[1, 8], w=W
    )
    assert [batch.count for batch in batches(model, normal(0, 3, 8))] == [1, 1, 1]


@pytest.mark.parametrize(("x", "gain"), [("N", "8"), ("batch", "channels"), ("8", "8"), ("1", "1, 8")])
def test_a_value_that_all_samples_share(x, gain):
    model = parse(
        f"g (float[{x}, 8] x, float[{gain}] gain) => (float[] y) {{ h = Mul (x, gain) \n y = MatMul (h, w) }}",
        w=W,
    )
    data = {"x": normal(0, 16, 8), "gain": W[:1] if x == "1" else W[0]}
    found = batches(model, data)
    assert_array_equal(np.concatenate([batch.inputs["x"] for batch in found]), data["x"])
    assert_array_equal(found[-1].inputs["gain"], data["gain"], strict=True)


def test_minus_infinity_is_accepted_where_it_vanishes():
    mask = np.where(np.eye(8), -np.inf, 0)
    model = parse(MASKED.format("Softmax"), w=W, v=W)
    assert_array_equal(batches(model, {"x": W, "mask": mask})[0].inputs["mask"], mask)
    for refusing, data, message in [
        (parse(MASKED.format("Identity"), w=W, v=W), {"x": W, "mask": mask}, "'mask'.*-inf.*no layer"),
        (model, {"x": mask, "mask": W}, "'x'.*-inf"),
        (model, {"x": W, "mask": -mask}, "holds inf"),
        (model, {"x": W, "mask": mask + np.nan}, "NaN"),
    ]:
        with pytest.raises(QuantizeError, match=message):
            batches(refusing, data)


def test_an_input_with_a_default_is_fed_if_the_data_has_it():
    model = parse(
        "g (float[N, 8] x, float[8] gain) => (float[] y) { h = Mul (x, gain) \n y = MatMul (h, w) }",
        w=W,
        gain=W[0],
    )
    assert list(batches(model, W)[0].inputs) == ["x"]
    assert_array_equal(batches(model, {"other": W, "gain": W[1]})[0].inputs["gain"], W[1])
    for data in ([{"x": W}, {"x": W, "gain": W[1]}], [{"x": W, "gain": W[1]}, {"x": W}]):
        with pytest.raises(QuantizeError, match="array for the input 'gain'"):
            batches(model, data)


def trained_accuracy(model, data, tmp_path):
    """The float model's accuracy, as a comparison with a briefly trained export reports it."""
    onnx.save(model, tmp_path / "float.onnx")
    quantize.save(
        quantize.quantize_model(model, data, steps=2, batch_size=4, threads=1), tmp_path / "int8.onnx"
    )
    report = quantize.compare(tmp_path / "float.onnx", tmp_path / "int8.onnx", data)
    assert report.sqnr_db["y"] > 20
    return report.float_accuracy


def test_graphs_of_unlike_sizes_train_on_the_labels_of_their_nodes(tmp_path):
    data = [feed | {"labels": run_plain(GRAPH_NETWORK, feed)[0].argmax(1)} for feed in graphs(*[5, 6, 7] * 4)]
    data[0]["labels"][-1] = (data[0]["labels"][-1] + 1) % 8
    assert trained_accuracy(GRAPH_NETWORK, data, tmp_path) == 71 / 72


@pytest.mark.full
def test_one_picture_trains_on_its_label(tmp_path):
    x = normal(0, 24, 3, 4, 4) + normal(1, 24, 3, 1, 1)
    labels = [run_plain(PICTURE, {"x": each})[0].argmax() for each in x]
    assert trained_accuracy(PICTURE, {"x": x, "labels": labels}, tmp_path) == 1


@pytest.mark.parametrize(("shift", "accuracy"), [(0, 1), full_only(100, None)])
def test_guessed_labels_measure_accuracy_if_they_fit(tmp_path, caplog, shift, accuracy):
    x = normal(0, 24, 8)
    data = {"x": x, "y": (x @ W).argmax(1) + shift}
    assert trained_accuracy(over_time("N, 8", "h = Identity (x)"), data, tmp_path) == accuracy
    assert "the key 'y'" in caplog.text
