"""What a user stored with any release must open in this one. The files here are never made again."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import quantize
from quantize.graph.record import FORMAT_VERSION
from tests.support import count_kernels, images, run_plain, small_cnn, sqnr_db

FOLDER = Path(__file__).parent
SAMPLES = sorted(FOLDER.glob("graph_v*.onnx"))


def test_the_current_version_has_a_sample():
    assert any(path.name.startswith(f"graph_v{FORMAT_VERSION}_") for path in SAMPLES)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_a_stored_graph_runs_trains_and_exports(path):
    recorded = np.load(path.with_suffix(".npz"))
    data = {"image": recorded["image"]}
    assert sqnr_db(recorded["in_training"], quantize.Session(path).run(data)["logits"]) > 50
    assert sqnr_db(recorded["exported"], run_plain(quantize.export(path), data, optimize=False)[0]) > 50
    trained = quantize.export(quantize.train(path, images(64), steps=5))
    assert sqnr_db(run_plain(small_cnn(), data)[0], run_plain(trained, data)[0]) > 15


def test_a_later_version_is_refused():
    model = onnx.load(SAMPLES[0])
    next(entry for entry in model.graph.metadata_props if entry.key.endswith("format_version")).value = "99"
    with pytest.raises(quantize.QuantizeError, match="upgrade onnx-qat"):
        quantize.export(model)


def test_a_stored_graph_with_dynamic_activations_still_exports_to_integer_kernels():
    recorded, exported = np.load(FOLDER / "dynamic_v1.npz"), quantize.export(FOLDER / "dynamic_v1.onnx")
    assert sqnr_db(recorded["exported"], run_plain(exported, {"x": recorded["x"]})[0]) > 40
    assert count_kernels(exported)["MatMulIntegerToFloat"] == 2


def test_a_stored_graph_for_qnn_with_float_attention_exports():
    """Where the HTP's simulator is installed, the export also compiles it."""
    recorded, exported = np.load(FOLDER / "qnn_v1.npz"), quantize.export(FOLDER / "qnn_v1.onnx")
    assert (
        sqnr_db(recorded["exported"], run_plain(exported, {"ids": recorded["ids"]}, optimize=False)[0]) > 40
    )
