import numpy as np
import onnx
import onnx_ir as ir
import pytest

import quantize
from quantize import QuantizeError, Session, quant_ops
from tests.support import (
    as_proto,
    count_kernels,
    identity_model,
    images,
    initializers,
    nodes_of,
    normal,
    parse,
    run_plain,
    small_cnn,
    sqnr_db,
)


def eval_graph(model, data, **options):
    return quantize.create_eval_graph(
        quantize.calibrate(quantize.create_training_graph(model, **options), data)
    )


def stored_levels(layer, index):
    value = layer.inputs[index]
    while value.producer() is not None:
        value = value.producer().inputs[0]
    return value.const_value.numpy()


@pytest.mark.covering
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("weight_bits", "activation_bits"), [(8, 8), (4, 8), (4, 4), (2, 6), (6, 12), (8, 16)]
)
def test_the_export_computes_what_the_eval_graph_does(weight_bits, activation_bits, symmetric):
    graph = eval_graph(
        small_cnn(), images(32), weight_bits=weight_bits, activation_bits=activation_bits, symmetric=symmetric
    )
    exported, data = quantize.export(graph), images(64, seed=5)
    onnx.checker.check_model(as_proto(exported), full_check=True)
    simulated = Session(graph).run(data)["logits"]
    # Another order of summation can tip a rounding, so a few samples may differ by a step.
    for optimize in (False, True):
        (got,) = run_plain(exported, data, optimize)
        assert np.median(np.abs(got - simulated)) < 1e-4 * np.abs(simulated).max()
        assert sqnr_db(simulated, got) > 40
    for layer in nodes_of(exported, "Conv", "Gemm"):
        levels, half = stored_levels(layer, 1).astype(int), 2 ** (weight_bits - 1)
        assert -half + (weight_bits > 4) <= levels.min() and levels.max() < half


def test_the_file_is_standard_and_keeps_the_interface():
    source = small_cnn()
    exported = quantize.quantize_model(source, images(16), weight_bits=4)
    proto = as_proto(exported)
    assert b"onnx_qat" not in proto.SerializeToString()
    assert (proto.graph.input, proto.graph.output) == (source.graph.input, source.graph.output)
    # Only a bias may go without a zero point.
    for node in nodes_of(exported, "QuantizeLinear", "DequantizeLinear"):
        assert node.inputs[0].dtype == ir.DataType.INT32 or node.inputs[2].is_initializer()
    for layer in nodes_of(exported, "Conv", "Gemm"):
        assert [stored_levels(layer, index).dtype.name for index in (1, 2)] == ["int4", "int32"]
        x, weight, bias = (value.producer().inputs[1].const_value.numpy() for value in layer.inputs)
        np.testing.assert_array_equal(bias, x * weight)


@pytest.mark.parametrize("bits", [8, 4])
def test_every_operator_runs_on_integers(bits):
    kernels = count_kernels(
        quantize.quantize_model(small_cnn(), images(16), weight_bits=bits, activation_bits=bits)
    )
    assert (kernels["QLinearConv"], kernels["QLinearAdd"], kernels["QGemm"]) == (3, 1, 1)
    assert (kernels["QuantizeLinear"], kernels["DequantizeLinear"]) == (1, 0)


@pytest.mark.covering
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [4, 7, 8])
def test_no_pair_of_products_can_overflow_sixteen_bits(bits, symmetric):
    exported = quantize.quantize_model(small_cnn(), images(16), activation_bits=bits, symmetric=symmetric)
    layers = {layer.name: layer for layer in nodes_of(exported, "Conv", "Gemm")}
    assert np.abs(stored_levels(layers.pop("block/depthwise"), 1)).max() == 127
    for name, layer in layers.items():
        width = 8 if name == "stem/conv" else bits
        largest_input = 127 + 2 ** (width - 1) if symmetric else 2**width - 1
        assert 2 * largest_input * np.abs(stored_levels(layer, 1).astype(int)).max() < 2**15


def test_a_skipped_layer_stays_float_in_a_default_session():
    exported = quantize.quantize_model(small_cnn(), images(16), skip=["block/depthwise"])
    assert count_kernels(exported)["QLinearConv"] == 2
    np.testing.assert_array_equal(initializers(exported)["depthwise"], initializers(small_cnn())["depthwise"])


@pytest.mark.covering
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("low", "high"), [(0.5, 1.5), (-1, -0.25), (0, 100)])
def test_a_clip_keeps_its_effect(low, high, symmetric):
    model = parse(
        "g (float[N, 4] x) => (float[N, 4] y) { a = MatMul (x, w) b = Clip (a, low, high) y = MatMul (b, w) }",
        w=normal(0, 4, 4),
        low=float(low),
        high=float(high),
    )
    data = {"x": normal(1, 64, 4)}
    graph = eval_graph(model, data, symmetric=symmetric)
    np.testing.assert_allclose(
        run_plain(quantize.export(graph), data)[0], Session(graph).run(data)["y"], atol=1e-5
    )


@pytest.mark.covering
@pytest.mark.parametrize("keywords", [{}, {"num_bits": 3, "symmetric": True}, {"num_bits": 11}])
@pytest.mark.parametrize("axis", [None, 1, -1])
def test_an_inserted_quantizer_exports_bit_for_bit(axis, keywords):
    channels = {} if axis is None else {"per_channel": True, "axis": axis}
    model = identity_model(["N", 3, 4])
    model = quantize.insert(model, "x", quant_ops.MovingAvgQuantize, rounding="onnx", **channels, **keywords)
    session = Session(model)
    session.run({"x": normal(0, 5, 3, 4)})
    graph, data = quantize.create_eval_graph(session.to_model()), {"x": normal(1, 50, 3, 4, scale=2)}
    np.testing.assert_array_equal(run_plain(quantize.export(graph), data)[0], Session(graph).run(data)["y"])


def test_an_embedding_dequantizes_only_the_rows_that_it_reads():
    table = normal(0, 50, 16) * np.geomspace(1e-3, 1, 50, dtype=np.float32)[:, None]
    model = parse("g (int64[N, T] ids) => (float[N, T, 16] y) { y = Gather (table, ids) }", table=table)
    data = {"ids": np.arange(50).reshape(10, 5)}
    exported = quantize.quantize_model(model, data)
    assert [node.inputs[0].producer().op_type for node in nodes_of(exported, "DequantizeLinear")] == [
        "Gather"
    ]
    rows = run_plain(exported, data)[0].reshape(50, 16)
    assert min(map(sqnr_db, table, rows)) > 38


def test_recurrent_and_looped_layers_get_integer_weights():
    model = parse(
        """g (float[N, 6, 4] x) => (float[N, 8] y) {
            steps = Transpose <perm = [1, 0, 2]> (x)
            all, last = GRU <hidden_size = 8> (steps, w, r)
            start = Squeeze (last, first)
            y = Loop (three, , start) <body = body (int64 i, bool go, float[N, 8] h) => (bool again, float[N, 8] next) {
                again = Identity (go)
                m = MatMul (h, v)
                next = Tanh (m)
            }>
        }""",
        w=normal(0, 1, 24, 4, scale=0.4),
        r=normal(1, 1, 24, 8, scale=0.4),
        v=normal(2, 8, 8, scale=0.4),
        first=[0],
        three=3,
    )
    data = {"x": normal(3, 32, 6, 4)}
    exported = quantize.quantize_model(model, data)
    matrices = [array for array in initializers(exported).values() if array.squeeze().ndim > 1]
    assert [array.dtype.name for array in matrices] == ["int8"] * 3
    assert sqnr_db(run_plain(model, data)[0], run_plain(exported, data)[0]) > 25


@pytest.mark.parametrize("stage", [lambda graph: graph, quantize.create_eval_graph])
def test_a_graph_that_has_seen_no_data_is_refused(stage):
    with pytest.raises(QuantizeError, match="calibrate or train"):
        quantize.export(stage(quantize.create_training_graph(small_cnn())))


@pytest.mark.covering
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (
            17,
            "AveragePool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1, count_include_pad = 1> (a)",
        ),
        (
            17,
            "AveragePool <kernel_shape = [3, 3], strides = [3, 3], pads = [1, 1, 0, 0], ceil_mode = 1, "
            "count_include_pad = 1> (a)",
        ),
        (19, "AveragePool <kernel_shape = [2, 2], dilations = [1, 1]> (a)"),
        (19, "AveragePool <kernel_shape = [2, 2], dilations = [2, 2]> (a)"),
        (18, "GroupNormalization <num_groups = 2> (a, pair, pair)"),
        (28, "Relu (a)"),
    ],
)
def test_operators_that_onnxruntime_fuses_badly_or_lacks(opset, node, bits):
    text = (
        f"g (float[N, 4, 7, 7] x) => (float[N, 4, H, W] y) {{ a = Conv (x, w) b = {node} y = Conv (b, v) }}"
    )
    weights = {name: np.sign(normal(seed, 4, 4, 1, 1)) for seed, name in enumerate("wv")}
    model, data = parse(text, opset, pair=[1.0, 2.0], **weights), {"x": 1 + normal(2, 32, 4, 7, 7)}
    exported = quantize.quantize_model(model, data, weight_bits=bits)
    onnx.checker.check_model(as_proto(exported))
    assert sqnr_db(run_plain(model, data)[0], run_plain(exported, data)[0]) > 28


@pytest.mark.covering
@pytest.mark.parametrize("mask", [-3e38, -np.inf])
@pytest.mark.parametrize("layer", ["y = Gemm (x, w, b)", "m = MatMul (x, w) y = Add (m, b)"])
def test_a_bias_that_masks_a_class_is_left_as_it_is(layer, mask):
    model = parse(
        f"g (float[N, 8] x) => (float[N, 3] y) {{ {layer} }}", w=normal(0, 8, 3), b=[0.5, mask, 1.0]
    )
    data = {"x": normal(1, 32, 8)}
    (wanted,), (got,) = (
        run_plain(each, data) for each in (model, quantize.quantize_model(model, data, steps=3))
    )
    assert (got[:, 1] == wanted[:, 1]).all()
    assert sqnr_db(wanted[:, ::2], got[:, ::2]) > 30


def test_a_weight_that_is_not_finite_is_named():
    model = parse("g (float[N, 2] x) => (float[N, 2] y) { y = MatMul (x, w) }", w=[[1.0, np.nan], [0.0, 1.0]])
    with pytest.raises(QuantizeError, match="'w' holds NaN"):
        quantize.quantize_model(model, {"x": normal(0, 4, 2)})


def test_an_export_drops_the_notes_of_pytorch_and_keeps_the_users():
    model = small_cnn()
    layer = next(node for node in model.graph.node if node.op_type == "Gemm")
    onnx.helper.set_metadata_props(layer, {"pkg.torch.onnx.stack_trace": "line 7", "owner": "vision"})
    exported = as_proto(quantize.export(eval_graph(model, images(8))))
    assert [each.key for node in exported.graph.node for each in node.metadata_props] == ["owner"]
