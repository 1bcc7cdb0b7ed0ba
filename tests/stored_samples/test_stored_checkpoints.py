"""A run that an earlier release began must go on in this one. The files here are never made again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import quantize
from quantize.pipeline.checkpoints.container import FORMAT_VERSION
from quantize.reconstruction.learner import Learner
from tests.support import run_plain, sqnr_db

SAMPLES = sorted(Path(__file__).parent.glob("checkpoint_v*.ckpt"))
SETTINGS = {"weight_bits": 3, "calibrator": "mse", "steps": 12, "batch_size": 16, "validate_every": 2}
# When this one was saved, the pattern picked every MatMul, and not only the node of that name.
MORE_SETTINGS = {"checkpoint_v1_frozen": {"freeze": ["MatMul"]}}


def test_the_current_version_has_a_sample():
    assert f"checkpoint_v{FORMAT_VERSION}" in [path.stem for path in SAMPLES]


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_a_stored_checkpoint_goes_on_as_the_unbroken_run_did(path, tmp_path):
    recorded, results = np.load(path.with_suffix(".npz")), []
    options = SETTINGS | {"checkpoint": shutil.copy(path, tmp_path), "callbacks": [results.append]}
    options |= MORE_SETTINGS.get(path.stem, {})
    quantize.quantize_model(path.with_suffix(".onnx"), {"x": recorded["x"]}, **options)
    assert [result.step for result in results] == [8, 9, 10, 11, 12]
    # Another processor may round a few weights the other way.
    np.testing.assert_allclose([result.loss for result in results], recorded["losses"][7:], rtol=0.02)


def test_a_stored_reconstruction_goes_on_with_the_last_of_its_three_blocks(tmp_path, monkeypatch):
    path, learn, blocks = Path(__file__).with_name("blocks_v2.ckpt"), Learner.learn, []
    monkeypatch.setattr(Learner, "learn", lambda *arguments: blocks.append(None) or learn(*arguments))
    recorded, model = np.load(path.with_suffix(".npz")), path.with_suffix(".onnx")
    options = {"weight_bits": 2, "reconstruct_steps": 100, "checkpoint": shutil.copy(path, tmp_path)}
    exported = quantize.quantize_model(model, {"x": recorded["x"]}, **options)
    wanted, got = (run_plain(each, {"x": recorded["x"]})[0] for each in (model, exported))
    assert len(blocks) == 1
    assert sqnr_db(wanted, got) > recorded["decibels"] - 0.5
