"""The float8 rounding against ml_dtypes, and against onnxruntime's own QuantizeLinear."""

import ml_dtypes
import numpy as np
import pytest

from quantize import QuantizeError
from quantize.operators.grid import FLOAT8, NUMPY
from rewrites.program import RunError
from tests.quantize.operators.nodes import run_node, run_unchecked
from tests.support import assert_same_bits, normal, parse, run_plain

LEVELS = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
TIES = (LEVELS[1:] + LEVELS[:-1]) / 2
MAGNITUDES = np.concatenate([LEVELS, TIES, np.nextafter(TIES, 0), np.nextafter(TIES, 500), [464, 465, 1e30]])
STEPS = np.concatenate([MAGNITUDES, -MAGNITUDES]).astype(np.float32)


def nearest(steps):
    return steps.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) + 0


def with_range(x, high):
    return {"x": x, "min": np.float32(-high), "max": np.float32(high)}


def test_every_level_and_every_tie(native):
    (y,) = run_node("LastValueQuantize", with_range(STEPS, 448), native, is_training=0, **FLOAT8.attributes())
    assert_same_bits(y, nearest(STEPS))
    assert_same_bits(FLOAT8.fake_quantize(NUMPY, STEPS, np.float32(-448), np.float32(448)), y)


def test_it_equals_a_pair(native):
    x, scale = normal(0, 1000) ** 3, np.float32(7.3) / np.float32(448)
    pair = parse(
        "g (float[N] x) => (float[N] y) { q = QuantizeLinear (x, s, z) y = DequantizeLinear (q, s, z) }",
        19,
        s=scale,
        z=np.zeros((), ml_dtypes.float8_e4m3fn),
    )
    (y,) = run_node("LastValueQuantize", with_range(x, 7.3), native, is_training=0, **FLOAT8.attributes())
    np.testing.assert_array_equal(y, run_plain(pair, {"x": x}, optimize=False)[0])


def test_the_gradient_passes_up_to_the_last_tie(native):
    x = STEPS[np.abs(STEPS) < 1000]
    dy, inside = normal(0, len(x)), np.abs(x) <= 464
    dx, dmin, dmax = run_node(
        "FakeQuantizeGrad", {"dy": dy} | with_range(x, 448), native, 3, **FLOAT8.attributes()
    )
    np.testing.assert_array_equal(dx, dy * inside)
    of_scale = dy.astype(np.float64) @ (nearest(x) - x * inside)
    np.testing.assert_allclose([dmin, dmax], [-of_scale / 896, of_scale / 896], rtol=1e-4)


def test_it_has_eight_bits():
    attributes = FLOAT8.attributes() | {"num_bits": 4}
    with pytest.raises(QuantizeError, match="float8 has 8 bits"):
        run_node("LastValueQuantize", with_range(STEPS, 1), True, **attributes)
    with pytest.raises(RunError, match="float8 needs"):
        run_unchecked("LastValueQuantize", with_range(STEPS, 1), **attributes)
