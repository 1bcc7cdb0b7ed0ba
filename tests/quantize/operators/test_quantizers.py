"""The three quantizers and FakeQuantizeGrad against the specification, on random shapes and attributes."""

import itertools

import numpy as np
import pytest
from onnx import helper

import quantize
from tests.quantize.operators import draws
from tests.quantize.operators import specification as spec
from tests.quantize.operators.nodes import model_of, node_model, open_node, run_node
from tests.support import assert_same_bits, run_plain

ROUNDINGS = ["tensorflow", "onnx"]
# Ranks and channel axes.
LAYOUTS = [(0, None), (2, None), (1, 0), (2, -1), (3, 1), (4, 0), (4, -2), (3, 2)]
each_layout = pytest.mark.parametrize("seed", range(len(LAYOUTS)))
each_rounding = pytest.mark.parametrize("rounding", ROUNDINGS)


class Trial:
    def __init__(self, seed, rounding, salt):
        self.rng = np.random.default_rng([seed, ROUNDINGS.index(rounding), salt])
        self.rank, self.axis = LAYOUTS[seed]
        self.grid = draws.grid(self.rng, rounding)
        self.attributes = self.grid | ({} if self.axis is None else {"per_channel": 1, "axis": self.axis})
        # Every combination of the three turns up, and each layout meets both of each across the tests.
        opset, threads, ranks = list(itertools.product([13, 21], [1, 2], [True, False]))[
            (seed + 7 * salt) % 8
        ]
        self.options = {"opset": opset, "threads": threads, "ranks": ranks}

    def samples(self, finite):
        for shape in draws.shapes(self.rng, self.rank):
            low, high = draws.ranges(self.rng, shape, self.axis)
            onnx = self.grid["rounding"] == "onnx"
            step = (
                spec.onnx_grid(low, high, **self.grid)[0] if onnx else spec.nudge(low, high, **self.grid)[2]
            )
            x = draws.numbers(self.rng, shape, spec.along(step, np.empty(shape), self.axis), finite)
            yield {"x": x, "min": low, "max": high}

    def run(self, op_type, samples, native, outputs, **attributes):
        samples = list(samples)
        run = open_node(op_type, samples[0], native, outputs, **self.options, **self.attributes, **attributes)
        return [(sample, run(sample)) for sample in samples]

    def forward(self, x, low, high):
        return spec.forward(x, low, high, self.axis, **self.grid)


@pytest.mark.covering
@each_layout
@each_rounding
def test_a_stored_range_is_used_as_it_is(seed, rounding, native):
    trial = Trial(seed, rounding, 0)
    op_type = ["LastValueQuantize", "MovingAvgQuantize"][seed % 2]
    for given, (y, low, high, scale) in trial.run(op_type, trial.samples(False), native, 4, is_training=0):
        assert_same_bits(y, trial.forward(*given.values()))
        np.testing.assert_array_equal([low, high], [given["min"], given["max"]])
        if rounding == "onnx":
            assert_same_bits(scale, spec.onnx_grid(low, high, **trial.grid)[0])


@pytest.mark.covering
@each_layout
@each_rounding
def test_last_value_follows_the_mode_and_the_floor(seed, rounding, native):
    trial = Trial(seed, rounding, 1)
    samples = [
        each
        | {
            "is_training": np.array(mode),
            "floor": np.abs(draws.numbers(trial.rng, each["min"].shape, finite=True)),
        }
        for each in trial.samples(True)
        for mode in (True, False)
    ]
    for given, (y, *ends) in trial.run("LastValueQuantize", samples, native, 3):
        observed = spec.observe(given["x"], trial.axis, **trial.grid)
        low, high = observed if given["is_training"] else (given["min"], given["max"])
        low, high = np.minimum(low, -given["floor"]), np.maximum(high, given["floor"])
        np.testing.assert_array_equal(ends, [low, high])
        assert_same_bits(y, trial.forward(given["x"], low, high))


@pytest.mark.covering
@each_layout
@each_rounding
def test_moving_average_takes_one_step(seed, rounding, native):
    trial = Trial(seed, rounding, 2)
    weight = float(trial.rng.choice([1.0, 0.5, 0.1, 0.001]))
    samples = []
    for index, each in enumerate(trial.samples(True)):
        step = np.float32(trial.rng.integers(200))
        hidden = {
            "min_biased": -abs(each["min"]),
            "min_step": step,
            "max_biased": abs(each["max"]),
            "max_step": step + 1,
        }
        samples.append(each | {"is_training": np.array(index % 3 != 1) if seed % 2 else None} | hidden)
    for given, (y, low, high, _, *hidden) in trial.run(
        "MovingAvgQuantize", samples, native, 8, ema_weight=weight
    ):
        wanted = [[given[end], given[f"{end}_biased"], given[f"{end}_step"]] for end in ("min", "max")]
        if given["is_training"] is None or given["is_training"]:
            observed = spec.observe(given["x"], trial.axis, **trial.grid)
            wanted = [
                spec.average(end, *state[1:], weight) for end, state in zip(observed, wanted, strict=True)
            ]
        np.testing.assert_equal([[low, *hidden[:2]], [high, *hidden[2:]]], wanted)
        assert_same_bits(y, trial.forward(given["x"], low, high))


@pytest.mark.covering
@each_layout
@each_rounding
def test_gradient_matches_its_formulas(seed, rounding, native):
    trial = Trial(seed, rounding, 3)
    drawn = itertools.chain(trial.samples(True), trial.samples(False))
    samples = [{"dy": draws.eighths(trial.rng, each["x"].shape)} | each for each in drawn]
    for given, (dx, *dends) in trial.run("FakeQuantizeGrad", samples, native, 3):
        wanted_dx, *wanted = spec.gradient(*given.values(), trial.axis, **trial.grid)
        assert_same_bits(dx, wanted_dx)
        rounding_noise = 1e-6 * max(given["x"].size / max(given["min"].size, 1), 1)
        np.testing.assert_allclose(
            dends, wanted, rtol=0, atol=rounding_noise * (rounding == "onnx"), strict=True
        )


@pytest.mark.covering
@pytest.mark.parametrize("seed", [1, 2, 4])
@each_rounding
def test_first_and_second_order_through_a_stored_range(seed, rounding, native):
    trial = Trial(seed, rounding, 4)
    given = next(trial.samples(True))
    options = {"opset": trial.options["opset"], "is_training": 0, **trial.attributes}
    first = quantize.gradients(node_model("LastValueQuantize", given, **options), "y0", list(given))
    second = quantize.gradients(first, [f"grad/{name}" for name in given], ["grad/y0", "x"], prefix="h")
    dy = draws.eighths(trial.rng, given["x"].shape)
    seeds = {f"h/grad/{name}": draws.eighths(trial.rng, array.shape) for name, array in given.items()}
    found = quantize.Session(second, native=native).run(given | {"grad/y0": dy} | seeds)

    for name, wanted in zip(given, spec.gradient(dy, *given.values(), trial.axis, **trial.grid), strict=True):
        np.testing.assert_allclose(found[f"grad/{name}"], wanted, atol=1e-4)
    of_x, of_min, of_max = spec.slopes(*given.values(), trial.axis, **trial.grid)
    ddx, ddmin, ddmax = seeds.values()
    wanted = (
        ddx * of_x + spec.along(ddmin, dy, trial.axis) * of_min + spec.along(ddmax, dy, trial.axis) * of_max
    )
    np.testing.assert_allclose(found["h/grad/y0"], wanted, atol=1e-5)
    assert not found["h/x"].any()


def test_only_a_stored_end_that_was_used_has_a_gradient(native):
    x = np.float32([-3, -3, 0, 3])
    given = {
        "x": x,
        "min": np.float32(-2),
        "max": np.float32(0.5),
        "is_training": np.False_,
        "floor": np.float32(1),
    }
    model = quantize.gradients(node_model("LastValueQuantize", given), "y0", ["min", "max"])
    session = quantize.Session(model, native=native)
    for mode, wanted in [(False, [2, 0]), (True, [0, 0])]:
        found = session.run(given | {"is_training": mode, "grad/y0": np.ones_like(x)})
        assert [found["grad/min"], found["grad/max"]] == wanted


@pytest.mark.every_instruction_set
@pytest.mark.parametrize("seed", range(3))
@each_rounding
def test_fixed_quantize(seed, rounding, native):
    trial = Trial(1, rounding, 5 + seed)
    low, high = np.float32(-trial.rng.uniform(0, 3)), np.float32(trial.rng.uniform(0.1, 3))
    samples = [{"x": each["x"]} for each in trial.samples(False)]
    for given, (y,) in trial.run("FixedQuantize", samples, native, 1, min=float(low), max=float(high)):
        assert_same_bits(y, spec.forward(given["x"], low, high, divide=False, **trial.grid))


@pytest.mark.covering
@pytest.mark.parametrize(("bits", "symmetric"), [(8, 0), (8, 1), (16, 0), (16, 1)])
@pytest.mark.parametrize("axis", [None, 1])
def test_onnx_rounding_is_quantize_linear_then_dequantize_linear(bits, symmetric, axis, native):
    rng = np.random.default_rng(bits + symmetric)
    grid = {"num_bits": bits, "symmetric": symmetric, "rounding": "onnx"}
    shape = (5, 33, 61)
    low, high = draws.ranges(rng, shape, axis)
    scale, zero_point, _ = spec.onnx_grid(low, high, **grid)
    x = draws.numbers(rng, shape, spec.along(scale, np.empty(shape), axis), finite=True)
    layout = {} if axis is None else {"per_channel": 1, "axis": axis}
    (y,) = run_node(
        "LastValueQuantize", {"x": x, "min": low, "max": high}, native, is_training=0, **grid, **layout
    )

    feeds = {"x": x, "s": scale, "z": zero_point.astype(f"{'int' if symmetric else 'uint'}{bits}")}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], axis=1),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"], axis=1),
    ]
    feeds = {name: np.asarray(array) for name, array in feeds.items()}
    assert_same_bits(y, run_plain(model_of(nodes, feeds, ["y"], opset=21), feeds, optimize=False)[0])
