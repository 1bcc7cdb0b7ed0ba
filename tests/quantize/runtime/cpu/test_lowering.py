import numpy as np
import pytest

import quantize
from quantize import Session, quant_ops
from quantize.runtime.cpu.lowering import lowered
from tests.quantize.runtime.cpu.differentiated import Differentiated, model_of
from tests.support import as_proto, assert_same_bits, count_ops, images, normal, small_cnn

INPUTS = {"x": normal(0, 3, 4, 7, 6), "w": normal(1, 19, 4, 1, 1, scale=0.5)}
VECTOR = {"v": normal(2, 19, 1, 1)}
STATISTICS = {"gamma": normal(3, 19), "beta": normal(4, 19), "mean": normal(5, 19)}
STATISTICS["variance"] = 1 + normal(6, 19) ** 2


def after_convolution(body, inputs=None, free=False, **weights):
    inputs = INPUTS | (inputs or {})
    return Differentiated(model_of(f"c = Conv (x, w) {body}", inputs, free=free, **weights), inputs)


@pytest.mark.parametrize(
    "attributes",
    [
        "kernel_shape = [2, 2], strides = [2, 2]",
        "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 0, 2, 1]",
        "kernel_shape = [3, 2], strides = [3, 4], ceil_mode = 1",
        'kernel_shape = [2, 3], strides = [2, 1], auto_pad = "SAME_LOWER"',
    ],
)
def test_max_pooling_gives_the_gradient_to_the_first_of_equals(attributes, instruction_set):
    whole_numbers = {name: np.rint(array) for name, array in INPUTS.items()}
    layer = after_convolution(f"y = MaxPool <{attributes}> (c)", whole_numbers)
    assert layer.operators["ChannelsLastMaxPool"] == layer.operators["ChannelsLastMaxPoolGrad"] == 1
    layer.check()


@pytest.mark.every_instruction_set
@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ("n = BatchNormalization (c, gamma, beta, mean, variance) y = Relu (n)", STATISTICS),
        ("a = Mul (v, c) b = Sub (a, v) y = Add (b, v)", VECTOR),
    ],
    ids=["batch norm", "arithmetic"],
)
def test_arithmetic_per_channel(body, inputs, instruction_set):
    layer = after_convolution(body, inputs)
    assert layer.operators["ScaleAndShift"] and layer.operators["ReduceRows"]
    layer.check()


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ("p = GlobalAveragePool (c) s = Sigmoid (p) y = Mul (c, s)", {}),
        ("a = Sub (v, c) y = PRelu (a, v)", VECTOR),
        ("y = Add (c, row)", {"row": normal(2, 6)}),
        ("t = Tanh (c) y = Concat <axis = 1> (c, x, t)", {}),
        ("y = Concat <axis = -1> (c, c)", {}),
        ("y = Transpose <perm = [0, 2, 3, 1]> (c)", {}),
        ("y = Transpose <perm = [0, 3, 2, 1]> (c)", {}),
        ("y = ReduceSumSquare <keepdims = 0> (c)", {}),
        ("y = Softmax <axis = 1> (c)", {}),
        ("y = MaxPool <kernel_shape = [2, 2], dilations = [2, 1]> (c)", {}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_operators_between_layers_give_the_same_results(body, inputs, free):
    after_convolution(body, inputs, free).check()


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("axes", [[0, 2, 3], [2, 3], [1], [-1], [0], [0, 1, 2]], ids=str)
def test_reductions_keep_their_axes(axes, keepdims):
    after_convolution(f"y = ReduceMean <keepdims = {keepdims}> (c, axes)", axes=axes).check()


def test_the_bound_of_a_clip_may_be_a_vector_of_one():
    after_convolution("y = Clip (c, low)", low=[0.5]).check()


def test_a_slice_keeps_its_axes():
    after_convolution("y = Slice (c, starts, ends, axes)", starts=[2, 1], ends=[9, 4], axes=[1, -2]).check()


def test_a_network_changes_layout_only_at_its_borders_and_its_file_stays_portable():
    graph = quantize.calibrate(quantize.create_training_graph(small_cnn()), images(8))
    before = as_proto(graph)
    counts = count_ops(lowered(graph))
    assert (counts["Transpose"], counts["Conv"], counts["Relu"], counts["Clip"]) == (2, 0, 0, 0)
    assert as_proto(graph) == before
    assert count_ops(Session(graph).to_model()) == count_ops(graph)


def activated(activation, quantizer, output="y", **options):
    x = np.concatenate([normal(0, 77, scale=4), np.float32([0, -0.0, 6, -1, 0.01, -0.01, 5.99, 6.01])])
    model = model_of(f"a = {activation} y = Neg (a)", {"x": x}, zero=0.0, six=6.0, one=1.0, minus=-1.0)
    model = quantize.gradients(quantize.insert(model, "a", quantizer, **options), of=[output], wrt=["x"])
    return model, {"x": x, f"grad/{output}": normal(1, x.size)}


@pytest.mark.covering
@pytest.mark.parametrize("activation", ["Relu (x)", "Clip (x, zero, six)", "Clip (x, minus)"])
@pytest.mark.parametrize(
    ("quantizer", "options"),
    [
        (quant_ops.MovingAvgQuantize, {"rounding": "onnx", "num_bits": 4}),
        (quant_ops.LastValueQuantize, {"is_training": False, "init_min": -2.0, "init_max": 3.0}),
    ],
)
def test_a_fused_activation_changes_no_bit(activation, quantizer, options, instruction_set):
    model, feeds = activated(activation, quantizer, **options)
    counts = count_ops(lowered(model))
    assert (counts["Relu"], counts["Clip"], counts["ActivatedFakeQuantizeGrad"]) == (0, 0, 1)
    kernels, bodies = Session(model), Session(model, native=False)
    for got, wanted in zip(kernels.run(feeds).values(), bodies.run(feeds).values(), strict=True):
        assert_same_bits(got, wanted)
    np.testing.assert_equal(dict(kernels.variables), dict(bodies.variables))


def test_a_clip_that_excludes_zero_or_has_a_variable_bound_is_not_fused():
    assert count_ops(lowered(activated("Clip (x, one, six)", quant_ops.MovingAvgQuantize)[0]))["Clip"] == 1
    model, _ = activated("Clip (x, zero, six)", quant_ops.MovingAvgQuantize)
    assert count_ops(lowered(model, variables={"six"}))["Clip"] == 1


def test_a_tensor_too_large_for_the_caches_gets_the_same_bits(instruction_set):
    row = normal(0, 1, 1031, scale=4)
    model = model_of("y = Identity (x)", {"x": row}, free=True)
    model = quantize.gradients(quantize.insert(model, "x", quant_ops.FixedQuantize), of=["y"], wrt=["x"])
    session, rows = Session(model), np.repeat(row, 8200, axis=0)
    small, large = (session.run({"x": x, "grad/y": x}) for x in (row, rows))
    assert all((large[name] == small[name]).all() for name in ("y", "grad/x"))
