"""The form of the files for TensorRT, QNN and OpenVINO. tests/conformance runs them in those runtimes."""

import collections
import functools
import sys

import numpy as np
import pytest

import quantize
from tests.quantize.targets.models import MODELS, named, scale_and_zero_point
from tests.support import as_proto, images, nodes_of, normal, parse, run_plain, small_cnn, sqnr_db

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@functools.cache
def exported_for(target, name, **options):
    make, draw = MODELS[name]
    graph = quantize.calibrate(
        quantize.create_training_graph(make(), target, **options),
        draw(16),
        calibrator="auto" if target == "qnn" and name == "encoder" else "minmax",
    )
    return quantize.export(graph)


def is_dequantized(value):
    return value.producer() is not None and value.producer().op_type == "DequantizeLinear"


def weighted_layers(model):
    return [node for node in nodes_of(model, *LAYERS) if node.name not in ("scores", "attend")]


def assert_plain_pairs(model):
    """Integers go from QuantizeLinear straight into one DequantizeLinear."""
    for node in nodes_of(model, "QuantizeLinear"):
        assert [reader.op_type for reader in node.outputs[0].consumers()] == ["DequantizeLinear"]


@pytest.mark.parametrize("options", [{}, {"weight_bits": 4}, {"float8": True}], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_tensorrt(name, options):
    model = exported_for("tensorrt", name, **options)
    assert_plain_pairs(model)
    for node in nodes_of(model, "DequantizeLinear"):
        _, zero_point = scale_and_zero_point(node.outputs[0])
        has_kernel = all(reader.name != "block/depthwise" for reader in node.outputs[0].consumers())
        assert zero_point.dtype.name == ("float8_e4m3fn" if "float8" in options and has_kernel else "int8")
        assert not zero_point.any()
        assert node.inputs[0].is_initializer() or zero_point.shape == ()
        assert node.inputs[0].is_initializer() or node.inputs[0].producer().op_type == "QuantizeLinear"
        assert {reader.op_type for reader in node.outputs[0].consumers()} <= {*LAYERS, "Add", "Gather"}
    for layer in weighted_layers(model):
        x, weight, *bias = layer.inputs
        assert is_dequantized(x) == ("float8" not in options or layer.name != "block/depthwise")
        assert weight.producer().attributes["axis"].value == (layer.op_type in ("ConvTranspose", "MatMul"))
        assert all(each.is_initializer() and each.dtype.name == "FLOAT" for each in bias)


def test_tensorrt_rounds_only_the_skip_of_a_residual():
    main, skip = named(exported_for("tensorrt", "branching"), "residual").inputs
    assert (main.producer().name, is_dequantized(skip)) == ("inner", True)
    # With a Conv on each side, the shorter way is the skip.
    model = parse(
        """g (float[N, 3, 8, 8] image) => (float[N, 3, 8, 8] y) {
            short = Conv (image, w)  a = Conv (image, w)  b = Relu (a)  long = Conv (b, w)  [add] y = Add (short, long)
        }""",
        w=normal(0, 3, 3, 1, 1),
    )
    inputs = named(quantize.quantize_model(model, images(8), target="tensorrt"), "add").inputs
    assert list(map(is_dequantized, inputs)) == [True, False]


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("name", MODELS)
def test_qnn(name, bits):
    model = exported_for("qnn", name, activation_bits=bits)
    assert_plain_pairs(model)
    for node in nodes_of(model, "QuantizeLinear"):
        scale, zero_point = (each.const_value.numpy() for each in node.inputs[1:])
        # A Softmax has 16 bits, and a table and the second operand of a product have 8.
        assert zero_point.dtype.name in (("uint8", "uint16") if name == "encoder" else (f"uint{bits}",))
        assert scale * np.iinfo(zero_point.dtype).max >= 1e-4
    for layer in weighted_layers(model):
        scale, zero_point = scale_and_zero_point(layer.inputs[1])
        assert (zero_point.dtype.name, scale.ndim) == ("int8", 1)
        assert all(scale_and_zero_point(bias)[1].dtype.name == "int32" for bias in layer.inputs[2:])
    for node in (node for node in model.graph if "uantizeLinear" not in node.op_type):
        data = [x for x in node.inputs if x.dtype is None or x.dtype.name == "FLOAT"]
        assert all(map(is_dequantized, data))
        assert {reader.op_type for reader in node.outputs[0].consumers()} == {"QuantizeLinear"}
    for gather in nodes_of(model, "Gather"):
        assert gather.name == "embed" or gather.inputs[1].const_value.numpy() == 5


@pytest.mark.parametrize(
    ("bits", "sigmoid", "tanh"), [(16, (2**-16, 0), (2**-15, 32768)), (8, (2**-8, 0), (2**-7, 128))]
)
def test_qnn_has_fixed_scales_and_zero_points(bits, sigmoid, tanh):
    model = exported_for("qnn", "branching", activation_bits=bits)
    assert scale_and_zero_point(named(model, "gated").inputs[0]) == sigmoid
    assert scale_and_zero_point(named(model, "head").inputs[0]) == tanh


def test_qnn_has_no_tiny_range():
    model = parse("g (float[N, 4] x) => (float[N, 4] y) { y = MatMul (x, w) }", w=normal(0, 4, 4, scale=1e-6))
    exported = quantize.quantize_model(
        model, {"x": normal(1, 8, 4, scale=1e-6)}, target="qnn", min_agreement=0
    )
    assert all(
        np.all(scale_and_zero_point(node.outputs[0])[0] * 255 >= 1e-4)
        for node in nodes_of(exported, "DequantizeLinear")
    )


def test_qnn_warns_of_free_sizes(caplog):
    quantize.create_training_graph(small_cnn(), "qnn")
    assert "qnn needs fixed shapes for the inputs; fix the sizes of 'image'" in caplog.text


def test_openvino_shares_scales_and_zero_points():
    model = exported_for("openvino", "branching")
    assert_plain_pairs(model)
    left, right = named(model, "join").inputs
    assert is_dequantized(left)
    assert is_dequantized(right)
    assert scale_and_zero_point(left) == scale_and_zero_point(right)
    assert named(model, "inner").inputs[0].producer().name == "join"
    assert named(model, "gate").inputs[0].producer().name == "pool"


@pytest.fixture
def openvino(monkeypatch):
    # Without its telemetry package, OpenVINO reports nothing.
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    core = pytest.importorskip("openvino").Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    return lambda model: core.compile_model(
        core.read_model(as_proto(model).SerializeToString()), "CPU", settings
    )


@pytest.mark.covering
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_bits": 4},
        {"activation_bits": 6},
        {"activation_bits": 16},
        {"block_size": 32, "weight_bits": 4},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", MODELS)
def test_openvino_runs_the_layers_on_integers(openvino, name, options):
    model, data = exported_for("openvino", name, **options), MODELS[name][1](16)
    compiled = openvino(model)
    assert sqnr_db(run_plain(model, data, optimize=False)[0], compiled(data)[0]) > 30
    # The ConvTranspose computes in float.
    precisions = collections.Counter(
        each.get_rt_info()["runtimePrecision"].astype(str)
        for each in compiled.get_runtime_model().get_ops()
        if each.get_rt_info()["layerType"].astype(str) in ("Convolution", "Deconvolution", "FullyConnected")
    )
    if "block_size" not in options and options.get("activation_bits") != 16:
        assert precisions["u8"] + precisions["i8"] == len(weighted_layers(model)) - (name == "branching")


@pytest.mark.parametrize(
    ("shape", "reduce", "width", "result"),
    [
        ((4, 16), "ReduceMean <axes = [2], keepdims = 0>", 4, "N, C"),
        ((32, 16), "ReduceMax <axes = [2]>", 1, "N, A, C"),
        ((16, 5, 6), "ReduceMax <axes = [2, 3], keepdims = 0>", 16, "N, C"),
        ((8, 5, 16), "ReduceL2 <axes = [1, 2], keepdims = 0>", 16, "N, C"),
    ],
)
def test_openvino_computes_reductions_right(openvino, shape, reduce, width, result):
    ones = [1] * len(shape)
    model = parse(
        f"""g (float[N, {str(shape)[1:-1]}] x) => (float[{result}] y) {{
            a = Conv (x, w)  b = Relu (a)  c = {reduce} (b)  y = MatMul (c, v) }}""",
        w=normal(1, shape[0], shape[0], *ones[1:]) * np.exp(normal(5, shape[0], *ones)),
        v=normal(2, width, 6),
    )
    data = {"x": normal(3, 32, *shape)}
    exported = quantize.quantize_model(model, data, target="openvino")
    assert sqnr_db(run_plain(model, data)[0], openvino(exported)(data)[0]) > 25


def test_openvino_keeps_the_pattern_of_a_normalization():
    model = parse(
        """g (float[N, 8] x) => (float[N, 8] y) {
            a = MatMul (x, w)  m = ReduceMean <axes = [-1]> (a)  d = Sub (a, m)  s = Pow (d, two)
            v = ReduceMean <axes = [-1]> (s)  e = Add (v, two)  r = Sqrt (e)  y = Div (d, r) }""",
        w=normal(0, 8, 8),
        two=2.0,
    )
    assert not nodes_of(quantize.quantize_model(model, {"x": normal(1, 8, 8)}, target="openvino"), "Max")


@pytest.mark.parametrize(("op_type", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_openvino_loads_recurrent_layers(openvino, op_type, gates):
    model = parse(
        f"""g (float[N, 5, 8] x) => (float[N, 3] y) {{
            t = Transpose <perm = [1, 0, 2]> (x)  all, h = {op_type} <hidden_size = 8> (t, w, r)
            last = Squeeze (h, first)  y = MatMul (last, v) }}""",
        **{name: normal(seed, 1, 8 * gates, 8, scale=0.3) for seed, name in enumerate("wr")},
        v=normal(2, 8, 3),
        first=[0],
    )
    data = {"x": normal(3, 16, 5, 8)}
    exported = quantize.quantize_model(model, data, target="openvino")
    assert sqnr_db(run_plain(model, data)[0], openvino(exported)(data)[0]) > 25


def test_qnn_has_a_whole_group_behind_a_transposed_weight():
    model = parse(
        """g (int64[N, 3] ids) => (float[N, 3, 20] y) {
            e = Gather (table, ids)  t = Transpose (table)  [head] y = MatMul (e, t) }""",
        table=normal(0, 20, 8),
    )
    data = {"ids": np.arange(24).reshape(8, 3) % 20}
    exported = quantize.quantize_model(model, data, target="qnn")
    assert all(map(is_dequantized, named(exported, "head").inputs))
    assert sqnr_db(run_plain(model, data)[0], run_plain(exported, data, optimize=False)[0]) > 30
