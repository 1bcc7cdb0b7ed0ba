"""The real model on the committed sample. docs/accuracy.md has the figures on the whole test set."""

import numpy as np
import onnx
import pytest

import quantize
from models.fashion.get import MODEL, model_inputs
from tests.support import count_kernels, run_plain


@pytest.fixture(scope="module")
def test_images():
    return {"image": model_inputs("test")["image"]}


def predictions(model, feeds, optimize=True):
    return run_plain(model, feeds, optimize)[0].argmax(1)


def test_eight_bits_agree_with_float_and_run_on_integer_kernels(test_images):
    exported = quantize.quantize_model(MODEL, {"image": model_inputs("train")["image"][:128]})
    assert np.mean(predictions(exported, test_images) == predictions(MODEL, test_images)) >= 0.985
    kernels = count_kernels(exported)
    assert (kernels["QLinearConv"], kernels["QLinearAdd"], kernels["QGemm"]) == (17, 3, 1)
    assert (kernels["QuantizeLinear"], kernels["DequantizeLinear"]) == (1, 0)


@pytest.mark.full
def test_training_wins_back_agreement_at_four_bits_and_ships_what_it_trained(test_images):
    data = model_inputs("train")
    prepared = quantize.create_training_graph(MODEL, weight_bits=4, activation_bits=4)
    # Ranges alone, so that the gain is training's and not that of calibration's corrections.
    calibrated = quantize.calibrate(prepared, data, calibrator="mse")
    graph = quantize.create_eval_graph(quantize.train(calibrated, data, steps=60))
    exported = quantize.export(graph)

    wanted = predictions(MODEL, test_images)
    before, after = (
        np.mean(predictions(m, test_images) == wanted) for m in (quantize.export(calibrated), exported)
    )
    assert after >= max(0.94, before + 0.01)
    simulated = quantize.Session(graph).run(test_images)["logits"].argmax(1)
    assert np.mean(simulated == predictions(exported, test_images, optimize=False)) >= 0.998
    assert count_kernels(exported)["QLinearConv"] == 17


def test_the_file_of_four_bits_is_small_and_keeps_its_names(tmp_path):
    data, path = {"image": model_inputs("train")["image"][:16]}, tmp_path / "small.onnx"
    quantize.quantize_model(MODEL, data, weight_bits=4, activation_bits=4, calibrator="minmax", output=path)
    assert path.stat().st_size < 60_000

    def names(file):
        graph = onnx.load(file).graph
        layers = [node for node in graph.node if node.op_type in ("Conv", "Gemm", "Add", "MaxPool")]
        return [each.name for each in (*graph.input, *graph.output, *layers)]

    assert names(path) == names(MODEL)
