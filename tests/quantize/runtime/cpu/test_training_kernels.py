import numpy as np
import onnx_ir as ir
import pytest

from quantize import Session
from quantize.graph.files import open_model
from quantize.optim.optimizers import LearningRate, add_optimizer
from quantize.optim.settings import FitSettings
from quantize.runtime.backend import Backend
from quantize.runtime.cpu.backend import CpuBackend
from quantize.runtime.cpu.lowering import lowered
from quantize.runtime.state import State
from rewrites.builder import Builder
from tests.quantize.runtime.cpu.differentiated import Differentiated, model_of
from tests.support import count_ops, normal, parse

NUMBERS = {"root": 2**0.5, "inverse": 0.5**0.5, "one": 1.0, "half": 0.5}


def differentiated(body, inputs, opset=18, **weights):
    return Differentiated(model_of(body, inputs, opset, **weights), inputs)


@pytest.mark.parametrize(
    "body",
    [
        "y = Gelu (x)",
        "a = Div (x, root) e = Erf (a) b = Add (e, one) c = Mul (x, b) y = Mul (c, half)",
        "a = Mul (inverse, x) e = Erf (a) b = Add (one, e) c = Mul (half, b) y = Mul (c, x)",
        "a = Div (x, root) e = Erf (a) b = Add (e, one) c = Mul (x, half) y = Mul (c, b)",
    ],
)
def test_gelu_in_each_spelling(body, instruction_set):
    layer = differentiated(body, {"x": np.linspace(-14, 14, 1001, dtype=np.float32)}, 20, **NUMBERS)
    assert (layer.operators["ExactGeluGrad"], layer.operators["Erf"]) == (1, 0)
    layer.check(1e-6)


@pytest.mark.parametrize(
    "body",
    [
        'y = Gelu <approximate = "tanh"> (x)',
        "a = Div (x, inverse) e = Erf (a) b = Add (e, one) c = Mul (x, b) y = Mul (c, half)",
        "a = Div (x, root) e = Erf (a) b = Add (e, one) c = Mul (a, b) y = Mul (c, half)",
        "y = Softmax <axis = 0> (x)",
        "y = LayerNormalization <axis = 0> (x, x)",
    ],
)
def test_near_misses_keep_their_standard_operators(body):
    layer = differentiated(body, {"x": normal(0, 3, 5)}, 20, **NUMBERS)
    assert not {"ExactGeluGrad", "SoftmaxGrad", "LayerNormGrad"} & set(layer.operators)
    layer.check()


@pytest.mark.parametrize("shape", [(3,), (2, 5, 37), (1100, 64)], ids=str)
def test_softmax_and_layer_normalization(shape, instruction_set):
    inputs = {"x": 3 + normal(0, *shape), "scale": normal(1, shape[-1]), "bias": normal(2, shape[-1])}
    layer = differentiated("n = LayerNormalization <epsilon = 0.01> (x, scale, bias) y = Softmax (n)", inputs)
    assert layer.operators["LayerNormGrad"] == layer.operators["SoftmaxGrad"] == 1
    layer.check(1e-5)


def test_a_row_that_attention_masks_throughout_has_no_gradient(instruction_set):
    body = "m = Add (x, mask) p = Softmax (m) n = IsNaN (p) y = Where (n, zero, p)"
    layer = differentiated(body, {"x": normal(0, 2, 5)}, mask=[[0.0], [-np.inf]], zero=0.0)
    layer.check()
    assert not layer.on_kernels()["dx"][1].any()


@pytest.mark.parametrize("shape", [(1, 1), (7, 5, 19), (3000, 33), (3, 9000)], ids=str)
def test_the_gradient_of_a_bias(shape, instruction_set):
    layer = differentiated("y = Add (x, b)", {"x": normal(0, *shape), "b": normal(1, shape[-1])})
    assert layer.operators["ReduceRows"] == 1
    layer.check()


@pytest.mark.every_instruction_set
@pytest.mark.parametrize(
    ("kind", "reduce"), [("Min", np.min), ("Max", np.max), ("SumSquare", lambda x, axis: (x**2).sum(axis))]
)
def test_a_reduction_of_each_channel(kind, reduce, instruction_set):
    model = parse(f"""g (float[N, T, 33] x) => (float[33] y, float total) {{
        y = Reduce{kind} <axes = [0, 1], keepdims = 0> (x) total = ReduceSum <keepdims = 0> (x)
    }}""")
    assert count_ops(lowered(open_model(model)))["ReduceRows"] == 1
    for x in (2 + normal(0, 1, 3, 33), normal(1, 3, 1001, 33) - 9):
        x[0, 1, 5] = np.nan
        np.testing.assert_allclose(
            Session(model).run({"x": x})["y"], reduce(x.astype("f8"), (0, 1)), rtol=1e-5
        )


@pytest.mark.parametrize("indices", [3, [[0, -1, 3], [3, 699, 3]]], ids=str)
def test_the_gradient_of_an_embedding(indices):
    layer = differentiated("y = Gather (table, i)", {"table": normal(0, 700, 101)}, i=np.int32(indices))
    assert layer.operators["GatherGrad"] == 1
    layer.check()


@pytest.mark.parametrize(
    ("attributes", "is_plain"), [("is_causal = 0", True), ("scale = 0.7", True), ("is_causal = 1", False)]
)
def test_plain_attention_is_spelled_out(attributes, is_plain):
    inputs = {"q": normal(0, 2, 3, 5, 4), "k": normal(1, 2, 3, 5, 4), "v": normal(2, 2, 3, 5, 7)}
    layer = differentiated(f"y = Attention <{attributes}> (q, k, v)", inputs, 23)
    assert layer.operators["Attention"] == (not is_plain)
    layer.check()


@pytest.mark.parametrize(("chosen", "is_dropped"), [("a", True), ("b", False)])
def test_a_constant_choice_is_dropped_unless_it_broadcasts(chosen, is_dropped):
    inputs = {"a": normal(0, 2, 3), "b": normal(1, 3)}
    choice = f"c = Constant <value = bool {{{int(chosen == 'a')}}}> () w = Where (c, a, b)"
    layer = differentiated(f"{choice} m = Mul (w, a) y = Mul (m, b)", inputs)
    assert (layer.operators["Where"] == 0) == is_dropped
    layer.check()


def after_three_steps(rate, read_by_standard_operator, backend):
    op = Builder(ir.Graph([], [], nodes=[], opset_imports={"": 18}, name="update"))
    w, state = op.initializer("w", normal(0, 5, 3, 21)), State()
    gradient = op.input("gradient", like=w)
    if read_by_standard_operator:
        op.output("seen", op.Neg(w))
    add_optimizer(
        op, state, {w: gradient}, {"w": LearningRate(rate, True)}, FitSettings(steps=5, batch_size=1), backend
    )
    op.graph.outputs.extend(state.completion_flags)
    model, store = ir.Model(op.graph, ir_version=10), backend.allocate(state)
    program = backend.open(model, [store], state.updates)
    for step in range(3):
        program.run({"gradient": normal(step, 5, 3, 21) * np.logspace(-9, 3, 21, dtype=np.float32)})
    return store.current, state.in_place, count_ops(model)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("rate_shape", [(), (5, 1, 1), (3, 1), (1, 1, 21)], ids=str)
def test_adam_in_one_kernel_and_in_place_only_if_nothing_else_reads(rate_shape, shared, instruction_set):
    rate = np.asarray(np.abs(normal(9, *rate_shape, scale=0.1)))
    got, in_place, counts = after_three_steps(rate, shared, CpuBackend(1))
    wanted, _, standard_counts = after_three_steps(rate, shared, Backend(1))
    assert (counts["AdamUpdate"], standard_counts["AdamUpdate"], "w" in in_place) == (1, 0, not shared)
    for name, array in wanted.items():
        np.testing.assert_allclose(got[name], array, rtol=1e-4, atol=1e-6 if name == "w" else 0)
