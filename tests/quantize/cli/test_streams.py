"""Whatever happens to the standard streams, status 1 means a missed gate."""

import io
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import onnx
import pytest

from quantize import cli
from quantize.cli import main, terminal
from tests.support import small_cnn


@pytest.fixture(autouse=True)
def model(folder):
    onnx.save(small_cnn(), "model.onnx")


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as stream:
        yield stream


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_changes_neither_the_work_nor_the_status(monkeypatch, closed_pipe, flags):
    monkeypatch.setattr(sys, "stdout", closed_pipe)
    assert (main(["plan", "model.onnx", "-o", "plan.toml", *flags]), Path("plan.toml").exists()) == (0, True)


def test_warnings_and_errors_need_no_reader(monkeypatch, closed_pipe):
    monkeypatch.setattr(sys, "stderr", closed_pipe)
    assert main(["prepare", "model.onnx", "-o", "graph.onnx", "--freeze-bn-delay", "1"]) == 0
    assert main(["plan", "missing.onnx"]) == 2


def test_a_process_may_have_no_streams(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    monkeypatch.setattr(sys, "stderr", None)
    assert (main(["plan", "model.onnx"]), main(["plan", "missing.onnx"])) == (0, 2)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_summary_that_is_lost_to_a_full_disk_is_an_error(monkeypatch, capsys):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["plan", "model.onnx", "--json"]) == 2
    assert "cannot write to standard output" in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.parametrize(("line", "status"), [("plan model.onnx", 0), ("--help", 0), ("plan", 2)])
def test_python_keeps_the_status_when_it_exits(closed_pipe, line, status):
    command = [sys.executable, "-m", "quantize", *line.split()]
    assert subprocess.run(command, stdout=closed_pipe, stderr=closed_pipe).returncode == status


def test_a_name_that_the_console_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["plan", "model.onnx", "-o", "猫é.toml"]) == 0
    assert b"\\u732b\xe9.toml" in console.buffer.getvalue()


def test_an_unexpected_exception_has_a_status_of_its_own(monkeypatch, capsys):
    monkeypatch.setattr(cli, "run_command", lambda *_: {}["ghost"])
    assert main(["plan", "model.onnx"]) == 3
    assert "KeyError: 'ghost'" in capsys.readouterr().err


def test_off_a_terminal_a_long_stage_prints_lines(monkeypatch):
    shown = threading.Event()

    def print_message(line):
        if re.fullmatch(r"\[0:\d\d:\d\d] Training 3/20 loss 0.5", line):
            shown.set()

    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_LINES", 0.001)
    monkeypatch.setattr(terminal, "print_message", print_message)
    with terminal.watching() as progress:
        progress.start("Training", 20)
        progress.advance(3, "loss 0.5")
        assert shown.wait(120)
