import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import quantize
from quantize.data import open_samples
from quantize.data.signature import signature_of
from quantize.runtime.cpu.backend import CpuBackend
from quantize.runtime.ranks import ALONE
from quantize.training.contradiction import Answers, cause_in, contradiction
from quantize.training.options import TrainOptions
from quantize.training.run import Run
from rewrites.errors import QuantizeError
from rewrites.values import required_inputs
from tests.support import normal, parse
from tests.training_support import W, linear_graph


def answers(classes, accuracy, count=512, seed=0, shares=None):
    """A model's mistakes go to the two next classes, as real ones go to similar classes."""
    rng = np.random.default_rng(seed)
    truth = rng.choice(classes, count, p=shares)
    wrong = (truth + rng.integers(1, min(3, classes), count)) % classes
    return Answers(truth, np.where(rng.random(count) < accuracy, truth, wrong), classes)


@pytest.mark.parametrize(
    "model", [(1000, 0.6), (10, 0.4), (2, 0.55, 20), (2, 0.55), (1000, 0.3, 10), (3, 0.9, 1)], ids=str
)
def test_a_weak_model_keeps_its_labels(model):
    assert not any(cause_in(answers(*model, seed=seed)) for seed in range(3))


def test_a_rare_class_that_the_model_misses_keeps_its_label():
    given = answers(2, 1.0, shares=[0.85, 0.15])
    assert cause_in(replace(given, predictions=np.zeros(512, int))) is None


@pytest.mark.parametrize("model", [(12, 0.9, 60), (1000, 0.7), (11, 0.6)], ids=str)
def test_labels_in_text_order(model):
    given = answers(*model)
    names = sorted(map(str, range(given.classes)))
    given = replace(given, labels=np.array([names.index(str(label)) for label in given.labels]))
    assert "pad the names" in cause_in(given, names)
    assert "another order" in cause_in(given)


def test_two_swapped_classes_and_unrelated_labels():
    given = answers(10, 0.9)
    swapped = np.array([1, 0, *range(2, 10)])[given.labels]
    assert "another order" in cause_in(replace(given, labels=swapped))
    assert "no better than chance" in cause_in(
        replace(answers(100, 0.9), labels=answers(100, 1, seed=1).labels)
    )


def samples_for(graph, data):
    return open_samples(data, signature_of(required_inputs(graph.graph)))


def test_labels_of_tokens_leave_out_padding():
    graph = quantize.load(linear_graph("float[N, 5, 4] x, int64[N, 5] attention_mask", "float[N, 5, 3] y"))
    x, mask = normal(0, 40, 5, 4), np.tile([1, 0, 0, 0, 0], (40, 1))
    right = (x @ W).argmax(-1)

    def cause(labels):
        samples = samples_for(graph, {"x": x, "attention_mask": mask, "labels": labels})
        return contradiction(graph, samples, None, CpuBackend(1))

    assert cause(np.where(mask, right, (right + 1) % 3)) is None
    assert "another order" in cause(np.where(mask, (right + 1) % 3, -100))
    assert cause(np.full((40, 5), -100)) is None


X = normal(0, 40, 4)
RIGHT = {"x": X, "labels": (X @ W).argmax(1)}
SHIFTED = {"x": X, "labels": (RIGHT["labels"] + 1) % 3}


@pytest.fixture(scope="module")
def graph():
    return quantize.load(quantize.calibrate(linear_graph(quant_delay=0), RIGHT))


def run_on(graph, data, validation=None, saved=None, **options):
    opened = samples_for(graph, data), validation and samples_for(graph, validation)
    return Run(graph, opened, TrainOptions(2, **options), CpuBackend(1), ALONE, saved)


@pytest.mark.parametrize(
    ("data", "options", "loss"),
    [
        (RIGHT, {}, "both"),
        (SHIFTED, {}, "distill"),
        (RIGHT, {"validation": SHIFTED}, "distill"),
        (SHIFTED, {"loss": "both"}, "both"),
    ],
)
def test_the_loss(graph, data, options, loss, caplog):
    assert run_on(graph, data, **options).outcome()[0].loss == loss
    assert ("unless you ask for the loss" in caplog.text) == (loss == "distill")


def test_a_resumed_run_keeps_its_loss(graph):
    for first, loss in ({}, "distill"), ({"loss": "both"}, "both"):
        saved = run_on(graph, SHIFTED, **first).snapshot()
        assert run_on(graph, SHIFTED, saved=saved).outcome()[0].loss == loss


@pytest.mark.parametrize(
    ("folders", "cause"), [("abcd", "4 folders .* do not fit"), (["train", "Val"], "splits")]
)
def test_folders_that_are_not_classes(tmp_path, folders, cause, caplog):
    model = parse("g (float[N, 1, 2, 2] x) => (float[N, 3] y) { f = Flatten (x) y = MatMul (f, w) }", w=W)
    for index, name in enumerate(folders):
        (tmp_path / name).mkdir()
        Image.fromarray(np.arange(4, dtype=np.uint8).reshape(2, 2) * 20 * (index + 1)).save(
            tmp_path / name / "a.png"
        )
    quantize.quantize_model(model, tmp_path, steps=1)
    assert any(re.search(cause, message) for message in caplog.messages)
    if len(folders) > 3:
        with pytest.raises(QuantizeError, match="classes 0 to 2"):
            quantize.quantize_model(model, tmp_path, steps=1, loss="both")
