"""What is written, what is refused, and what a gate spends."""

import json
from pathlib import Path

import numpy as np
import pytest

import quantize
from tests.quantize.calibration.networks import deep_chain, pictures, uneven_stem
from tests.support import count_ops, images, normal, parse, plain_session, run_plain, small_cnn, sqnr_db

QUANTIZE = "quantize float.onnx --data data.npz -o small.onnx"


def classifier():
    """Its classes lie so close that 8-bit activations flip a few predictions."""
    return parse(
        """g (float[N, 32] x) => (float[N, 40] logits) {
            ["first"] h = MatMul (x, w) t = Tanh (h) ["last"] logits = MatMul (t, v)
        }""",
        w=np.rint(normal(0, 32, 32, scale=3)).clip(-7, 7) / 15,
        v=np.rint(normal(1, 32, 40, scale=3)).clip(-7, 7) / 20,
    )


def labelled(count=400):
    x = normal(2, count, 32)
    return {"x": x, "labels": run_plain(classifier(), {"x": x})[0].argmax(1)}


def agreement(session):
    fresh = {"x": normal(3, 4000, 32)}
    return np.mean(run_plain(classifier(), fresh)[0].argmax(1) == session.run(None, fresh)[0].argmax(1))


def test_a_file_that_is_far_from_float_replaces_nothing(given, run, folder):
    given(uneven_stem(), pictures(40))
    Path("small.onnx").write_text("what was there")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    status, out, err = run(f"{QUANTIZE} --calibrator minmax")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert all(
        part in err
        for part in (
            "'y' is far from",
            "most damage comes from '",
            "leave out --calibrator",
            "--min-agreement 0",
        )
    )
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    with pytest.raises(quantize.AccuracyError, match="far from") as raised:
        quantize.quantize_model("float.onnx", "data.npz", calibrator="minmax")
    assert raised.value.comparison.far_outputs == ["y"]


@pytest.mark.full
def test_no_layer_is_blamed_for_damage_that_all_share(caplog):
    data = normal(0, 24, 8)
    quantize.quantize_model(deep_chain(300, 8), data, activation_bits=4, calibrator="minmax")
    assert "spread over many layers" in caplog.text
    assert "most damage" not in caplog.text


@pytest.mark.parametrize(
    "flags", ["--min-agreement 0", "--activation-bits 8", "--weight-bits 6", "--plan plan.toml"]
)
def test_a_gate_of_zero_or_a_given_width_writes_a_poor_file_with_a_warning(given, run, flags):
    given(uneven_stem(), pictures(40))
    Path("plan.toml").write_text('[[rule]]\nmatch = "stem"\nactivation_bits = 8\n')
    status, out, err = run(f"{QUANTIZE} --calibrator minmax {flags}")
    assert (status, Path("small.onnx").exists()) == (0, True)
    assert "warning: the output 'y' is far from" in err
    assert "far from float" in out


def test_calibrating_alone_warns_of_a_far_graph(caplog):
    quantize.calibrate(quantize.create_training_graph(uneven_stem()), pictures(40))
    assert not caplog.messages
    quantize.calibrate(quantize.create_training_graph(uneven_stem()), pictures(40), calibrator="minmax")
    assert "far from the float model in 'y'" in caplog.text


def test_the_summary_is_measured_on_samples_that_calibration_did_not_see(given, run):
    given(classifier(), labelled(100))
    report = json.loads(run(f"{QUANTIZE} --json")[1])
    assert (report["calibration_samples"], report["samples"], report["measured_on"]) == (80, 20, "held-out")
    assert report["latency"]["ratio"] == report["latency"]["quantized_ms"] / report["latency"]["float_ms"]
    assert 0 < report["errors"]["logits"]["uncertainty"] < report["errors"]["logits"]["error"]
    np.savez("other.npz", **labelled(30))
    report = json.loads(run(f"{QUANTIZE} --json --validation-data other.npz")[1])
    assert (report["samples"], report["measured_on"]) == (30, "held-out")


@pytest.mark.parametrize(
    "gate",
    [{"min_agreement": 0.985}, {"max_drop": 0.015}, {"metric": agreement, "max_drop": 0.015}],
    ids=lambda gate: next(iter(gate)),
)
def test_a_gate_spends_precision(gate):
    plain, gated = (quantize.quantize_model(classifier(), labelled(1000), **each) for each in ({}, gate))
    assert agreement(plain_session(plain)) < 0.985 < agreement(plain_session(gated))
    assert count_ops(gated)["QuantizeLinear"] < count_ops(plain)["QuantizeLinear"]


@pytest.mark.parametrize("flags", ["--min-agreement 0.95", "--max-drop 5%"])
def test_a_gate_holds_for_given_widths_too(given, run, flags):
    given(classifier(), labelled())
    status, _, err = run(f"{QUANTIZE} --weight-bits 2 {flags}")
    assert (status, Path("small.onnx").exists()) == (1, False)
    assert "on 200 samples" in err
    status, out, _ = run(f"{QUANTIZE} {flags}")
    assert (status, "passed: the a" in out) == (0, True)


def test_a_metric_gets_the_float_model_and_the_export():
    scores = []

    def metric(session):
        scores.append(agreement(session))
        return scores[-1]

    with pytest.raises(quantize.AccuracyError, match=r"metric went from 1 to 0\.\d+, and may drop by 0.01"):
        quantize.quantize_model(classifier(), labelled(40), metric=metric, weight_bits=3, activation_bits=8)
    assert scores[0] == 1 > scores[-1]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (classifier, {"min_agreement": 98}, "share from 0 to 1"),
        (classifier, {"max_drop": 1}, "such as 0.01"),
        (classifier, {"max_drop": 0.01}, "needs labels"),
        (classifier, {"metric": "accuracy"}, "pass a function"),
        (classifier, {"metric": lambda _: None}, "return one number"),
        (classifier, {"metric": lambda _: np.nan}, "finite score"),
        (uneven_stem, {"min_agreement": 0.9}, "needs an output with classes"),
    ],
)
def test_a_gate_that_cannot_be_measured_is_refused_before_calibration(model, options, message, monkeypatch):
    monkeypatch.delattr("quantize.pipeline.job.calibrate_in_place")
    data = {"x": normal(2, 40, 32)} if model is classifier else pictures(40)
    with pytest.raises(quantize.QuantizeError, match=message):
        quantize.quantize_model(model(), data, **options)


def test_an_output_of_indices_has_an_agreement_and_an_accuracy():
    model = parse(
        "g (float[N, 32] x) => (int64[N] y) { z = MatMul (x, w) y = ArgMax <axis = 1, keepdims = 0> (z) }",
        w=normal(0, 32, 10),
    )
    with pytest.raises(quantize.AccuracyError, match=r"the agreement is [3-8]\d\.\d\d%"):
        quantize.quantize_model(model, {"x": normal(1, 200, 32)}, weight_bits=2, min_agreement=0.95)
    data = {"x": normal(1, 200, 32)}
    data["labels"] = run_plain(model, data)[0]
    with pytest.raises(quantize.AccuracyError, match=r"from 100.00% to [3-8]\d\.\d\d%"):
        quantize.quantize_model(model, data, weight_bits=2, max_drop=0.01)


def test_a_gate_on_the_classes_does_not_excuse_another_output():
    model = parse(
        """g (float[N, 32] x) => (float[N, 2] logits, float[N, 1] amount) {
            logits = MatMul (x, w) a = Mul (x, gain) amount = MatMul (a, v)
        }""",
        w=normal(0, 32, 2),
        gain=np.where(np.arange(32) == 3, 500.0, 1.0),
        v=normal(1, 32, 1) * (np.arange(32) != 3)[:, None],
    )
    with pytest.raises(quantize.AccuracyError, match="'amount' is far"):
        quantize.quantize_model(model, {"x": normal(2, 64, 32)}, calibrator="minmax", min_agreement=0.8)


def test_training_keeps_off_the_samples_of_a_gate(given, run):
    given(classifier(), labelled(128))
    report = json.loads(run(f"{QUANTIZE} --json --steps 1 --min-agreement 0.8")[1])
    assert (report["calibration_samples"], report["validation_samples"], report["samples"]) == (64, 64, 64)


def test_a_gate_that_a_checkpoint_keeps_from_spending_says_so(given, run):
    given(classifier(), labelled())
    assert run(f"{QUANTIZE} --checkpoint run.ckpt --weight-bits 2")[0] == 0
    status, _, err = run(f"{QUANTIZE} --checkpoint run.ckpt --weight-bits 2 --min-agreement 0.99")
    assert (status, "remove the checkpoint" in err) == (1, True)


def test_measuring_a_candidate_in_another_format_leaves_the_graph_whole():
    exported = quantize.quantize_model(small_cnn(), images(40), format="qoperator", min_agreement=0.99)
    assert sqnr_db(run_plain(small_cnn(), images(16))[0], run_plain(exported, images(16))[0]) > 30


def test_a_handful_of_samples_gets_a_warning(given, run):
    given(classifier(), labelled(3))
    status, out, err = run(QUANTIZE)
    assert (status, "too few" in err, "which the model was fitted to" in out) == (0, True, True)


def test_many_far_outputs_get_one_short_warning(caplog):
    outputs = ", ".join(f"float[N, 4] y{i}" for i in range(6))
    layers = " ".join(f"y{i} = MatMul (p, w)" for i in range(6))
    model = parse(f"g (float[N, 500] x) => ({outputs}) {{ p = Softmax (x) {layers} }}", w=normal(0, 500, 4))
    quantize.quantize_model(
        model, {"x": normal(1, 16, 500, scale=0.1)}, activation_bits=4, calibrator="minmax"
    )
    (warning,) = caplog.messages
    assert "is far from" in warning and "and 2 more" in warning


def test_a_format_that_the_plan_rules_out_is_refused_before_calibration(given, run, monkeypatch):
    given(classifier(), labelled(20))
    Path("plan.toml").write_text('[[rule]]\nmatch = "*"\nactivation_bits = 16\n')
    monkeypatch.setattr("quantize.pipeline.job.calibrate_in_place", None)
    status, _, err = run(f"{QUANTIZE} --plan plan.toml --format qoperator")
    assert (status, "'qoperator' needs" in err) == (2, True)


def test_compare_refuses_a_gate_without_classes_before_it_has_run_all_samples(given, run, monkeypatch):
    model = parse("g (float[N, 4] x) => (float[N, 1] y) { y = MatMul (x, w) }", w=normal(0, 4, 1))
    given(model, {"x": normal(1, 100, 4)}, model)
    monkeypatch.setattr("quantize.api.comparing.CompareReport", None)
    status, _, err = run("compare float.onnx small.onnx --data data.npz --min-agreement 0.9")
    assert (status, "needs an output with classes" in err) == (2, True)
