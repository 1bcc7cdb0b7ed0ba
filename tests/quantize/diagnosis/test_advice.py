"""The advice pastes, and following it helps."""

from pathlib import Path

import numpy as np
import pytest

import quantize
from quantize.training.history import remember_training
from quantize.training.options import TrainReport
from tests.quantize.diagnosis.networks import hard_swish_net, pictures
from tests.support import images, normal, parse, small_cnn

NAME = 'we"ak\\ [1]*\x1b[2J\U000e0001é'


def three_branches(loud=1.0, spike=1.0):
    """The middle layer may be louder than the others, or read a tensor in which one unused number is huge."""
    text = """g (float[N, 32, 1] x) => (float[N, 8, 1] y) {
        t = Sin (x)  u = Mul (t, spike)  v = Sin (x)  k = Neg (v)
        a = Conv (v, p)  b = Conv (u, q)  c = Conv (k, r)  y = Sum (a, b, c) }"""
    p, q, r = normal(0, 3, 8, 32, 1)
    q[:, 0] = 0
    model = parse(text, p=p, q=q * loud, r=r, spike=np.float32([[spike]] + [[1]] * 31))
    model.graph.node[5].name = NAME
    return model, {"x": normal(1, 64, 32, 1)}


@pytest.mark.parametrize(
    ("fault", "flags", "setting"),
    [
        ({"loud": 6}, "--weight-bits 3 --calibrator minmax", "weight_bits = 8"),
        ({"spike": 10}, "--activation-bits 4 --calibrator minmax", "activation_bits = 8"),
        ({"spike": 200}, "--target tensorrt --weight-bits 7 --calibrator minmax", "skip = true"),
    ],
)
def test_rules_from_the_terminal_paste_into_a_plan_and_help(
    given, export, compare, run, fault, flags, setting
):
    given(*three_branches(**fault))
    before = export(flags)["sqnr_db"]["y"]
    out = run("compare float.onnx small.onnx --data data.npz")[1]
    assert "\x1b" not in out
    pasted = out[out.index("[[rule]]") :]
    assert (pasted.count("[[rule]]"), pasted.splitlines()[-1].strip()) == (1, setting)
    Path("plan.toml").write_text("version = 1\n" + pasted, encoding="utf-8")
    assert export(f"{flags} --plan plan.toml")["sqnr_db"]["y"] > before + 8


@pytest.mark.parametrize("flags", ["--activation-bits 8", "--calibrator minmax"])
def test_the_stem_is_blamed_and_the_advice_gives_a_better_file(given, export, compare, flags):
    given(hard_swish_net(), pictures(64, glare=20))
    export(f"{flags} --min-agreement 0")
    before = compare()
    advice = before["advice"]
    assert sum(before["layers"][name]["damage_share"] for name in ("stem", "depthwise")) > 0.8
    assert (before["verdict"] != "close", advice["plan"]) == (True, "")
    export(" ".join([flags if flags.split()[0] not in advice["remove_flags"] else "", *advice["flags"]]))
    after = compare("--layer-samples 0")
    assert after["verdict"] == "close"
    assert after["errors"]["logits"]["error"] < before["errors"]["logits"]["error"] / 3


def test_a_file_that_mixes_widths_gets_a_rule_for_16_bits(given, export, compare):
    given(hard_swish_net(), pictures(64, glare=40))
    plan = 'version = 1\n[[rule]]\nmatch = "late"\nactivation_bits = 16\n'
    Path("plan.toml").write_text(plan, encoding="utf-8")
    before = export("--activation-bits 8 --plan plan.toml")["sqnr_db"]["logits"]
    advice = compare()["advice"]
    assert (advice["plan"].split()[-5:], advice["remove_flags"]) == (
        ["=", '"stem"', "activation_bits", "=", "16"],
        [],
    )
    Path("plan.toml").write_text(plan + advice["plan"], encoding="utf-8")
    assert export("--activation-bits 8 --plan plan.toml")["sqnr_db"]["logits"] > before + 8


def test_damage_that_is_spread_gets_flags_that_help(given, export, compare):
    model, _ = three_branches()
    given(model, {"x": normal(2, 32, 8, scale=0.1) @ normal(1, 64, 8, 1)})
    flags = "--weight-bits 3 --calibrator minmax"
    before = export(flags)["sqnr_db"]["y"]
    advice = compare()["advice"]
    assert (advice["plan"], advice["flags"]) == ("", ["--reconstruct", "--steps", "300"])
    trained = quantize.load("small.onnx")
    remember_training(trained, TrainReport(500, "distill", 1, 6, True, {0: 0.5, 500: 0.2}, 500))
    quantize.save(trained, "small.onnx")
    assert compare()["advice"]["flags"][-2:] == ["--steps", "2000"]
    export(" ".join([flags, *advice["flags"]]))
    assert compare("--layer-samples 0")["sqnr_db"]["y"] > before + 3


def test_a_good_file_needs_nothing(given, export, compare):
    given(*three_branches())
    export()
    advice = compare()["advice"]
    assert (advice["plan"], advice["flags"], "needs no change" in advice["reasons"][0]) == ("", [], True)


def test_a_missed_gate_gets_advice_however_good_the_file(given, export, run):
    weight = normal(1, 16, 8, scale=0.3)
    given(
        parse("g (float[N, 16] x) => (float[N, 8] y) { y = MatMul (x, w) }", w=weight),
        {"x": normal(2, 256, 16)},
    )
    assert export("--activation-bits 8")["errors"]["y"]["error"] < 0.003
    status, out, _ = run("compare float.onnx small.onnx --data data.npz --min-agreement 100%")
    assert (status, "needs no change" in out, "[[rule]]" in out) == (1, False, True)


def test_clipping_is_put_down_to_the_calibration_data(given, compare):
    data = images(32)
    given(small_cnn(), data, quantize.quantize_model(small_cnn(), {"image": data["image"] * 0.2}))
    advice = compare()["advice"]
    assert (advice["plan"], advice["flags"]) == ("", [])
    assert "Calibrate on more samples" in advice["reasons"][0]


def test_a_lost_relu_is_not_put_down_to_rounding(given, compare):
    text = """g (float[N, 16] x) => (float[N, 16] y) {
        [one] a = MatMul (x, p)  [two] b = MatMul (a, q)  c = %s (b)  y = MatMul (c, r) }"""
    weights, data = dict(zip("pqr", normal(0, 3, 16, 16), strict=True)), {"x": normal(1, 64, 16)}
    wrong = quantize.quantize_model(parse(text % "Identity", **weights), data, calibrator="minmax")
    given(parse(text % "Relu", **weights), data, wrong)
    advice = compare()["advice"]
    assert (advice["plan"], advice["flags"]) == ("", [])
    assert "computes something else than the float model, from 'two' on" in advice["reasons"][0]
