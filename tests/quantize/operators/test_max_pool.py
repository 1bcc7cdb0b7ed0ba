"""The three pooling operators against the specification, and the gradient of ONNX's MaxPool through them."""

import numpy as np
import pytest
from onnx import helper

import quantize
from tests.quantize.operators import draws
from tests.quantize.operators import specification as spec
from tests.quantize.operators.nodes import model_of, node_model, open_node, run_node
from tests.support import assert_same_bits, count_ops, normal, run_plain

TYPES = [*draws.FLOATS, np.int8, np.uint8, np.int16, np.uint16, np.int32, np.int64]
# These kernels are the same for every instruction set.
kernel_and_body = pytest.mark.parametrize("native", [True, False])


def draw_pool(rng, padding):
    (kh, kw), (sh, sw) = rng.integers(1, 5, 2).tolist(), rng.choice([1, 2, 2, 3, 5], 2).tolist()
    pool = {"ksize": [1, kh, kw, 1], "strides": [1, sh, sw, 1], "padding": padding}
    if padding == "EXPLICIT":
        pool["explicit_paddings"] = [0, 0, *rng.integers([kh, kh, kw, kw]).tolist(), 0, 0]
    return pool | {"include_batch_in_index": int(rng.integers(2))}


def draw_shapes(rng, padding):
    least = 1 if padding == "SAME" else 4
    small = [(2, *rng.integers(least, [9, 20]), channels) for channels in (1, 1, 3, 9)]
    empty = [(0, 4, 4, 2), (2, 4, 4, 0), *([(2, 0, 3, 1), (1, 3, 0, 1)] if padding == "SAME" else [])]
    return [*small, *empty, (1201, 9, 11, 1) if rng.random() < 0.5 else (2, 11, 7, 701)]


def draw_images(rng, shape, dtype):
    """Few distinct numbers, so that most windows have ties."""
    floats = [-np.inf, -np.inf, -1, -0.0, 0.0, 0.0, 1.5, np.inf]
    if dtype in draws.FLOATS:
        return rng.choice(floats, shape).astype(dtype)
    return rng.choice(
        np.array([np.iinfo(dtype).min, 0, 1, np.iinfo(dtype).max - 1, np.iinfo(dtype).max], dtype), shape
    )


@pytest.mark.covering
@kernel_and_body
@pytest.mark.parametrize("seed", range(30))
def test_matches_the_specification(seed, native):
    rng = np.random.default_rng(seed)
    dtype, padding = TYPES[seed % 10 if seed < 20 else seed % 2], ["SAME", "VALID", "EXPLICIT"][seed % 3]
    pool = draw_pool(rng, padding)
    options = pool | {"threads": 1 + seed % 2, "opset": int(rng.choice([13, 21])), "ranks": seed % 4 > 0}
    sessions = {}

    def run(op_type, outputs=1, **given):
        if op_type not in sessions:
            sessions[op_type] = open_node(op_type, given, native, outputs, **options)
        return sessions[op_type](given)

    for shape in draw_shapes(rng, padding):
        x = draw_images(rng, shape, dtype)
        y, argmax, flat = spec.max_pool(x, **pool)
        for found, wanted in zip(run("MaxPoolWithArgmax", 2, x=x), (y, argmax), strict=True):
            assert_same_bits(found, wanted)
        argmax = argmax.astype(np.int32 if seed % 5 == 0 else np.int64)
        # The bodies add 16-bit floats in float32, so only exact sums agree. The other types keep the order.
        exact = dtype in draws.FLOATS[2:] and not native
        dy = (draws.eighths(rng, y.shape) if exact else rng.integers(0, 10**4, y.shape) / 77).astype(
            np.float64
        )
        dy = dy.astype(dtype) if dtype in draws.FLOATS else dy.astype(np.int64).astype(dtype)
        assert_same_bits(
            run("MaxPoolGradWithArgmax", x=x, dy=dy, argmax=argmax)[0], spec.scatter(dy, flat, shape)
        )
        ddx = rng.integers(100, size=shape).astype(dtype)
        assert_same_bits(run("MaxPoolGradGradWithArgmax", x=x, ddx=ddx, argmax=argmax)[0], ddx.take(flat))


@kernel_and_body
def test_a_window_far_larger_than_the_image_costs_nothing(native):
    x = normal(0, 2, 3, 4, 2)
    pool = {"ksize": [1, 2**31 - 1, 2**31 - 1, 1], "strides": [1, 1, 2**31 - 1, 1], "padding": "SAME"}
    (y,) = run_node("MaxPoolWithArgmax", {"x": x}, native, **pool)
    assert_same_bits(y, np.broadcast_to(x.max((1, 2), keepdims=True), (2, 3, 1, 2)))


@kernel_and_body
def test_an_index_that_counts_the_batch_may_lead_into_any_image(native):
    rng = np.random.default_rng(0)
    x, dy = normal(1, 900, 12, 10, 1), normal(2, 900, 6, 5, 1)
    argmax = rng.integers(x.size, size=dy.shape)
    pool = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID", "include_batch_in_index": 1}
    (dx,) = run_node("MaxPoolGradWithArgmax", {"x": x, "dy": dy, "i": argmax}, native, threads=2, **pool)
    assert_same_bits(dx, spec.scatter(dy, argmax, x.shape))
    (ddy,) = run_node("MaxPoolGradGradWithArgmax", {"x": x, "d": x, "i": argmax}, native, threads=2, **pool)
    assert_same_bits(ddy, x.take(argmax))


@kernel_and_body
def test_gradients_up_to_third_order_with_an_int32_argmax(native):
    x, dy, ddx = normal(0, 2, 5, 6, 3), normal(1, 2, 3, 3, 3), normal(2, 2, 5, 6, 3)
    pool = {"ksize": [1, 3, 3, 1], "strides": [1, 2, 2, 1], "padding": "SAME"}
    model = quantize.gradients(
        node_model("MaxPoolWithArgmax", {"x": x}, 2, Targmax=6, **pool), "y0", "x", "a"
    )
    model = quantize.gradients(quantize.gradients(model, "a/x", "a/y0", "b"), "b/a/y0", "b/a/x", "c")
    found = quantize.Session(model, native=native).run({"x": x, "a/y0": dy, "b/a/x": ddx, "c/b/a/y0": 2 * dy})
    _, argmax, flat = spec.max_pool(x, **pool)
    assert_same_bits(found["y1"], argmax.astype(np.int32))
    assert_same_bits(found["a/x"], spec.scatter(dy, flat, x.shape))
    assert_same_bits(found["b/a/y0"], ddx.take(flat))
    assert_same_bits(found["c/b/a/x"], spec.scatter(2 * dy, flat, x.shape))


@pytest.mark.covering
@kernel_and_body
@pytest.mark.parametrize(
    ("expressible", "attributes"),
    [
        (True, {"kernel_shape": [2, 2], "strides": [2, 2]}),
        (True, {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
        (True, {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [2, 0, 1, 1], "ceil_mode": 1}),
        (True, {"kernel_shape": [2, 3], "strides": [3, 2], "ceil_mode": 1}),
        (True, {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "VALID", "ceil_mode": 1}),
        (True, {"kernel_shape": [3, 4], "strides": [2, 3], "auto_pad": "SAME_UPPER", "ceil_mode": 1}),
        (True, {"kernel_shape": [2, 4], "auto_pad": "SAME_LOWER"}),
        (True, {"kernel_shape": [3], "strides": [2], "pads": [1, 0]}),
        (False, {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        (False, {"kernel_shape": [2, 2], "dilations": [2, 1]}),
        (False, {"kernel_shape": [2, 2, 2]}),
    ],
)
def test_onnx_max_pool_sends_gradients_to_the_runtimes_own_winners(expressible, attributes, native):
    rank = len(attributes["kernel_shape"])
    example = {"x": np.zeros((1,) * (2 + rank), np.float32)}
    forward = model_of([helper.make_node("MaxPool", ["x"], ["y", "i"], **attributes)], example, ["y", "i"])
    second = quantize.gradients(quantize.gradients(forward, "y", "x"), "grad/x", "grad/y", prefix="h")
    ops = count_ops(second)
    assert ops["MaxPoolGradWithArgmax"] == ops["MaxPoolGradGradWithArgmax"] == expressible
    session, rng = quantize.Session(second, native=native), np.random.default_rng(0)
    for size in range(4, 10):
        x = rng.integers(4, size=(2, 3, *range(size, size + rank))).astype(np.float32)
        y, winners = run_plain(forward, {"x": x})
        dy, ddx = draws.eighths(rng, y.shape), draws.eighths(rng, x.shape)
        found = session.run({"x": x, "grad/y": dy, "h/grad/x": ddx})
        np.testing.assert_array_equal(found["grad/x"], spec.scatter(dy, winners, x.shape), strict=True)
        np.testing.assert_array_equal(found["h/grad/y"], ddx.take(winners), strict=True)
