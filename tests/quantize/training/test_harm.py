import numpy as np

import quantize
from tests.support import normal, parse, run_plain


def test_a_state_that_gains_on_a_large_channel_and_loses_a_small_one_is_not_kept(caplog):
    w = normal(0, 16, 2) * np.array([1, 1e-3], np.float32)
    model = parse("g (float[N, 16] x) => (float[N, 2] y) { y = Gemm (x, w, b) }", w=w, b=[0.0, 0.0])
    data, fresh = {"x": 3 + normal(1, 400, 16)}, {"x": 3 + normal(2, 200, 16)}
    options = {
        "weight_bits": 5,
        "calibrator": "minmax",
        "steps": 30,
        "learning_rate": 2e-3,
        "optimizer": "adam",
    }
    calibrated, trained = (
        quantize.quantize_model(model, data, **options | each) for each in ({"steps": 0}, {})
    )
    assert "training raised the error of 'y'" in caplog.text
    np.testing.assert_array_equal(run_plain(trained, fresh)[0], run_plain(calibrated, fresh)[0])
