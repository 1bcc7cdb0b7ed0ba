"""Loop, in the forms that exporters write."""

import numpy as np
import pytest
from onnx.numpy_helper import from_array

import quantize
from rewrites.autodiff import NoGradientError
from tests.rewrites.autodiff.harness import (
    check_gradients,
    check_second_order,
    derive,
    differentiate,
    draw_inputs,
    parse,
)
from tests.selection import full_only
from tests.support import normal

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 nine = {9}, bool yes = {1}, int64[1] first = {0},
    int64[2] cell = {1, 1}, float limit = {6}>"""


def appending(join, shape, item="Identity(next)"):
    return f"""
    g (float[N, 2] start, float[2, 2] w, int64 steps) => (float[{shape}] ys, float[N, 2] last) CONSTANTS {{
        empty = SequenceEmpty()
        list, last = Loop(steps, yes, empty, start) <body = step (
            int64 t, bool go, seq(float) old, float[N, 2] h
        ) => (bool again, seq(float) new, float[N, 2] next) {{
            again = Identity(go)
            product = MatMul(h, w)
            next = Tanh(product)
            item = {item}
            new = SequenceInsert(old, item)
        }}>
        ys = ConcatFromSequence <{join}> (list)
    }}"""


LOOPS = {
    "trip count, captured weight and scan output": """
    g (float[N, 2] start, float[3, N, 2] xs, float[2, 2] w, int64 steps)
    => (float[N, 2] last, float[T, N, 2] ys) CONSTANTS {
        last, ys = Loop(steps, yes, start) <body = step (int64 t, bool go, float[N, 2] h)
        => (bool again, float[N, 2] next, float[N, 2] y) {
            again = Identity(go)
            x = Gather(xs, t)
            product = MatMul(h, w)
            sum = Add(product, x)
            next = Tanh(sum)
            y = Mul(next, h)
        }>
    }""",
    "counter, and a state that is scattered by the step": """
    g (float[3, 2] xs, float[2] start, float[3, 2] buffer, int64 steps) => (float[3, 2] ys) CONSTANTS {
        begins = Less(zero, steps)
        count, last, ys = Loop(nine, begins, zero, start, buffer) <body = step (
            int64 t, bool go, int64 i, float[?] h, float[?, ?] old
        ) => (bool again, int64 j, float[?] next, float[?, ?] new) {
            j = Add(i, one)
            again = Less(j, steps)
            x = Gather(xs, i)
            product = Mul(h, x)
            next = Sin(product)
            place = Reshape(i, cell)
            row = Unsqueeze(next, first)
            new = ScatterND(old, place, row)
        }>
    }""",
    "growing state, and a condition on its values": """
    g (float[1, 2] start, float[2] w) => (float[T, 2] ys) CONSTANTS {
        ys = Loop(, yes, start) <body = step (int64 t, bool go, float[?, 2] old) => (bool again, float[?, 2] new) {
            sum = ReduceSum(old, first)
            product = Mul(sum, w)
            row = Cos(product)
            new = Concat <axis = 0> (old, row)
            total = ReduceSum <keepdims = 0> (new)
            again = Less(total, limit)
        }>
    }""",
    "no state, and a step that is a vector": """
    g (float[3, 2] xs, int64 steps) => (float[T, 1, 2] ys) CONSTANTS {
        ys = Loop(steps, yes) <body = step (int64[1] t, bool go) => (bool again, float[1, 2] y) {
            again = Identity(go)
            x = Gather(xs, t)
            y = Sin(x)
        }>
    }""",
    "nested, without a condition or shapes": """
    g (float[2] start, float[2] w, int64 steps) => (float[2] last) CONSTANTS {
        last = Loop(steps, , start) <body = outer (int64 t, bool go, float[] h) => (bool again, float[] next) {
            again = Identity(go)
            next = Loop(t, yes, h) <body = inner (int64 u, bool on, float[] g) => (bool more, float[] then) {
                more = Identity(on)
                product = Mul(g, w)
                then = Cos(product)
            }>
        }>
    }""",
    "stacked list": appending("axis = 1, new_axis = 1", "N, T, 2"),
    "concatenated list": appending("axis = -1", "N, T"),
}


def loop(text, steps=3):
    model = parse(text.replace("CONSTANTS", CONSTANTS))
    counts = {each.name: np.array(steps) for each in model.graph.input if each.name == "steps"}
    return model, draw_inputs(model) | counts


@pytest.mark.parametrize("name", LOOPS)
def test_first_order(name):
    check_gradients(*loop(LOOPS[name]))


@pytest.mark.parametrize("name", [next(iter(LOOPS)), *map(full_only, list(LOOPS)[1:])])
def test_second_order(name):
    check_second_order(check_gradients(*loop(LOOPS[name])))


def test_a_loop_that_never_runs():
    found = derive(*loop(next(iter(LOOPS.values())), steps=0), ["last"], ["start", "w"])
    np.testing.assert_array_equal(found.gradients["grad/start"], found.feeds["grad/last"])
    assert not found.gradients["grad/w"].any()


def test_a_list_that_is_read_within_the_loop_is_refused():
    model, _ = loop(appending("axis = 0, new_axis = 1", "T, N, 2", "Mul(next, h) size = SequenceLength(old)"))
    with pytest.raises(NoGradientError, match="'old' is a sequence"):
        differentiate(model, ["last"], ["w"])


@pytest.mark.full
def test_training_reaches_the_weights_in_and_before_a_loop(caplog):
    model, _ = loop("""
    g (float[N, 8] x) => (float[N, 8] y) CONSTANTS {
        start = MatMul(x, v)
        y = Loop(nine, yes, start) <body = step (int64 t, bool go, float[?, 8] h) => (bool again, float[?, 8] next) {
            again = Identity(go)
            product = MatMul(h, w)
            next = Tanh(product)
        }>
    }""")
    model.graph.initializer.extend(
        from_array(normal(i, 8, 8, scale=0.4), name) for i, name in enumerate("vw")
    )
    graph = quantize.create_training_graph(model, weight_bits=4)
    trainer = quantize.Trainer(
        graph, normal(2, 32, 8), quantize.TrainOptions(steps=1, batch_size=8), threads=1
    )
    assert {"v", "w"} <= trainer._run.fit.program.trained.keys()
    assert np.isfinite(trainer.step().loss)
