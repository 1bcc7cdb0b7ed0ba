"""Which samples validate, and when a trained state replaces the calibrated one."""

import numpy as np
import pytest

import quantize
from quantize import Trainer, TrainOptions
from quantize.calibration.held_out import held_out_count
from quantize.calibration.source import Source
from quantize.data import Batch, DataOptions
from quantize.metrics.simulation import errors_before_and_after, simulated_errors
from quantize.pipeline.job import Job
from quantize.runtime.cpu.backend import CpuBackend
from quantize.training.choice import DISTANCE, LOSS, MISTAKES, gain_beyond_chance
from quantize.training.split import Split
from quantize.training.variables import write_state
from tests.selection import full_only
from tests.support import initializers, normal, parse, run_plain
from tests.training_support import calibrated, two_layers, vectors


@pytest.mark.parametrize(("count", "held"), [(1, 0), (19, 0), (20, 4), (1000, 200), (60000, 512)])
def test_a_fifth_is_held_out_and_never_trained_on(count, held):
    split = Split.of(count, held_out_count(count, for_a_gate=False), seed=0)
    drawn = set(next(split.batches(2 * count)))
    assert (split.held_out, len(drawn)) == (held > 0, count - held)
    assert set(split.validation) == (set(range(count)) - drawn if held else drawn)


@pytest.mark.parametrize(("count", "steps", "held"), [(200, 1, 40), (5000, 150, 960)])
@pytest.mark.parametrize("in_stages", [False, True])
def test_no_validation_sample_was_calibrated_on(in_stages, count, steps, held, monkeypatch, tmp_path):
    """In stages, the samples come in another order, and with another seed."""
    data, fitted, batches = vectors(count), set(), Source.batches

    def watching(source):
        for batch in batches(source):
            fitted.update(map(bytes, batch.inputs["x"]))
            yield batch

    monkeypatch.setattr(Source, "batches", watching)
    graph = quantize.create_training_graph(two_layers(), weight_bits=4, activation_bits=4)
    if in_stages:
        quantize.save(quantize.calibrate(graph, data, seed=1), tmp_path / "graph.onnx")
        graph, data = quantize.load(tmp_path / "graph.onnx"), {"x": data["x"][::-1]}
    split = Job(graph, data, DataOptions(), threads=1).start_training(TrainOptions(steps)).run.split
    assert (len(fitted), len(split.validation), split.held_out) == (min(count - held, 1024), held, True)
    assert fitted.isdisjoint(map(bytes, data["x"][split.validation]))


@pytest.mark.parametrize("count", [4, 8, 100])
def test_luck_seldom_counts_as_a_gain_and_a_real_one_does(count):
    rng = np.random.default_rng(0)

    def share_of_gains(factor):
        sizes = rng.lognormal(size=(400, 1, count))
        runs = sizes * rng.chisquare(20, (400, 2, count)) * np.array([[1], [factor]])
        return np.mean([bool(gain_beyond_chance("distill", {DISTANCE: a}, {DISTANCE: b})) for a, b in runs])

    assert share_of_gains(1) < 0.07
    assert share_of_gains(0.3) > 0.9


@pytest.mark.parametrize(
    ("loss", "wrong", "distance", "gain"),
    [
        ("both", 10, 2.0, "accuracy"),
        ("both", 29, 2.0, None),
        ("both", 31, 0.5, "fidelity"),
        ("both", 50, 0.5, None),
        ("cross-entropy", 31, 0.5, None),
        ("cross-entropy", 30, 0.5, "loss"),
    ],
)
def test_labels_count_by_their_mistakes(loss, wrong, distance, gain):
    def figures(wrong, distance):
        name = DISTANCE if loss == "both" else LOSS
        return {MISTAKES: 1.0 * (np.arange(200) < wrong), name: distance * np.linspace(1, 2, 200)}

    assert gain_beyond_chance(loss, figures(30, 1.0), figures(wrong, distance)) == gain


@pytest.mark.parametrize("seed", [0, *map(full_only, range(1, 6))])
@pytest.mark.parametrize("count", [40, full_only(2000)])
def test_right_labels_do_not_make_a_close_model_worse(count, seed):
    model = parse(
        "g (float[N, 32] x) => (float[N, 10] y) { h = Gemm (x, w, b) r = Relu (h) y = Gemm (r, v) }",
        w=normal(seed, 32, 64) / 4,
        b=normal(11, 64) / 9,
        v=normal(12, 64, 10) / 6,
    )
    data, fresh = {"x": normal(13, count, 32)}, {"x": normal(14, 5000, 32)}
    data["labels"], wanted = (run_plain(model, each)[0].argmax(1) for each in (data, fresh))
    before, after = (
        np.mean(
            run_plain(quantize.quantize_model(model, data, steps=steps, seed=seed), fresh)[0].argmax(1)
            == wanted
        )
        for steps in (0, 300)
    )
    assert after > before - 0.005


@pytest.mark.parametrize(
    ("count", "bits", "options", "advice"),
    [
        (19, 3, {}, "pass 20 or more"),
        (100, 3, {"learning_rate": 5.0}, "the learning rate may not suit"),
        (100, 8, {"freeze": ["first"], "steps": 1}, "so close to float"),
    ],
)
@pytest.mark.full
def test_a_run_without_a_gain_says_what_to_try(count, bits, options, advice, caplog):
    graph = quantize.create_training_graph(two_layers(), weight_bits=bits)
    graph = quantize.calibrate(graph, vectors(count))
    trained = quantize.train(graph, vectors(count), **{"steps": 10} | options)
    np.testing.assert_equal(initializers(trained), initializers(graph))
    assert advice in caplog.text


def test_without_held_out_samples_the_last_state_is_still_to_be_had():
    trainer = Trainer(calibrated(two_layers(), vectors(16)), vectors(16), TrainOptions(30))
    first, (*_, last) = trainer.validate(), trainer
    assert last.validation_loss < first / 2
    assert (
        initializers(trainer.to_model(best=False))["c"].tolist()
        != initializers(trainer.to_model())["c"].tolist()
    )


def test_two_states_are_compared_by_the_same_kind_of_error():
    """The output looks like logits, until an offset that a softmax would hide makes it count as plain values."""
    model = parse(
        "g (float[N, 12] x) => (float[N, 6] y) { y = Gemm (x, w, b) }", w=normal(0, 12, 6), b=[0.0] * 6
    )
    data = {"x": normal(1, 64, 12)}
    close = quantize.calibrate(quantize.create_training_graph(model), data)
    write_state(shifted := close.clone(), {"b": np.full(6, 2, np.float32)})
    batches, backend = lambda: [Batch(data, None, 64)], CpuBackend(1)
    assert simulated_errors(close, batches(), backend)["y"].kind == "classes"
    before, after = (each["y"] for each in errors_before_and_after(close, shifted, batches, backend))
    assert (before.kind, after.kind) == ("values", "values") and after.error > 100 * before.error


def test_repeated_samples_are_named_before_the_first_step(caplog):
    data = {"x": np.tile(vectors(10)["x"], (20, 1))}
    Trainer(calibrated(two_layers(), data), data, TrainOptions(5))
    assert "no sample is left that calibration did not see" in caplog.text
