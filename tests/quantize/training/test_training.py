import logging

import numpy as np
import pytest

import quantize
from quantize import QuantizeError, Session
from quantize.data import DataOptions
from quantize.pipeline.job import Job
from quantize.training.options import TrainOptions
from tests.support import as_proto, images, initializers, normal, parse, run_plain, small_cnn, sqnr_db
from tests.training_support import calibrated, divergence_of, two_layers, vectors


def report_of(graph, data, **options):
    return Job(quantize.load(graph), data, DataOptions(), threads=1).train(TrainOptions(**options))


def gain_db(model, before, after, data):
    wanted = run_plain(model, data)[-1]
    earlier, later = (
        sqnr_db(wanted, run_plain(quantize.export(graph), data)[-1]) for graph in (before, after)
    )
    return later - earlier


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_default_learning_rates_improve_the_export_on_new_data(optimizer):
    graph = calibrated(small_cnn(), images(256), activation_bits=5)
    trained = quantize.train(graph, images(256), steps=60, optimizer=optimizer)
    before, after = (
        divergence_of(small_cnn(), quantize.export(each), images(256, seed=7)) for each in (graph, trained)
    )
    assert after < before / 3


@pytest.mark.parametrize("ending", ["Identity", "Softmax", "LogSoftmax", "Sigmoid", "Tanh"])
def test_any_kind_of_output_distills(ending):
    model = two_layers(f"y = {ending} (z)")
    graph = calibrated(model, vectors(256))
    assert gain_db(model, graph, quantize.train(graph, vectors(256), steps=60), vectors(256, seed=1)) > 2


def test_a_model_that_only_returns_an_index_distills_its_scores():
    model = two_layers("y = ArgMax <axis = 1, keepdims = 0> (z)", "int64[N] y")
    report = report_of(calibrated(model, vectors(256)), vectors(256), steps=30)
    assert report.losses[report.best_step] < 0.7 * report.losses[0]


@pytest.mark.covering
@pytest.mark.parametrize("ending", ["Identity", "Softmax"])
@pytest.mark.parametrize("form", ["indices", "one-hot"])
def test_cross_entropy_is_that_of_the_probabilities(ending, form):
    data, classes = vectors(40), np.arange(40) % 6
    graph = calibrated(two_layers(f"y = {ending} (z)"), data)
    labels = classes if form == "indices" else np.eye(6, dtype=np.float32)[classes]
    labelled = data | {"labels": labels}
    report = report_of(graph, labelled, steps=1, loss="cross-entropy", validation_data=labelled)
    y = Session(quantize.create_eval_graph(graph)).run(data)["y"].astype(np.float64)
    probabilities = y if ending == "Softmax" else np.exp(y) / np.exp(y).sum(1, keepdims=True)
    assert report.losses[0] == pytest.approx(-np.log(probabilities[np.arange(40), classes]).mean(), rel=1e-4)


def test_labels_can_teach_what_the_float_model_never_knew():
    data = vectors(400)
    labels = (data["x"][:, 0] > 0).astype(np.int64)
    graph = calibrated(two_layers(), data, weight_bits=8)
    trained = quantize.train(
        graph, data | {"labels": labels}, steps=100, loss="cross-entropy", learning_rate=0.02
    )
    fresh = vectors(200, seed=1)
    assert np.mean(run_plain(quantize.export(trained), fresh)[0].argmax(1) == (fresh["x"][:, 0] > 0)) > 0.95


@pytest.mark.covering
@pytest.mark.parametrize("batch", ["N", 1, 4])
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_updates_follow_the_textbook_whatever_batch_size_the_model_fixes(optimizer, batch):
    """With the quantizers delayed, the gradient of the cross-entropy of a linear layer is known."""
    x, labels, rate = normal(0, 16, 4), np.arange(16) % 3, 0.05
    w = normal(1, 4, 3)
    model = parse(f"g (float[{batch}, 4] x) => (float[{batch}, 3] y) {{ y = MatMul (x, w) }}", w=w)
    graph = quantize.create_training_graph(model, quant_delay=100)
    options = {"loss": "cross-entropy", "optimizer": optimizer, "learning_rate": rate, "schedule": "constant"}
    trainer = quantize.Trainer(graph, {"x": x, "labels": labels}, TrainOptions(3, 16, **options))
    assert len(list(trainer)) == 3
    trained = trainer.to_model(best=False)
    mean = square = 0
    for step in (1, 2, 3):
        scores = np.exp(x @ w)
        slope = x.T @ (scores / scores.sum(1, keepdims=True) - np.eye(3)[labels]) / 16
        if optimizer == "adam":
            mean, square = 0.9 * mean + 0.1 * slope, 0.999 * square + 0.001 * slope**2
            w = w - rate * mean / (1 - 0.9**step) / np.sqrt(square / (1 - 0.999**step))
        else:
            mean = 0.9 * mean + slope
            w = w - rate * mean
    np.testing.assert_allclose(initializers(trained)["w"], w, atol=1e-5)


def test_samples_of_different_shapes_train_together():
    model = parse(
        "g (float[N, 2, H, W] x) => (float[N, 4, H, W] y) { y = Conv <pads = [1, 1, 1, 1]> (x, w) }",
        w=normal(0, 4, 2, 3, 3),
    )
    batches = [{"x": normal(size, 8, 2, 1, 1) + np.zeros((size, size + 1), np.float32)} for size in (4, 5, 6)]
    report = report_of(calibrated(model, batches), iter(batches), steps=30, batch_size=12)
    assert report.losses[report.best_step] < 0.7 * report.losses[0]


def test_padding_counts_for_nothing():
    model = parse(
        "g (float[N, T, 12] x, int64[N, T] attention_mask) => (float[N, T, 6] y) { y = MatMul (x, w) }",
        w=normal(0, 12, 6),
    )
    x, mask = normal(1, 20, 5, 12), np.tile([1, 1, 1, 0, 0], (20, 1))
    graph = calibrated(model, {"x": x, "attention_mask": mask})
    short = report_of(graph, {"x": x[:, :3], "attention_mask": mask[:, :3]}, steps=1)
    padded = report_of(
        graph, {"x": x * np.float32(100 - 99 * mask[..., None]), "attention_mask": mask}, steps=1
    )
    assert padded.losses[0] == pytest.approx(short.losses[0], rel=1e-4)


def test_a_seed_repeats_a_run():
    graph = calibrated(small_cnn(), images(100))
    first, again, other = (
        as_proto(quantize.train(graph, images(100), steps=8, seed=seed)) for seed in (1, 1, 2)
    )
    assert first == again != other


def test_training_that_only_harms_hands_back_the_calibrated_graph(caplog):
    graph = calibrated(small_cnn(), images(100), weight_bits=8)
    with caplog.at_level(logging.WARNING, "onnx_qat"):
        trained = quantize.train(graph, images(100), steps=10, learning_rate=1.0)
    np.testing.assert_equal(initializers(trained), initializers(graph))
    assert "did not beat the calibrated model on 20 held-out samples" in caplog.text


def test_the_reported_loss_is_that_of_the_graph_handed_back_and_the_teacher_survives_a_file(tmp_path):
    data = images(100)
    job = Job(calibrated(small_cnn(), data), data, DataOptions(), threads=1)
    first = job.train(TrainOptions(steps=20))
    quantize.save(job.model, tmp_path / "graph.onnx")
    second = report_of(tmp_path / "graph.onnx", data, steps=1)
    assert second.losses[0] == pytest.approx(min(first.losses.values()), rel=1e-4)
    assert second.losses[0] < first.losses[0]


def test_a_loss_that_is_not_finite_stops_training():
    with pytest.raises(QuantizeError, match=r"not finite at step \d+; lower the learning rate"):
        quantize.train(
            calibrated(small_cnn(), images(16), weight_bits=8), images(16), steps=20, learning_rate=1e30
        )


def test_what_lies_behind_an_operator_without_a_gradient_stays_frozen():
    model = parse(
        """g (float[N, 12] x) => (float[N, 6] y) {
            a = MatMul (x, w) ["rows"] b = com.microsoft.CDist (a, u) m = MatMul (b, v) y = Add (m, c)
        }""",
        w=normal(0, 12, 24),
        u=normal(3, 24, 24),
        v=normal(1, 24, 6),
        c=normal(2, 6),
    )
    report = report_of(calibrated(model, vectors(64)), vectors(64), steps=20)
    assert (report.frozen, report.trained_parameters) == (["w"], 24 * 6 + 6)
    assert "CDist node 'rows'" in report.obstacles[0]
    assert report.best_step > 0
