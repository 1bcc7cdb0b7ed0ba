"""Training as a library. Where it can, a test holds a step against a gradient written out by hand."""

import numpy as np
import onnx
import pytest

import quantize
from quantize import QuantizeError, Trainer, TrainOptions
from quantize.training.history import recall_training
from tests.support import as_proto, images, initializers, normal, parse, run_plain, small_cnn, sqnr_db
from tests.training_support import (
    PLAIN_DESCENT,
    W,
    calibrated,
    cross_entropy_gradient,
    linear_graph,
    logged,
    ragged_tokens,
    two_layers,
    vectors,
)

X, LABELS = normal(0, 16, 4), np.arange(16) % 3
LABELLED = {"x": X, "labels": LABELS}


@pytest.fixture(scope="module")
def graph():
    return calibrated(two_layers(), vectors(100))


def first_gradient(graph, data, **options):
    options = TrainOptions(1, len(data["x"]), **PLAIN_DESCENT, **options)
    trainer = Trainer(graph, data, options, threads=1)
    trainer.step()
    return W - initializers(trainer.to_model(best=False))["w"]


def test_steps_one_by_one_give_what_train_gives_whatever_is_asked_in_between(graph):
    trainer = Trainer(graph, vectors(100), TrainOptions(12, 16, validate_every=5))
    for result in trainer:
        assert trainer.validate() == (result.validation_loss or trainer.validate())
        assert (result.validation_loss is not None) == (result.step in (5, 10, 12))
        trainer.to_model()
    whole = quantize.train(graph, vectors(100), 12, batch_size=16, validate_every=5)
    assert as_proto(trainer.to_model()) == as_proto(whole) != as_proto(graph)
    with pytest.raises(QuantizeError, match="ended at step 12"):
        trainer.step()


def test_a_caller_may_pass_batches_of_any_size():
    options = TrainOptions(3, 8, "cross-entropy", **PLAIN_DESCENT)
    trainer, w, velocity = Trainer(linear_graph(), LABELLED, options), W, 0
    for rows in (slice(8), slice(3), slice(3, 16)):
        trainer.step({"x": X[rows], "labels": LABELS[rows]})
        velocity = 0.9 * velocity + cross_entropy_gradient(X[rows], LABELS[rows], w)
        w = w - velocity
    np.testing.assert_allclose(initializers(trainer.to_model(best=False))["w"], w, atol=1e-5)


def test_a_bad_batch_is_refused_and_training_goes_on():
    trainer = Trainer(linear_graph(), LABELLED, TrainOptions(1, 8))
    for batch, cause in (({"x": X}, "have no labels"), ({"x": X, "labels": LABELS + 1}, "classes 0 to 2")):
        with pytest.raises(QuantizeError, match=cause):
            trainer.step(batch)
    assert trainer.step(LABELLED).step == 1


@pytest.mark.parametrize("micro_batch_size", [4, 5])
def test_accumulated_gradients_are_the_whole_batchs_even_if_labels_are_missing(micro_batch_size):
    data, graph = ragged_tokens(), linear_graph("float[N, T, 4] x", "float[N, T, 3] y")
    got = first_gradient(graph, data, loss="cross-entropy", micro_batch_size=micro_batch_size)
    np.testing.assert_allclose(got, cross_entropy_gradient(data["x"], data["labels"]), atol=1e-6)


def test_padding_counts_for_nothing_in_accumulated_gradients():
    data, other = ragged_tokens(), normal(5, 4, 3)
    real = data["labels"] >= 0
    inputs = "float[N, T, 4] x, int64[N, T] attention_mask"
    teacher = parse(f"g ({inputs}) => (float[N, T, 3] y) {{ y = MatMul (x, w) }}", w=other)
    graph, x = linear_graph(inputs, "float[N, T, 3] y"), data["x"][real]
    got = first_gradient(
        graph, {"x": data["x"], "attention_mask": real * 1}, teacher=teacher, micro_batch_size=5
    )
    # Each channel counts relative to its variance, which is estimated sample by sample.
    slope = 2 * x.T @ x @ (W - other) / (3 * len(x))
    variances = (slope / got).mean(axis=0)
    np.testing.assert_allclose(got, slope / variances, atol=1e-5)
    np.testing.assert_allclose(variances, (x @ other).var(axis=0), rtol=0.2)


def test_a_delay_counts_steps_and_not_parts():
    graph = linear_graph(quant_delay=3)
    trainer = Trainer(graph, LABELLED, TrainOptions(3, 16, "distill", learning_rate=0, micro_batch_size=4))
    # In float32, the divergence of equal predictions is some 1e-8.
    assert [result.loss > 5e-7 for result in trainer] == [False, False, True]


@pytest.mark.parametrize(("limit", "micro_batch_size"), [(0.01, None), (0.01, 4), (100, None)])
def test_clipping_shortens_only_a_gradient_that_is_too_long(limit, micro_batch_size):
    options = {"max_gradient_norm": limit, "micro_batch_size": micro_batch_size}
    got, slope = (
        first_gradient(linear_graph(), LABELLED, loss="cross-entropy", **options),
        cross_entropy_gradient(X, LABELS),
    )
    np.testing.assert_allclose(got, slope * min(limit / np.linalg.norm(slope), 1), atol=1e-6)


def changed_by(graph, data, **options):
    trainer = Trainer(graph, data, TrainOptions(1, 16, **options))
    trainer.step()
    before, after = initializers(graph), initializers(trainer.to_model(best=False))
    return {name for name in before if not np.array_equal(before[name], after[name])}


@pytest.mark.parametrize(("pattern", "frozen"), [("fir*", "wb"), ("c", "c"), ("v", "vc")])
def test_frozen_layers_keep_their_parameters_and_ranges(graph, pattern, frozen):
    changed = changed_by(graph, vectors(32), freeze=[pattern])
    assert changed & set("wbvc") == set("wbvc") - set(frozen)
    for weight in "wv":
        assert any(name.startswith(f"{weight}/") for name in changed) == (weight not in frozen)


def test_freeze_and_skip_pick_the_same_nodes():
    text = (
        'g (float[N, 12] x) => (float[N, 6] y) { ["MatMul"] m = MatMul (x, w) ["other"] y = MatMul (m, v) }'
    )
    model = parse(text, w=normal(0, 12, 9), v=normal(2, 9, 6))
    assert changed_by(calibrated(model, vectors(32)), vectors(32), freeze="MatMul") & {"w", "v"} == {"v"}
    quantized = quantize.collections(quantize.create_training_graph(model, skip=["MatMul"]))["variables"]
    assert {name.split("/")[0] for name in quantized} & {"w", "v"} == {"v"}


def test_a_frozen_matmul_takes_its_bias_along():
    text = """g (float[N, T, 12] x) => (float[N, T, 6] y) {
        t = Transpose (w) ["layer"] m = MatMul (x, t) a = Add (m, b) r = Relu (a) y = MatMul (r, v)
    }"""
    model, data = (
        parse(text, w=normal(0, 9, 12), b=normal(1, 9), v=normal(2, 9, 6)),
        {"x": normal(3, 16, 2, 12)},
    )
    graph = calibrated(model, data)
    parameters = set(quantize.collections(graph)["trainable_variables"])
    assert len(parameters) == 3
    assert changed_by(graph, data, freeze="layer") & parameters == {"v"}


def test_patience_ends_training_that_only_harms(graph, tmp_path):
    options = {"learning_rate": 1.0, "validate_every": 2, "patience": 3, "log": tmp_path / "log"}
    trained = quantize.train(graph, vectors(100), 1000, schedule="constant", **options)
    assert [step for step, _, validation in logged(tmp_path / "log") if validation] == [0, 2, 4, 6]
    assert len(logged(tmp_path / "log")) == 7
    np.testing.assert_equal(initializers(trained), initializers(graph))


def test_the_validation_loss_uses_the_teachers_outputs_on_the_validation_data(graph):
    validation = vectors(100, seed=5)
    trainer = Trainer(graph, vectors(100), TrainOptions(10, 50, validation_data=validation))
    for _ in trainer:
        pass
    # Its cache would give the outputs for the training samples with the same indices.
    fresh = Trainer(
        trainer.to_model(best=False), vectors(100), TrainOptions(1, 50, validation_data=validation)
    )
    assert trainer.validate() == pytest.approx(fresh.validate(), rel=1e-4)


def test_callbacks_see_what_the_log_gets_and_one_may_stop(graph, tmp_path):
    seen = []
    callbacks = [lambda result: result.step == 27, lambda result: seen.append(result) or 1]
    trained = quantize.train(
        graph, vectors(100), 50, validate_every=50, callbacks=callbacks, log=tmp_path / "log"
    )
    assert [(each.step, each.loss, each.validation_loss) for each in seen] == logged(tmp_path / "log")[1:]
    assert len(seen) == 27
    assert not np.array_equal(initializers(trained)["w"], initializers(graph)["w"])


def loss_graph(inputs, body, opset=17, output="float loss"):
    return parse(f"g ({inputs}) => ({output}) {{ {body} }}", opset)


@pytest.mark.parametrize("opset", [11, 21])
def test_a_loss_graph_reads_outputs_teacher_outputs_and_inputs(opset):
    other = normal(5, 4, 3)
    teacher = parse("g (float[N, 4] x) => (float[N, 3] y) { y = MatMul (x, w) }", w=other)
    body = 'd = Sub (y, "teacher/y") e = Abs (d) size = ReduceMax <keepdims = 0> (x) loss = Mul (e, size)'
    loss = loss_graph(
        'float[2, 3] y, float[2, 3] "teacher/y", float[2, 4] x', body, opset, "float[2, 3] loss"
    )
    got = first_gradient(linear_graph(), {"x": X}, loss_graph=loss, teacher=teacher)
    np.testing.assert_allclose(got, X.max() * X.T @ np.sign(X @ (W - other)) / 48, atol=1e-6)


def test_a_loss_graph_reads_labels_of_any_kind():
    loss = loss_graph("float[N, 3] y, int64[N] labels", "loss = SoftmaxCrossEntropyLoss (y, labels)")
    got = first_gradient(linear_graph(), LABELLED, loss_graph=loss, micro_batch_size=6)
    np.testing.assert_allclose(got, cross_entropy_gradient(X, LABELS), atol=1e-6)

    wanted = normal(7, 16, 3, scale=5)
    loss = loss_graph(
        "float[N, 3] y, float[N, 3] labels", "d = Sub (y, labels) loss = Mul (d, d)", 17, "float[N, 3] loss"
    )
    got = first_gradient(linear_graph(), {"x": X, "labels": wanted}, loss_graph=loss)
    np.testing.assert_allclose(got, 2 * X.T @ (X @ W - wanted) / 48, atol=1e-5)


@pytest.mark.parametrize("ending", [(), ("y = ArgMax <axis = 1, keepdims = 0> (z)", "int64[N] y")])
def test_a_teacher_brings_back_what_a_graph_with_frozen_quantizers_has_lost(ending):
    """Its own float weights are the rounded ones, as in a QDQ file, so it has nothing to learn from them."""
    rough = two_layers(*ending)
    for tensor in rough.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.round(array * 3) / 3, tensor.name))
    graph = quantize.create_training_graph(rough)
    graph = quantize.create_eval_graph(quantize.calibrate(graph, vectors(200), calibrator="minmax"))
    taught = initializers(quantize.train(graph, vectors(200), 60, teacher=two_layers(*ending)))
    (x,) = vectors(200, seed=1).values()
    before, after = (
        sqnr_db(run_plain(two_layers(), {"x": x})[0], np.maximum(x @ p["w"] + p["b"], 0) @ p["v"] + p["c"])
        for p in (initializers(graph), taught)
    )
    assert after > before + 3


def teacher_of(signature, body="y = MatMul (x, w)", width=3):
    return parse(f"g {signature} {{ {body} }}", w=normal(0, 4, width))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"teacher": teacher_of("(float[N, 4] x) => (float[N, 3] z)", "z = MatMul (x, w)")}, "outputs .'z'."),
        ({"teacher": teacher_of("(float[N, 4] u) => (float[N, 3] y)", "y = MatMul (u, w)")}, "inputs .'u'."),
        (
            {"teacher": teacher_of("(float[N, 4] x) => (float[N, 5] y)", width=5)},
            "'y' is float .N,5. in the teacher",
        ),
        ({"teacher": teacher_of("(float[N, 4] x) => (float[N, K] y)", width=1)}, "'y' has the shape .3, 1."),
        ({"teacher": teacher_of("(float[1, 4] x) => (float[1, 3] y)")}, "the teacher fails on the data"),
        ({"teacher": "missing.onnx"}, "cannot read the model"),
        ({"teacher": two_layers(), "loss": "cross-entropy"}, "no use for a teacher"),
        ({"loss_graph": loss_graph("float[N, 3] yy", "loss = ReduceSum (yy)")}, "did you mean 'y'"),
        ({"loss_graph": loss_graph("float[N, 4] x", "loss = ReduceSum (x)")}, "reads no output"),
        (
            {"loss_graph": loss_graph("float[N, 3] y", "loss = Size (y)", 17, "int64 loss")},
            "one output, a float",
        ),
        (
            {"loss_graph": loss_graph("float[N, 3] y, float[N, 3] x", "loss = Sub (y, x)")},
            "does not fit|fails on",
        ),
        ({"loss_graph": two_layers(), "loss": "both"}, "only one of them"),
        ({"freeze": ["ww"]}, "did you mean 'w'"),
        ({"freeze": [3]}, "list of patterns"),
        ({"validation_data": {"x": X}}, "needs labels in the validation data"),
        ({"max_gradient_norm": 0}, "positive number"),
        ({"patience": 0}, "at least 1"),
        ({"callbacks": print}, "list of functions"),
        ({"checkpoint": 5}, "path of a file"),
        ({"communicator": 2}, "MPI.COMM_WORLD"),
    ],
)
def test_bad_options_are_refused_before_calibration(options, cause, monkeypatch):
    monkeypatch.setattr(quantize.pipeline.job, "calibrate_in_place", None)
    with pytest.raises(QuantizeError, match=cause):
        quantize.train(linear_graph(), LABELLED, 1, **options)


def test_freezing_everything_is_refused_before_calibration(monkeypatch):
    monkeypatch.setattr(quantize.pipeline.job, "calibrate_in_place", None)
    with pytest.raises(QuantizeError, match="nothing can be trained"):
        quantize.train(linear_graph(), LABELLED, 1, freeze=["*"])


def test_a_step_that_failed_leaves_no_state_to_hand_out(graph):
    trainer = Trainer(graph, vectors(32), TrainOptions(20, learning_rate=1e30))
    with pytest.raises(QuantizeError, match="diverged"):
        list(trainer)
    with pytest.raises(QuantizeError, match="failed halfway"):
        trainer.to_model(best=False)


def test_the_export_keeps_the_validated_losses():
    graph = quantize.create_training_graph(small_cnn(), weight_bits=4)
    results = []
    options = {"steps": 4, "validate_every": 2}
    trained = quantize.train(graph, images(32), callbacks=[results.append], **options)
    trainer = quantize.Trainer(graph, images(32), quantize.TrainOptions(**options))
    list(trainer)
    for model in (trained, trainer.to_model()):
        losses = recall_training(quantize.export(model)).losses
        assert list(losses) == [0, 2, 4]
        assert losses[4] == results[-1].validation_loss


@pytest.mark.parametrize("batch", [(X, LABELS), [X, LABELS], ({"x": X}, LABELS), [(X, LABELS)]], ids=range(4))
def test_a_step_takes_what_a_data_loader_yields(batch):
    options = TrainOptions(np.int64(1), learning_rate=np.float64(0.1), seed=np.int32(1))
    one, other = (Trainer(linear_graph(), LABELLED, options, threads=1) for _ in range(2))
    assert one.step(batch).loss == other.step(LABELLED).loss


def test_a_batch_that_fails_by_itself_is_not_taken_for_divergence():
    """Its NaN arises inside the model, so the quantizer says what it would say of a diverged run."""
    text = "g (float[N, 12] x) => (float[N, 6] y) { r = Sqrt (x) y = MatMul (r, w) }"
    data = {"x": np.abs(vectors(16)["x"])}
    graph = quantize.calibrate(quantize.create_training_graph(parse(text, w=normal(0, 12, 6))), data)
    trainer = Trainer(graph, data, TrainOptions(3, 16))
    with pytest.raises(QuantizeError, match="not finite") as failure:
        trainer.step({"x": -data["x"]})
    assert "diverged" not in str(failure.value)
