"""The command gets real signals. It sends them to itself, so that each comes at a known moment."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from quantize.cli import main
from tests.training_support import logged, two_layers, vectors

COMMAND = "quantize model.onnx --data data.npz --weight-bits 3 --calibrator mse --steps 40 --json"
RESUMABLE = f"{COMMAND} -o out.onnx --checkpoint run.ckpt --log out.log".split()
# Sends the signal as a function is called for the nth time.
SCRIPT = """
import itertools, os, signal, sys
from quantize.cli import main

owner, name = {function}
function, calls = getattr(owner, name), itertools.count(1)

def signalling(*arguments):
    if next(calls) == {call}:
        os.kill(os.getpid(), {number})
    return function(*arguments)

setattr(owner, name, signalling)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main())
"""
IN_A_STEP = "sys.modules['quantize.optim.step'].Step, '_run_part'"
IN_A_SAVE = "sys.modules['quantize.pipeline.checkpoints.container'].os, 'fsync'"


def interrupted(number, function, call):
    script = SCRIPT.format(number=int(number), function=function, call=call)
    done = subprocess.run([sys.executable, "-c", script, *RESUMABLE], capture_output=True, text=True)
    assert done.stdout == "" and not Path("out.onnx").exists()
    return done.returncode, done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.full
def test_after_any_interruptions_the_same_command_writes_the_same_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(two_layers(), "model.onnx")
    np.savez("data.npz", **vectors(100))
    assert main(f"{COMMAND} -o whole.onnx --log whole.log".split()) == 0
    whole = json.loads(capsys.readouterr().out)
    assert whole["best_step"] > 20

    saved = "warning: saved step {}; the same command goes on from 'run.ckpt'\n"
    assert interrupted(signal.SIGINT, IN_A_STEP, 7) == (130, saved.format(7) + "interrupted\n")
    assert interrupted(signal.SIGTERM, IN_A_STEP, 6) == (143, saved.format(13) + "terminated\n")
    assert interrupted(signal.SIGKILL, IN_A_SAVE, 1) == (-signal.SIGKILL, "")
    assert list(tmp_path.glob(".onnx-qat-*/run.ckpt"))

    assert main(RESUMABLE) == 0
    resumed = json.loads(capsys.readouterr().out)
    assert resumed["resumed_from"] == 13
    assert resumed | {"resumed_from": 0, "output": "whole.onnx", "latency": whole["latency"]} == whole
    assert Path("out.onnx").read_bytes() == Path("whole.onnx").read_bytes()
    assert logged("out.log") == logged("whole.log")
    assert not list(tmp_path.glob(".*"))
