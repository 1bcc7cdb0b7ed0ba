import json

import numpy as np
import onnx
import pytest

import quantize
from tests.quantize.calibration.networks import pictures, tokens, uneven_stem, uneven_tokens
from tests.support import count_kernels, initializers, run_plain, small_cnn, sqnr_db


def test_wide_products_get_dynamic_activations_and_the_summary_claims_nothing(run, folder):
    onnx.save(uneven_tokens(), "float.onnx")
    status, out, err = run("quantize float.onnx -o small.onnx")
    assert (status, err, "not measured" in out, "Agreement" in out) == (0, "", True, False)
    report = json.loads(run("quantize float.onnx -o small.onnx --json")[1])
    assert (report["measured_on"], report["precision"]) == (
        "nothing",
        {"first": "dynamic", "second": "dynamic"},
    )
    assert report["output_bytes"] < report["float_bytes"] / 3
    assert count_kernels("small.onnx")["MatMulIntegerToFloat"] == 2
    assert sqnr_db(run_plain("float.onnx", tokens(8))[0], run_plain("small.onnx", tokens(8))[0]) > 28


def test_convolutions_run_as_in_the_float_model():
    model, exported = uneven_stem(), quantize.quantize_model(uneven_stem())
    assert [each.dtype for each in initializers(exported).values() if each.squeeze().ndim > 1] == [
        np.int8
    ] * 3
    assert count_kernels(exported) == count_kernels(model)
    assert sqnr_db(run_plain(model, pictures(8))[0], run_plain(exported, pictures(8))[0]) > 33


@pytest.mark.parametrize(
    "options",
    [
        {"weight_bits": 4, "block_size": 32},
        {"target": "openvino"},
        {"format": "qoperator"},
        {"min_agreement": 0},
    ],
    ids=str,
)
def test_options_that_need_no_samples(options):
    model, exported = uneven_tokens(), quantize.quantize_model(uneven_tokens(), **options)
    assert sqnr_db(run_plain(model, tokens(8))[0], run_plain(exported, tokens(8))[0]) > 14


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 5},
        {"activation_bits": 8},
        {"reconstruct": True},
        {"calibrator": "minmax"},
        {"min_agreement": 0.9},
        {"mean": [0.5]},
        {"freeze": ["stem/*"]},
        {"target": "tensorflow"},
    ],
    ids=str,
)
def test_options_that_need_samples_are_refused(options):
    with pytest.raises(quantize.QuantizeError, match="pass --data"):
        quantize.quantize_model(small_cnn(), **options)
