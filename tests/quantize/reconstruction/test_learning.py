from unittest import mock

import numpy as np
import pytest

import quantize
from quantize.cli import main
from quantize.pipeline.checkpoints import checkpoint
from quantize.reconstruction import learner, soft_rounding
from tests.support import as_proto, initializers, run_plain, sqnr_db
from tests.training_support import residual_layers, vectors

DATA, FRESH = vectors(300), vectors(1000, seed=1)


def quantized(steps, data=DATA, **options):
    options = {"weight_bits": 2, "activation_bits": 6, "threads": 1} | options
    return as_proto(quantize.quantize_model(residual_layers(), data, reconstruct_steps=steps, **options))


def quality(exported):
    return sqnr_db(run_plain(residual_layers(), FRESH)[0], run_plain(exported, FRESH)[0])


@pytest.mark.parametrize(
    "options", [{}, {"block_size": 16, "activation_bits": None}], ids=["channels", "blocks"]
)
def test_learning_beats_the_closed_form_on_new_data(options):
    assert quality(quantized(300, **options)) > quality(quantized(0, **options)) + 0.7


def test_the_soft_weights_end_on_their_levels(monkeypatch):
    """Otherwise the last steps would tune the biases for weights that do not ship."""
    found, hardened = [], learner.hardened

    def watching(graph, variables):
        found.extend(array for name, array in variables.items() if name.endswith("/levels"))
        return hardened(graph, variables)

    monkeypatch.setattr(learner, "hardened", watching)
    quantized(40)
    assert len(found) == 6
    assert all(set(np.unique(levels)) <= {-2, -1, 0, 1} for levels in found)


@pytest.mark.full
def test_what_is_no_better_on_held_out_samples_is_dropped(monkeypatch):
    monkeypatch.setattr(soft_rounding, "_RATES", dict.fromkeys(soft_rounding._RATES, 2.0))
    verdicts, learn = [], learner.Learner.learn

    def watching(*arguments):
        verdicts.append((result := learn(*arguments))[1])
        return result

    monkeypatch.setattr(learner.Learner, "learn", watching)
    assert quality(quantized(20)) > quality(quantized(0)) - 0.1
    assert verdicts == [False] * 3


@pytest.mark.full
def test_the_closed_form_stays_if_the_whole_model_is_worse(monkeypatch):
    monkeypatch.setattr(learner.Learner, "_fit", lambda *_: {"c": np.full(6, 50, np.float32)})
    np.testing.assert_equal(initializers(quantized(5)), initializers(quantized(0)))


def test_too_few_samples_to_hold_any_out_keep_the_closed_form(caplog):
    assert quantized(50, vectors(19)) == quantized(0, vectors(19))
    assert "pass 20 or more" in caplog.text


@pytest.mark.full
def test_an_interrupted_run_goes_on_after_its_last_block_and_ends_the_same(tmp_path, monkeypatch):
    whole, learn, calls = quantized(30), learner.Learner.learn, []

    def failing_once(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return learn(*arguments)

    monkeypatch.setattr(checkpoint.CheckpointWriter, "is_due", True)
    monkeypatch.setattr(learner.Learner, "learn", failing_once)
    with pytest.raises(KeyboardInterrupt):
        quantized(30, checkpoint=tmp_path / "run.ckpt")
    for _ in range(2):
        assert quantized(30, checkpoint=tmp_path / "run.ckpt") == whole
        assert len(calls) == 4


@pytest.mark.full
def test_the_summary_says_what_was_learned(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    quantize.save(quantize.load(residual_layers()), "model.onnx")
    np.savez("data.npz", **DATA)
    line = "quantize model.onnx --data data.npz --weight-bits 2 --reconstruct-steps 100 -o out.onnx"
    assert main(line.split()) == 0
    assert (
        "of 3 improved in 100 steps each; with the scales tuned, the held-out error fell by"
        in capsys.readouterr().out
    )


def test_blocks_are_judged_on_samples_that_they_do_not_learn_from(monkeypatch):
    feed = mock.Mock(wraps=learner.ExampleFeed)
    monkeypatch.setattr(learner, "ExampleFeed", feed)
    quantized(2, vectors(50))
    training, validation = (
        {bytes(y) for example in examples for y in example.targets[0]} for examples in feed.call_args.args[:2]
    )
    assert (len(training), len(validation), len(training & validation)) == (40, 10, 0)
