"""A run that an earlier release began must go on in this one. The files here are never made again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import quantize
from quantize.pipeline.checkpoints.container import FORMAT_VERSION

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
