"""The six FakeQuantWithMinMax operators against the specification, on random shapes and attributes."""

import numpy as np
import pytest

import quantize
from tests.quantize.operators import draws
from tests.quantize.operators import specification as spec
from tests.quantize.operators.nodes import node_model, open_node
from tests.support import assert_same_bits

each_kind = pytest.mark.parametrize("kind", ["Args", "Vars", "VarsPerChannel"])


@pytest.mark.covering
@each_kind
@pytest.mark.parametrize("rank", [1, 2, 4])
def test_forward_and_gradient_match_the_specification(kind, rank, native):
    rng = np.random.default_rng([rank, len(kind), kind == "Args"])
    grid, axis = draws.grid(rng), -1 if kind == "VarsPerChannel" else None
    fixed = np.float32([-rng.uniform(0, 3), rng.uniform(0.1, 3)])
    options = grid | {"threads": 1 + (rank > 1), "opset": 13 if rank == 2 else 21, "ranks": rank != 4}
    options |= {"min": float(fixed[0]), "max": float(fixed[1])} if kind == "Args" else {}
    forward = gradient = None
    for shape in draws.shapes(rng, rank):
        low, high = fixed if kind == "Args" else draws.ranges(rng, shape, axis)
        x, dy = draws.numbers(rng, shape, spec.nudge(low, high, **grid)[2]), draws.eighths(rng, shape)
        if rng.random() < 0.3:
            dy.flat[:1] = np.inf
        given = {"x": x} if kind == "Args" else {"x": x, "min": low, "max": high}
        name = f"FakeQuantWithMinMax{kind}"
        forward = forward or open_node(name, given, native, **options)
        gradient = gradient or open_node(f"{name}Gradient", {"dy": dy} | given, native, len(given), **options)

        assert_same_bits(forward(given)[0], spec.forward(x, low, high, axis, divide=kind == "Vars", **grid))
        wanted = spec.gradient(dy, x, low, high, axis, **grid)
        for found, expected in zip(gradient({"dy": dy} | given), wanted, strict=False):
            assert_same_bits(found, expected)


@each_kind
def test_gradients_of_first_and_second_order(kind, native):
    rng = np.random.default_rng(0)
    axis = -1 if kind == "VarsPerChannel" else None
    x, dy = 3 * draws.numbers(rng, (40, 9), finite=True), draws.eighths(rng, (40, 9))
    low, high = np.float32([-6, 6]) if kind == "Args" else draws.ranges(rng, x.shape, axis)
    given = {"x": x} if kind == "Args" else {"x": x, "min": low, "max": high}
    first = quantize.gradients(node_model(f"FakeQuantWithMinMax{kind}", given), "y0", list(given))
    second = quantize.gradients(first, [f"grad/{name}" for name in given], "grad/y0", prefix="h")
    seeds = {f"h/grad/{name}": draws.eighths(rng, array.shape) for name, array in given.items()}
    found = quantize.Session(second, native=native).run(given | {"grad/y0": dy} | seeds)

    for name, wanted in zip(given, spec.gradient(dy, x, low, high, axis), strict=False):
        assert_same_bits(found[f"grad/{name}"], wanted)
    slopes = spec.slopes(x, low, high, axis)
    assert all(slope.any() for slope in slopes)
    wanted = sum(seed * slope for seed, slope in zip(seeds.values(), slopes, strict=False))
    np.testing.assert_array_equal(found["h/grad/y0"], wanted)
