"""A run that an earlier release began must go on in this one. The files here are never made again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import quantize
from quantize.pipeline.checkpoints.container import FORMAT_VERSION

SAMPLES = sorted(Path(__file__).parent.glob("checkpoint_v*.ckpt"))
SETTINGS = {"weight_bits": 3, "calibrator": "mse", "steps": 12, "batch_size": 16, "validate_every": 2}
MORE_SETTINGS = {
    # When this one was saved, the pattern picked every MatMul, and not only the node of that name.
    "checkpoint_v1_frozen": {"freeze": ["MatMul"]},
    # This one stopped between two blocks, and the others after step 7.
    "checkpoint_v2_blocks": {"reconstruct_steps": 20},
}


def test_the_current_version_has_a_sample():
    assert f"checkpoint_v{FORMAT_VERSION}" in [path.stem for path in SAMPLES]


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_a_stored_checkpoint_goes_on_as_the_unbroken_run_did(path, tmp_path):
    recorded, results = np.load(path.with_suffix(".npz")), []
    options = SETTINGS | {"checkpoint": shutil.copy(path, tmp_path), "callbacks": [results.append]}
    options |= MORE_SETTINGS.get(path.stem, {})
    quantize.quantize_model(path.with_suffix(".onnx"), {"x": recorded["x"]}, **options)
    done = 0 if "reconstruct_steps" in options else 7
    assert [result.step for result in results] == list(range(done + 1, 13))
    # Another processor may round a few weights the other way.
    np.testing.assert_allclose([result.loss for result in results], recorded["losses"][done:], rtol=0.02)
