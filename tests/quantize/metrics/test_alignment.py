"""Models whose outputs cannot be compared element by element as they are."""

import numpy as np
import onnx
import pytest

import quantize
from quantize.metrics.alignment import Alignment
from quantize.runtime.backend import Backend
from rewrites.loading import load_model
from tests.support import as_proto, count_ops, normal, parse, plain_session, run_plain, sqnr_db

WEIGHTS = {
    "w": normal(0, 12, 32, scale=0.3),
    "v": normal(1, 32, 16, scale=0.25),
    "u": normal(2, 16, 8, scale=0.3),
}
STEM = "a = MatMul (x, w) h = Relu (a) s = MatMul (h, v)"


def data(count=64, seed=0):
    return {"x": normal(seed, count, 12)}


def best_rows():
    return parse(
        f"""g (float[N, 12] x) => (float[N, 4] y, int64[N, 4] i) {{
            {STEM} top, i = TopK (s, k) b = MatMul (h, boxes) y = GatherElements <axis = 1> (b, i)
        }}""",
        **WEIGHTS,
        boxes=normal(3, 32, 16),
        k=[4],
    )


def suppressed_boxes():
    return parse(
        f"""g (float[1, 12] x) => (float[found, 4] y) {{
            {STEM} p = Sigmoid (s) scores = Unsqueeze (p, first) b = MatMul (h, corners) boxes = Reshape (b, shape)
            kept = NonMaxSuppression (boxes, scores, most, overlap, least)
            i = Gather <axis = 1> (kept, two) all = Squeeze (boxes, first) y = Gather (all, i)
        }}""",
        **WEIGHTS,
        **{"corners": normal(3, 32, 64), "shape": [1, 16, 4], "first": [0], "two": 2},
        **{"most": [16], "overlap": [0.3], "least": [0.5]},
    )


def predicted_length():
    return parse(
        f"""g (float[1, 12] x) => (float[1, time, 8] y) {{
            {STEM} e = Softplus (s) whole = Ceil (e) count = ReduceSum <keepdims = 0> (whole)
            n = Cast <to = 7> (count) rows = Unsqueeze (n, first) shape = Concat <axis = 0> (rows, width)
            frames = Expand (s, shape) noise = RandomNormalLike (frames) z = Add (frames, noise)
            sound = MatMul (z, u) y = Unsqueeze (sound, first)
        }}""",
        **WEIGHTS,
        first=[0],
        width=[16],
    )


def length_inside_a_loop():
    return parse(
        f"""g (float[1, 12] x) => (float[2, time, 8] y) {{
            {STEM} e = Softplus (s) whole = Ceil (e) count = ReduceSum <keepdims = 0> (whole) n = Cast <to = 7> (count)
            all = Loop (twice, yes) <body = b (int64 i, bool c) => (bool next, float[time, 16] frames) {{
                next = Identity (c) rows = Unsqueeze (n, first) shape = Concat <axis = 0> (rows, width)
                frames = Expand (s, shape)
            }}>
            y = MatMul (all, u)
        }}""",
        **WEIGHTS,
        **{"first": [0], "width": [16], "twice": 2, "yes": np.True_},
    )


def halting_loop():
    return parse(
        f"""g (float[1, 12] x) => (float[steps, 1, 8] y) {{
            {STEM}
            total, all = Loop (most, yes, zero)
            <body = b (int64 i, bool c, float t) => (bool go, float sum, float[1, 16] r) {{
                p = Sigmoid (s) gain = ReduceMean <keepdims = 0> (p) sum = Add (t, gain) go = Less (sum, enough)
                r = Mul (s, sum)
            }}>
            y = MatMul (all, u)
        }}""",
        **WEIGHTS,
        **{"most": 500, "yes": np.True_, "zero": 0.0, "enough": 20.0},
    )


def with_noise(noise):
    text = f"g (float[N, 12] x) => (float[N, 8] y) {{ {STEM} {noise} z = Add (s, n) y = MatMul (z, u) }}"
    return parse(text, **WEIGHTS, yes=np.True_, ratio=0.25)


def assert_same_interface(export, model):
    ours, theirs = as_proto(export).graph, model.graph
    assert (list(ours.input), list(ours.output)) == (list(theirs.input), list(theirs.output))


@pytest.mark.parametrize(
    ("make", "selection", "cause", "kind"),
    [
        (best_rows, "i", "i/input_0", "values"),
        (suppressed_boxes, "kept", "kept/input_1", "values"),
        (predicted_length, "whole", "whole/input_0", "lengths"),
        (length_inside_a_loop, "whole", "whole/input_0", "lengths"),
    ],
)
def test_both_sides_of_a_selection_are_measured_and_the_export_selects_for_itself(
    make, selection, cause, kind
):
    model = make()
    export = quantize.quantize_model(model, data(), threads=1)
    assert_same_interface(export, model)
    assert all(
        count_ops(export)[name] == count_ops(model)[name]
        for name in ("TopK", "NonMaxSuppression", "Ceil", "RandomNormalLike")
    )
    report = quantize.compare(model, export, data(24, seed=1), threads=1, layer_samples=4)
    assert (report.selections, report.errors[cause].kind, report.agreement) == ([selection], kind, None)
    assert 25 < min(report.sqnr_db["y"], report.sqnr_db[cause]) < 60
    assert report.verdict == "close"
    assert sum(layer.damage_share or 0 for layer in report.layers) == pytest.approx(1)


def test_a_loop_that_layers_end_is_measured_on_the_float_models_steps_and_the_export_ends_itself():
    model, fresh = halting_loop(), data(24, seed=1)
    export = quantize.quantize_model(model, data(), weight_bits=4, steps=2, batch_size=4, threads=1)
    assert_same_interface(export, model)
    wanted, got = (
        np.array([len(session.run(None, {"x": row[None]})[0]) for row in fresh["x"]])
        for session in map(plain_session, (model, export))
    )
    assert 0 < np.abs(wanted - got).max() < 5 < np.ptp(got)
    report = quantize.compare(model, export, fresh, threads=1, layer_samples=4)
    assert report.selections == ["total/steps"]
    assert 10 < report.sqnr_db["y"] < 40


def test_a_node_without_inputs_leaves_the_figures_by_layer():
    model = with_noise(
        "e = SequenceEmpty () one = SequenceInsert (e, s) n = ConcatFromSequence <axis = 0> (one)"
    )
    report = quantize.compare(
        model, quantize.quantize_model(model, data(), threads=1), data(seed=1), threads=1
    )
    assert sum(layer.damage_share or 0 for layer in report.layers) == pytest.approx(1)


def test_a_layer_that_only_decides_the_selection_cannot_hide_its_error():
    other = best_rows()
    scores = next(each for each in other.graph.initializer if each.name == "v")
    scores.CopyFrom(onnx.numpy_helper.from_array(normal(9, 32, 16, scale=0.25), "v"))
    report = quantize.compare(best_rows(), other, data(), threads=1, layer_samples=0)
    assert report.errors["y"].error == 0
    assert report.verdict == "far"


@pytest.mark.parametrize("make", [suppressed_boxes, predicted_length])
def test_training_reaches_every_layer_around_a_selection(make, tmp_path):
    graph = quantize.calibrate(quantize.create_training_graph(make(), weight_bits=3), data(), threads=1)
    options = quantize.TrainOptions(steps=6, batch_size=4)
    trainer = quantize.Trainer(graph, data(), options, threads=1)
    assert np.isfinite([trainer.step(data(2, seed=5)).loss, *(each.loss for each in trainer)]).all()
    trained = trainer.to_model(best=False)
    assert [value.name for value in trained.graph.inputs] == ["x"]
    for name in {"w", "v", "u", "corners"}.intersection(graph.graph.initializers):
        before, after = (each.graph.initializers[name].const_value.numpy() for each in (graph, trained))
        assert not np.array_equal(before, after), name


@pytest.mark.parametrize(
    ("noise", "mean", "deviation"),
    [
        ("n = RandomNormalLike <mean = 1.0, scale = 2.0> (s)", 1, 2),
        ("n = RandomUniformLike <low = -1.0, high = 3.0> (s)", 1, 4 / 12**0.5),
        ("n = RandomNormal <shape = [512, 16]> ()", 0, 1),
        ("d = Sub (s, s) p = Add (d, ratio) n = Bernoulli (p)", 0.25, 0.1875**0.5),
        ("d = Sub (s, s) e = Exp (d) n = Dropout (e, ratio, yes)", 1, 3**-0.5),
    ],
)
def test_pinned_noise_is_repeatable_and_has_its_operators_distribution(noise, mean, deviation):
    source = with_noise(noise)
    source.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("n", 1, [None, 16]))
    model = load_model(source)
    alignment = Alignment(model, Backend(1))
    alignment.selections.clear()
    first, again, other = (run_plain(alignment.pinned(model), data(512, seed))[0] for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.06)
    assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.06


def test_noise_does_not_mislead_the_corrections_and_the_export_stays_random():
    model = with_noise("n = RandomNormalLike <seed = 3.0> (s)")
    export = quantize.quantize_model(model, data(128), threads=1)
    assert_same_interface(export, model)
    assert sqnr_db(*(run_plain(each, data(seed=1))[0] for each in (model, export))) > 30
    session = plain_session(export)
    assert not np.array_equal(session.run(None, data()), session.run(None, data()))


def test_noise_inside_a_body_is_pinned_and_restored():
    branch = "b () => (float[N, 16] r) { r = RandomNormalLike (s) }"
    model = with_noise(f"c = Not (yes) n = If <then_branch = {branch}, else_branch = {branch}> (c)")
    export = quantize.quantize_model(model, data(), threads=1)
    assert [
        node.op_type for body in export.graph.subgraphs() for node in body if node.op_type != "Identity"
    ] == ["RandomNormalLike"] * 2
    assert quantize.compare(model, export, data(seed=1), threads=1, layer_samples=0).sqnr_db["y"] > 30


def with_map():
    model = parse(f"g (float[N, 12] x) => (float y) {{ {STEM} p = Softmax (s) }}", **WEIGHTS)
    helper = onnx.helper
    model.graph.node.append(
        helper.make_node("ZipMap", ["p"], ["y"], domain="ai.onnx.ml", classlabels_int64s=range(16))
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    entry = helper.make_map_type_proto(onnx.TensorProto.INT64, helper.make_tensor_type_proto(1, None))
    model.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(entry))
    return model


def with_sequence():
    return parse(f"g (float[N, 12] x) => (seq(float) y) {{ {STEM} y = SequenceConstruct (s, h) }}", **WEIGHTS)


@pytest.mark.parametrize(("make", "measured"), [(with_map, ["y[0]"]), (with_sequence, ["y[0]", "y[1]"])])
def test_a_map_or_a_sequence_keeps_its_type_and_its_contents_are_measured(make, measured, tmp_path):
    model = make()
    export = quantize.quantize_model(model, data(), weight_bits=4, steps=2, batch_size=8, threads=1)
    quantize.save(export, path := tmp_path / "small.onnx")
    onnx.checker.check_model(path)
    assert_same_interface(path, model)
    assert model == make()
    report = quantize.compare(model, path, data(seed=1), threads=1, layer_samples=0)
    assert list(report.errors) == measured
    assert all(10 < decibels < 40 for decibels in report.sqnr_db.values())
