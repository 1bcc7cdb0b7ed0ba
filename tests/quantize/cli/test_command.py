import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from quantize.cli import main
from tests.support import images, initializers, normal, parse, run_plain, small_cnn, sqnr_db

CASES = Path(__file__).parents[2] / "cases"
QUANTIZE = "quantize model.onnx --data data.npz -o out.onnx"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_cnn(), "model.onnx")
    data = images(100)
    np.savez("data.npz", **data, labels=run_plain(small_cnn(), data)[0].argmax(1))
    return tmp_path


@pytest.fixture
def run(capfd):
    def run(line):
        status = main(line.split())
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def summary(run):
    def summary(line):
        status, out, err = run(f"{line} --json")
        assert status == 0, err
        return json.loads(out)

    return summary


def test_quantize_reports_what_it_wrote(summary, folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    report = summary(f"{QUANTIZE} --weight-bits 4 --steps 10")
    assert {path: path.read_bytes() for path in folder.iterdir() if path.name != "out.onnx"} == before
    assert report["output_bytes"] == Path("out.onnx").stat().st_size
    assert (report["steps"], report["resumed_from"], report["ranks"], report["loss"]) == (10, 0, 1, "both")
    assert report["trained_parameters"] == (8 * 27 + 8) + (8 * 9 + 8) + (8 * 8 + 8) + (5 * 8 + 5)
    assert (report["samples"], report["measured_on"], report["float_accuracy"]) == (20, "held-out", 1.0)


@pytest.mark.parametrize(
    ("calibrator", "delay"), [pytest.param("auto", "", marks=pytest.mark.full), ("minmax", "--quant-delay 1")]
)
def test_the_stages_give_the_same_file_as_the_whole(summary, calibrator, delay):
    """With a delay, the whole makes no corrections either."""
    planning = f"--weight-bits 2 --activation-bits 5 {delay}"
    summary(f"{QUANTIZE} {planning} --steps 6 --seed 3 --calibrator {calibrator}")
    summary(f"prepare model.onnx {planning} -o 1.onnx")
    summary(f"calibrate 1.onnx --data data.npz --seed 3 -o 2.onnx --calibrator {calibrator}")
    trained = summary("train 2.onnx --data data.npz --steps 6 --seed 3 -o 3.onnx")
    # So few steps beat only plain ranges.
    assert trained["best_step"] > 0 or calibrator == "auto"
    summary("export 3.onnx -o staged.onnx")
    np.testing.assert_equal(initializers("staged.onnx"), initializers("out.onnx"))


def test_a_loss_graph_may_take_labels_that_are_no_classes(summary):
    text = "g (float[N, 5] logits, float[N, 5] labels) => (float[N, 5] l) { d = Sub (logits, labels) l = Abs (d) }"
    onnx.save(parse(text), "loss.onnx")
    for name, count in (("data.npz", 20), ("other.npz", 9)):
        np.savez(name, **images(count), labels=normal(0, count, 5))
    flags = "--loss-graph loss.onnx --validation-data other.npz --freeze stem/* --freeze block/*"
    report = summary(f"{QUANTIZE} --calibrator minmax --steps 2 --micro-batch-size 9 {flags}")
    assert (report["loss"], report["trained_parameters"], report["frozen"]) == ("custom", 5 * 8 + 5, [])
    assert (report["validation_samples"], report["samples"], report["accuracy"]) == (9, 9, None)


def test_compare_measures_the_files(summary):
    summary(f"{QUANTIZE} --weight-bits 2")
    report = summary("compare model.onnx out.onnx --data data.npz")
    (wanted,), (got,) = (run_plain(path, images(100)) for path in ("model.onnx", "out.onnx"))
    assert report["agreement"] == report["accuracy"] == np.mean(wanted.argmax(1) == got.argmax(1)) < 1
    assert report["sqnr_db"]["logits"] == pytest.approx(sqnr_db(wanted, got), abs=0.01)


def test_the_text_summary_says_what_stayed_float_and_why(run):
    status, out, err = run(f"{QUANTIZE} --skip head/*")
    assert (status, err) == (0, "")
    assert "head/gemm: it is to be skipped" in out
    assert all(heading in out for heading in ("Size", "Agreement", "Accuracy"))


def test_a_ruined_output_gets_a_warning(run):
    text = "g (float[N, 500] x) => (float[N, 4] y) { p = Softmax (x) y = MatMul (p, w) }"
    onnx.save(parse(text, w=normal(0, 500, 4)), "model.onnx")
    np.savez("data.npz", x=normal(1, 16, 500, scale=0.1))
    status, _, err = run(f"{QUANTIZE} --activation-bits 4 --calibrator minmax")
    assert (status, err.startswith("warning: the output 'y' is far")) == (0, True)


def test_plan_shows_each_kind_of_grid(run, summary):
    rows = {row["tensor"]: row for row in summary("plan model.onnx")["plan"]}
    assert [rows[name]["bits"] for name in ("image", "depthwise", "pointwise")] == [8, 8, 7]
    assert [rows[name]["grid"] for name in ("c", "pooled", "pointwise_bias")] == ["own", "shared", "derived"]
    assert "could saturate" in run("plan model.onnx")[1]


def test_external_data_goes_in_and_out(summary, folder):
    (folder / "elsewhere").mkdir()
    source = CASES / "external_data"
    summary(f"quantize {source}.onnx --data {source}.npz --external-data -o elsewhere/out.onnx")
    shutil.move("elsewhere", "moved")
    assert sorted(path.name for path in (folder / "moved").iterdir()) == ["out.onnx", "out.onnx.data"]
    assert summary(f"compare {source}.onnx moved/out.onnx --data {source}.npz")["agreement"] > 0.9


def test_names_from_the_model_stay_text(run):
    model = small_cnn()
    model.graph.node[0].name = "[bold]x\x1b[2J"
    onnx.save(model, "model.onnx")
    out = run("plan model.onnx")[1]
    assert "[bold]x?[2J" in out
    assert "\x1b" not in out


def write_bad_inputs():
    content = Path("model.onnx").read_bytes()
    Path("truncated.onnx").write_bytes(content[: len(content) // 2])
    Path("empty.onnx").touch()
    Path("link.onnx").symlink_to("model.onnx")
    onnx.save(parse("g (float[N, 3, 8, 8] image) => (float[N, 3, 8, 8] y) { y = Relu (image) }"), "bare.onnx")
    shutil.copy(CASES / "external_data.onnx", "lonely.onnx")
    image = images(20)["image"]
    np.savez("unlabelled.npz", image=image)
    np.savez("nhwc.npz", image=image.transpose(0, 2, 3, 1))
    np.savez("classes.npz", image=image, labels=np.arange(20))
    np.savez("nan.npz", image=image * np.nan)
    np.savez("huge.npz", image=np.sign(image) * np.float32(3e38))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("quantize missing.onnx --data data.npz -o out.onnx", "missing.onnx"),
        ("quantize truncated.onnx --data data.npz -o out.onnx", "truncated"),
        ("quantize empty.onnx --data data.npz -o out.onnx", "not an ONNX model"),
        ("quantize data.npz --data data.npz -o out.onnx", "not an ONNX model"),
        ("quantize lonely.onnx --data data.npz -o out.onnx", "external_data.data"),
        ("quantize bare.onnx --data data.npz -o out.onnx", "at least one layer"),
        ("quantize model.onnx --data nhwc.npz -o out.onnx", "NHWC"),
        ("quantize model.onnx --data nan.npz -o out.onnx", "NaN"),
        ("quantize model.onnx --data huge.npz -o out.onnx", "float model computes NaN or infinity"),
        ("quantize model.onnx --data classes.npz -o out.onnx", "classes 0 to 4"),
        ("quantize model.onnx --data unlabelled.npz --steps 1 --loss both -o out.onnx", "needs labels"),
        ("quantize model.onnx --data data.npz -o model.onnx", "replace the input"),
        ("quantize model.onnx --data data.npz -o link.onnx", "replace the input"),
        ("quantize model.onnx --data data.npz -o data.npz", "replace the input"),
        ("quantize model.onnx --data data.npz -o nowhere/out.onnx", "cannot write"),
        ("quantize model.onnx --data data.npz -o .", "is a folder"),
        ("quantize model.onnx -o out.onnx --steps 3", "--data"),
        (f"{QUANTIZE} --weight-bits 9", "from 2 to 8"),
        (f"{QUANTIZE} --steps -1", "at least 0"),
        (f"{QUANTIZE} --skip haed/gemm", "did you mean 'head/gemm'"),
        (f"{QUANTIZE} --label-output logit", "did you mean 'logits'"),
        (f"{QUANTIZE} --steps 20 --learning-rate 1e30", "not finite at step"),
        (f"{QUANTIZE} --steps 1 --checkpoint model.onnx", "checkpoint would replace the input"),
        (f"{QUANTIZE} --steps 1 --checkpoint link.onnx", "checkpoint would replace the input"),
        (f"{QUANTIZE} --steps 1 --checkpoint data.npz", "checkpoint would replace the input"),
        (f"{QUANTIZE} --steps 1 --checkpoint ./out.onnx", "checkpoint would replace the output"),
        (f"{QUANTIZE} --steps 1 --checkpoint out.onnx.data --external-data", "would replace the output"),
        (f"{QUANTIZE} --steps 1 --checkpoint nan.npz", "not a checkpoint"),
        (f"{QUANTIZE} --steps 1 --checkpoint empty.onnx", "damaged"),
        (f"{QUANTIZE} --steps 1 --checkpoint nowhere/run", "cannot write"),
        (f"{QUANTIZE} --steps 1 --checkpoint .", "checkpoint '.' is a folder"),
        (f"{QUANTIZE} --steps 1 --checkpoint run --log run", "log would replace the checkpoint"),
        (f"{QUANTIZE} --steps 1 --log nan.npz", "not a training log"),
        (f"{QUANTIZE} --steps 1 --teacher bare.onnx", "the teacher has the outputs"),
        ("quantize model.onnx --data data.npz --teacher bare.onnx -o bare.onnx", "replace the input"),
        ("calibrate model.onnx --data data.npz -o out.onnx", "onnx-qat prepare"),
        ("export model.onnx -o out.onnx", "onnx-qat prepare"),
        ("compare model.onnx bare.onnx --data data.npz", "other inputs or outputs"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(run, folder, line, cause):
    write_bad_inputs()
    before = {path: path.read_bytes() for path in folder.iterdir()}
    status, out, err = run(line)
    assert (status, out) == (2, "")
    assert err.startswith("error: ")
    assert err.count("\n") == 1
    assert cause in err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_bars_while_json_stays_clean():
    reader, terminal = os.openpty()
    command = [sys.executable, "-m", "quantize", *QUANTIZE.split(), "--steps", "3", "--json"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        try:
            while chunk := os.read(reader, 4096):
                shown += chunk
        except OSError:  # Linux's way to say that the other end is closed.
            pass
        assert json.loads(process.stdout.read())["steps"] == 3
    os.close(reader)
    assert b"Training" in shown
    assert b"3/3" in shown
