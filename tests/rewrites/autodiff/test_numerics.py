"""Points that finite differences cannot check: singularities, ties, masks and other float types."""

import numpy as np
import onnx
import pytest

from tests.rewrites.autodiff.harness import (
    Case,
    Runner,
    assert_close,
    check_gradients,
    check_second_order,
    derive,
    differentiate,
    model_of,
    parse,
    positive,
    small,
)

CONSTANTS = "float zero = {0}, float half = {0.5}, float one = {1}, float two = {2}"


def gradient_at(nodes: str, x: list[float]) -> list[float]:
    """The gradient of sum(y). It also demands a finite Hessian-vector product."""
    model = parse(f"g (float[N] x) => (float[M] y) <{CONSTANTS}> {{ {nodes} }}")
    feeds = {"x": np.float32(x)}
    feeds["grad/y"] = np.ones_like(Runner(model)(feeds)["y"])
    first = differentiate(model, ["y"], ["x"])
    assert np.isfinite(derive(first, feeds, ["grad/x"], ["x"], "second").gradients["second/x"]).all()
    return Runner(first)(feeds)["grad/x"].tolist()


@pytest.mark.parametrize(
    ("branch", "slope"),
    [
        ("Log(x)", 0.25),
        ("Sqrt(x)", 0.25),
        ("Reciprocal(x)", -1 / 16),
        ("Div(two, x)", -1 / 8),
        ("Pow(x, half)", 0.25),
    ],
)
def test_a_branch_that_is_not_taken_may_be_singular(branch: str, slope: float) -> None:
    nodes = f"taken = Greater(x, zero) f = {branch} y = Where(taken, f, x)"
    assert gradient_at(nodes, [-1, 0, 4]) == pytest.approx([1, 1, slope])


def test_a_branch_that_is_not_taken_may_overflow() -> None:
    assert gradient_at("taken = Less(x, one) e = Exp(x) y = Where(taken, e, x)", [0, 200]) == [1, 1]


@pytest.mark.parametrize(
    ("nodes", "x", "expected"),
    [
        ("y = Pow(x, two)", [-3, 0], [-6, 0]),
        ("y = Pow(x, one)", [-3, 0], [1, 1]),
        ("y = Pow(x, zero)", [-3, 0], [0, 0]),
        ("y = Relu(x)", [0, 1], [0, 1]),
        ("y = Abs(x)", [0, -1], [0, -1]),
        ("y = Clip(x, zero, one)", [-1, 0, 1, 2], [0, 1, 1, 0]),
        ("y = Max(x, one)", [0, 1, 2], [0, 0.5, 1]),
        ("y = ReduceMax(x)", [3, 1, 3], [0.5, 0, 0.5]),
        ("y = ReduceL2(x)", [0, 0], [0, 0]),
        ("y = LpNormalization(x)", [0, 0], [0, 0]),
        ("y = ReduceLogSumExp(x)", [-np.inf, 500], [0, 1]),
        ("y = Softplus(x)", [-500, 500], [0, 1]),
        ("y = Mish(x)", [-500, 500], [0, 1]),
        ("y = Elu(x)", [-500, 500], [0, 1]),
        ("y = Celu(x)", [-500, 500], [0, 1]),
    ],
)
def test_special_points(nodes: str, x: list[float], expected: list[float]) -> None:
    assert gradient_at(nodes, x) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("x", [[2, 0, 3], [0, 2, 0], [0, 0, 0]])
def test_a_product_with_zeros(x: list[float]) -> None:
    model = parse("g (float[3] x) => (float[1] y) { y = ReduceProd(x) }")
    check_second_order(check_gradients(model, {"x": np.float32(x)}))


@pytest.mark.parametrize("blocked", [-np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
def test_a_mask_before_softmax(op_type: str, blocked: float) -> None:
    model = parse(f"""
    g (float[3] x, float[3] mask) => (float[2] y) <int64[2] visible = {{0, 2}}> {{
        scores = Add(x, mask)
        p = {op_type}(scores)
        y = Gather(p, visible)
    }}""")
    x = np.float32([0.3, 2, -0.5])
    masked = derive(model, {"x": x, "mask": np.float32([0, blocked, 0])}, ["y"], ["x"])
    without = check_gradients(parse(f"g (float[2] x) => (float[2] y) {{ y = {op_type}(x) }}"), {"x": x[::2]})
    assert_close(masked.gradients["grad/x"], np.insert(without.gradients["grad/x"], 1, 0), 1e-6)
    second = derive(masked.model, masked.feeds, ["grad/x"], ["x"], "second")
    assert np.isfinite(second.gradients["second/x"]).all()


def test_a_row_that_is_masked_throughout_and_then_zeroed() -> None:
    nodes = "p = Softmax(x) empty = IsNaN(p) y = Where(empty, zero, p)"
    assert gradient_at(nodes, [-np.inf, -np.inf]) == [0, 0]


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (Case("Conv", (2, 2, 4, 4), small(3, 2, 3, 3), (3,), strides=[2, 2], pads=[1] * 4), np.float16),
        (Case("LayerNormalization", (2, 5), (5,), (5,)), np.float16),
        (Case("BatchNormalization", (2, 3, 2), (3,), (3,), (3,), positive(3)), np.float16),
        (Case("AveragePool", (1, 2, 5), kernel_shape=[3], pads=[1, 1]), np.float16),
        (Case("Gather", (3, 2), [2, 2, 0]), np.float16),
        (Case("MaxPool", (1, 2, 5), kernel_shape=[2]), np.float16),
        *(
            (Case(name, positive(2, 3)), dtype)
            for name in ["Exp", "Log", "ReduceMean"]
            for dtype in [np.float16, np.float64]
        ),
        (Case("Pow", positive(2, 3), (3,)), np.float64),
        (Case("Gemm", (2, 3), (3, 2), (2,), beta=0.5), np.float64),
    ],
    ids=repr,
)
def test_other_float_types_agree_with_float32(case: Case, dtype: type) -> None:
    model, feeds = case.build()
    expected = derive(model, feeds, case.of, list(feeds))
    feeds = {name: array.astype(dtype) for name, array in feeds.items()}
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    actual = derive(model_of(model.graph.node, feeds, case.of, constants), feeds, case.of, list(feeds))
    for name, gradient in actual.gradients.items():
        assert gradient.dtype == dtype
        assert_close(gradient, expected.gradients[name], 1e-2 if dtype == np.float16 else 1e-5, name)
