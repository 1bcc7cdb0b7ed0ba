"""QuantizeAndDequantizeV4 and its gradient against the specification, on random shapes and attributes."""

import ml_dtypes
import numpy as np
import pytest

import quantize
from quantize import raw_ops
from tests.quantize.operators import draws
from tests.quantize.operators import specification as spec
from tests.quantize.operators.nodes import node_model, open_node
from tests.support import assert_same_bits

each_float = pytest.mark.parametrize("dtype", draws.FLOATS)
# Ranks and axes.
each_layout = pytest.mark.parametrize(("rank", "axis"), [(0, -1), (2, -1), (1, 0), (3, 1), (4, 3)])


@spec.quietly
def draw_inputs(rng, shape, axis, dtype, finite):
    low, high = draws.ranges(rng, shape, None if axis == -1 else axis)
    x = draws.numbers(rng, shape, 2.0**-3, finite)
    if rng.random() < 0.4:
        # Ends that make the scale a power of two, so that the halves of x are true ties.
        low, high = np.full_like(low, -2), np.full_like(high, 1)
    return {"x": x.astype(dtype), "low": low.astype(dtype), "high": high.astype(dtype)}


@pytest.mark.covering
@each_float
@each_layout
@pytest.mark.parametrize("range_given", [0, 1])
def test_forward_matches_the_specification(dtype, rank, axis, range_given, native):
    rng = np.random.default_rng([draws.FLOATS.index(dtype), rank, range_given])
    attributes = {
        "signed_input": int(rng.random() < 0.7),
        "num_bits": int(rng.choice([2, 3, 5, 5, 8, 25, 61])),
        "range_given": range_given,
        "round_mode": str(rng.choice(["HALF_TO_EVEN", "HALF_UP"])),
        "narrow_range": int(rng.integers(2)),
        "axis": axis,
    }
    options = {"threads": 1 + range_given, "opset": int(rng.choice([13, 21])), "ranks": rng.random() < 0.5}
    run = None
    for shape in draws.shapes(rng, rank):
        given = draw_inputs(rng, shape, axis, dtype, finite=not range_given)
        if not range_given:
            # The extreme of a slice that holds both zeros may have either sign.
            x = given["x"] + dtype(0)
            given["x"] = x if attributes["signed_input"] else abs(x)
        run = run or open_node("QuantizeAndDequantizeV4", given, native, **options, **attributes)
        assert_same_bits(run(given)[0], spec.quantize_and_dequantize(*given.values(), **attributes))


@pytest.mark.covering
@each_float
@each_layout
def test_gradient_masks_with_the_bounds_as_passed(dtype, rank, axis, native):
    rng = np.random.default_rng([draws.FLOATS.index(dtype), rank])
    run = None
    for shape in draws.shapes(rng, rank):
        dy = draw_inputs(rng, shape, axis, dtype, finite=False)["x"]
        given = {"dy": dy} | draw_inputs(rng, shape, axis, dtype, finite=False)
        run = run or open_node("QuantizeAndDequantizeV4Grad", given, native, 3, axis=axis, threads=2)
        x = given["x"]
        low, high = (spec.along(given[end], x, None if axis == -1 else axis) for end in ("low", "high"))
        dx, dlow, dhigh = run(given)
        with np.errstate(invalid="ignore"):
            assert_same_bits(dx, dy * ((low <= x) & (x <= high)).astype(dtype))
        assert_same_bits([dlow, dhigh], np.zeros((2, *given["low"].shape), dtype))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_is_widened_and_rounded_as_numpy_does(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        assert_same_bits(raw_ops.QuantizeAndDequantizeV4Grad(every, np.zeros_like(every), 0, 0)[0], every)
        # The pooling gradient adds in the element type, which rounds ties, subnormals and overflows.
        pairs = np.stack([every, np.roll(every, 517)], 1).reshape(-1, 1, 2, 1)
        sums = raw_ops.MaxPoolGradWithArgmax(
            pairs, pairs, np.zeros(pairs.shape, int), [1] * 4, [1] * 4, "VALID"
        )
        assert_same_bits(sums[:, 0, 0, 0], dtype(0) + pairs[:, 0, 0, 0] + pairs[:, 0, 1, 0])


@pytest.mark.covering
@each_float
@pytest.mark.parametrize(("range_given", "mask"), [(1, [0, 1, 1, 0]), (0, [1, 1, 1, 1])])
def test_autodiff_ignores_a_range_that_the_operator_ignores(dtype, range_given, mask, native):
    x = np.array([-2, -1, 0.5, 1.5], dtype)
    given = {"x": x, "low": dtype(-1), "high": dtype(1)}
    model = node_model("QuantizeAndDequantizeV4", given, range_given=range_given)
    model = quantize.gradients(quantize.gradients(model, "y0", ["x", "low"]), "grad/x", "grad/y0", prefix="h")
    dy, ddx = np.array([1, 2, 3, 4], dtype), np.array([5, 6, 7, 8], dtype)
    found = quantize.Session(model, native=native).run(given | {"grad/y0": dy, "h/grad/x": ddx})
    assert_same_bits(found["grad/x"], dy * np.array(mask, dtype))
    assert_same_bits(found["grad/low"], dtype(0))
    assert_same_bits(found["h/grad/y0"], ddx * np.array(mask, dtype))
