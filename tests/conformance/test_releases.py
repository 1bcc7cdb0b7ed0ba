"""Exports in older releases of onnxruntime and in onnxruntime-web, which `.ci/run` installs.

ONNX_QAT_OLD_RUNTIMES names a folder with one folder of packages for each release, such as 1.17.
ONNX_QAT_WEB_RUNTIMES names one with a folder for each release in which npm installed onnxruntime-web.
"""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import quantize
from quantize.targets.releases import oldest_release
from tests.conformance.patterns import ROWS
from tests.conformance.running import Trial

_VARIABLES = ("ONNX_QAT_OLD_RUNTIMES", "ONNX_QAT_WEB_RUNTIMES")
pytestmark = pytest.mark.skipif(
    not all(map(os.getenv, _VARIABLES)), reason=f"needs {' and '.join(_VARIABLES)}"
)

_NAMES = (
    *("Conv, depthwise", "ConvTranspose", "Residual Add", "Squeeze and excitation", "Clip", "GRU"),
    *("Attention, added mask", "Gelu, with Erf", "Embedding table", "tied_embedding", "gemm_alpha_beta"),
    *("Layer norm, spelled out", "if_branches", "opset11_softmax"),
)
_SETTINGS = (
    {},
    {"weight_bits": 4, "activation_bits": 6},
    {"activation_bits": 16},
    {"weight_bits": 4, "block_size": 16},
    {"weight_bits": 8, "block_size": 16},
    {"weight_bits": 4, "format": "qoperator"},
)


def in_wheel(packages, trials, folder):
    request, reply = folder / "request.pickle", folder / "reply.pickle"
    # Lists, because NumPy 1 cannot read the pickles of NumPy 2.
    feeds = [{k: (x.dtype.name, x.tolist()) for k, x in each.batches[0].items()} for each in trials]
    request.write_bytes(
        pickle.dumps([(str(each.path), feed) for each, feed in zip(trials, feeds, strict=True)])
    )
    script = Path(__file__).with_name("in_old_wheel.py")
    subprocess.run(
        [sys.executable, "-S", script, request, reply],
        env=os.environ | {"PYTHONPATH": str(packages)},
        check=True,
    )
    return pickle.loads(reply.read_bytes())


def in_browser_runtime(packages, trials, folder):
    feeds = [
        {
            k: {"type": x.dtype.name, "dims": x.shape, "data": x.ravel().tolist()}
            for k, x in each.batches[0].items()
        }
        for each in trials
    ]
    request, reply = folder / "request.json", folder / "reply.json"
    request.write_text(json.dumps([[str(each.path), feed] for each, feed in zip(trials, feeds, strict=True)]))
    script = Path(__file__).with_name("in_web.cjs")
    subprocess.run(["node", script, packages, request, reply], check=True, capture_output=True)
    return json.loads(reply.read_text())


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    """Each setting as it is by default, and as it is for 1.17."""
    folder, found = tmp_path_factory.mktemp("releases"), []
    for number, row in enumerate(row for row in ROWS if row.name in _NAMES):
        for options in (_SETTINGS[(number + turn) % len(_SETTINGS)] for turn in (0, 2, 3)):
            for release in (None, "1.17"):
                path = folder / f"{len(found)}.onnx"
                found.append(Trial.of(row, path, calibrator="minmax", min_runtime=release, **options))
    return found


def assert_loads_just_as_claimed(release, trials, results):
    claims = [oldest_release(quantize.load(each.path))[0] for each in trials]
    assert set(claims[1::2]) == {17} and len(set(claims)) > 3
    for trial, claim, result in zip(trials, claims, results, strict=True):
        assert isinstance(result, dict) == (claim <= release), (trial.path, release, claim, str(result)[:300])
        if isinstance(result, dict):
            plain = trial.in_onnxruntime(optimize=False)[:1]
            got = [{name: np.reshape(result[name], y.shape) for name, y in plain[0].items()}]
            assert trial.sqnr_db(got, plain) >= min(
                trial.sqnr_db(trial.in_onnxruntime(optimize=False)) - 5, 35
            )


def test_each_release_loads_just_the_files_that_claim_it(trials, tmp_path):
    for variable, run in zip(_VARIABLES, (in_wheel, in_browser_runtime), strict=True):
        for packages in sorted(Path(os.environ[variable]).iterdir()):
            release = int(packages.name.split(".")[1])
            assert_loads_just_as_claimed(release, trials, run(packages, trials, tmp_path))
