"""What a default session makes of the exports for its CPU provider."""

import numpy as np
import onnx
import pytest

import quantize
from tests.quantize.targets.models import MODELS, branching, encoder, named, tokens
from tests.support import (
    as_proto,
    count_kernels,
    count_ops,
    images,
    initializers,
    normal,
    parse,
    run_plain,
    small_cnn,
    sqnr_db,
)


def quickly(model, data, format="qdq", **options):
    graph = quantize.create_training_graph(model, **options)
    return quantize.export(quantize.calibrate(graph, data, calibrator="minmax"), format)


@pytest.mark.parametrize("bits", [8, 4])
def test_integers_leave_only_for_what_has_no_integer_kernel(bits):
    exported = quickly(branching(), images(16), weight_bits=bits)
    kernels = count_kernels(exported)
    assert [kernels[f"QLinear{name}"] for name in ("Conv", "Concat", "Add")] == [6, 1, 1]
    assert not kernels.keys() & {"Conv", "FusedConv", "Relu", "Concat", "Add"}
    # One for the model's input, and one after the ConvTranspose, which gains nothing from a rounded input.
    assert kernels["QuantizeLinear"] == 2
    assert named(exported, "up").inputs[0].producer().op_type == "Mul"


def test_a_transformer_keeps_its_patterns():
    model = encoder()
    before, after = count_kernels(model), count_kernels(quantize.quantize_model(model, tokens(32)))
    assert (after["MatMulIntegerToFloat"], after["QGemm"]) == (5, 1)
    assert "Erf" not in after
    assert after["Softmax"] == 1
    for fused in ("LayerNormalization", "Gelu"):
        assert (
            sum(n for op, n in after.items() if fused in op)
            == sum(n for op, n in before.items() if fused in op)
            > 0
        )
    # Query and value share one rounding, and only the embedding is ever dequantized.
    assert (after["QuantizeLinear"], after["DequantizeLinear"]) == (5, 1)


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        *(
            (shape, f"a = MatMul (x, w) {rest}")
            for shape in ("N, 16", "4, 5, 16", "N, 5, 16")
            for rest in (
                "y = Add (a, b)",
                "y = Add (x, a)",
                "c = Add (a, b) r = Relu (c) d = MatMul (r, v) y = Add (d, b)",
                "c = Add (a, b) r = Tanh (c) y = MatMul (r, v)",
                "c = Add (a, x) y = MatMul (c, v)",
            )
        ),
        ("N, 16", "a = Gemm (x, w, b) r = Relu (a) y = Erf (r)"),
        ("N, 16", "a = Gemm (x, w, b) y = Relu (a)"),
        ("N, 16", "a = Gemm (x, w) y = Add (a, b)"),
        ("N, 16", "a = Gemm (x, w, b) r = Tanh (a) y = Erf (r)"),
        ("N, 16", "a = Gemm (x, w) r = Clip (a, low) y = Erf (r)"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"block_size": 16}], ids=["W8A8", "blocks"])
def test_no_product_is_fused_into_a_float_kernel(shape, body, options):
    weights = {name: normal(seed, 16, 16, scale=0.2) for seed, name in enumerate("wv")}
    model = parse(
        f"g (float[{shape}] x) => (float[{shape}] y) {{ {body} }}", b=normal(2, 16), low=-1.0, **weights
    )
    data = {"x": normal(3, 4, *map(int, shape.split(",")[1:]))}
    exported = quickly(model, data, **options)
    kernels = count_kernels(exported)
    assert not kernels.keys() & {"Gemm", "FusedGemm", "MatMul", "FusedMatMul"}
    assert ("MatMulNBits" in kernels) == bool(options)
    assert sqnr_db(run_plain(model, data)[0], run_plain(exported, data)[0]) > 25


def test_the_full_target_uses_all_eight_bits():
    for target, largest in (("ort-cpu", 63), ("ort-cpu-full", 127)):
        exported = quickly(small_cnn(), images(16), target=target)
        assert np.abs(initializers(exported)["pointwise/int8"]).max() == largest
        assert count_kernels(exported)["QLinearConv"] == 3


@pytest.mark.parametrize(("bits", "size"), [(2, 16), (4, 32), (4, 128), (8, 32)])
def test_blocks_fuse(bits, size):
    exported = quickly(encoder(), tokens(4), weight_bits=bits, block_size=size)
    assert "QuantizeLinear" not in count_ops(exported)
    assert count_kernels(exported)["MatMulNBits"] == 6
    assert initializers(exported)["w2/scale"].shape == (-(-72 // size), 32)


def test_blocks_follow_the_size_of_their_own_weights():
    weight = normal(0, 64, 8) * np.repeat(np.float32([1, 0.01]), 32)[:, None]
    model = parse("g (float[N, 64] x) => (float[N, 8] y) { y = MatMul (x, w) }", w=weight)
    data = {"x": np.eye(64, dtype=np.float32)}
    (rounded,) = run_plain(quickly(model, data, weight_bits=4, block_size=32), data, optimize=False)
    assert min(sqnr_db(weight[part], rounded[part]) for part in (slice(32), slice(32, 64))) > 17


@pytest.mark.covering
@pytest.mark.parametrize(
    "options", [{}, {"weight_bits": 4, "activation_bits": 5}, {"symmetric": True}], ids=str
)
@pytest.mark.parametrize("name", MODELS)
def test_qoperator_computes_what_qdq_does(name, options):
    make, draw = MODELS[name]
    qdq, fused = (quickly(make(), draw(16), format, **options) for format in ("qdq", "qoperator"))
    onnx.checker.check_model(as_proto(fused), full_check=True)
    ops, data = count_ops(fused), draw(16, seed=1)
    assert not ops.keys() & {"Conv", "Gemm"}
    assert ops["MatMul"] == (2 if name == "encoder" else 0)
    assert sqnr_db(run_plain(qdq, data, optimize=False)[0], run_plain(fused, data, optimize=False)[0]) > 35
    assert sqnr_db(run_plain(qdq, data)[0], run_plain(fused, data)[0]) > 35


def test_a_qoperator_cnn_has_no_pairs_inside():
    ops = count_ops(quickly(small_cnn(), images(16), "qoperator"))
    assert (ops["QuantizeLinear"], ops["DequantizeLinear"]) == (1, 0)


@pytest.mark.parametrize(
    ("source", "options", "opset", "ir_version"),
    [
        (13, {}, 13, 7),
        (23, {}, 13, 7),
        (13, {"target": "tensorrt", "weight_bits": 4}, 13, 7),
        (13, {"target": "tensorrt", "float8": True}, 19, 9),
        (13, {"weight_bits": 4}, 21, 10),
        (23, {"activation_bits": 16}, 21, 10),
    ],
)
def test_versions_are_the_lowest_that_the_file_needs(source, options, opset, ir_version):
    proto = as_proto(quickly(small_cnn(source), images(4), **options))
    assert ([each.version for each in proto.opset_import], proto.ir_version) == ([opset], ir_version)
    onnx.checker.check_model(proto, full_check=True)


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("HardSwish (m)", 14),
        ("Reshape <allowzero = 1> (m, shape)", 14),
        ("Reshape (m, shape)", 13),
        ("LayerNormalization (m, ones)", 17),
        ("Gelu (m)", 20),
    ],
)
def test_an_operator_keeps_the_opset_that_it_needs(node, opset):
    text = f"g (float[2, 4] x) => (float[2, 4] y) {{ m = MatMul (x, w) y = {node} }}"
    model, data = parse(text, 22, w=normal(0, 4, 4), shape=[2, 4], ones=np.ones(4)), {"x": normal(1, 2, 4)}
    exported = quickly(model, data)
    assert exported.opset_imports[""] == opset
    assert sqnr_db(run_plain(model, data)[0], run_plain(exported, data)[0]) > 25


@pytest.mark.covering
@pytest.mark.parametrize(("kernel", "outputs", "channels"), [(3, 8, 4), (5, 8, 1), (3, 6, 1)])
@pytest.mark.parametrize("bits", [8, 4])
def test_a_small_stem_reads_four_channels(kernel, outputs, channels, bits):
    model = parse(
        "g (float[N, 1, 8, 8] x) => (float[N, C, H, W] y) { [stem] a = Conv (x, w) b = Pad (a, pads) y = Conv (b, v) }",
        w=normal(0, outputs, 1, kernel, kernel),
        v=normal(1, 2, outputs, 1, 1),
        pads=[0, 0, 1, 0, 0, 0, 0, 2],
    )
    data = {"x": 1 + normal(2, 8, 1, 8, 8)}
    graph = quantize.calibrate(
        quantize.create_training_graph(model, weight_bits=bits), data, calibrator="minmax"
    )
    exported = quantize.export(graph)
    assert initializers(exported)[f"w/int{bits}"].shape[1] == channels
    kernels = count_kernels(exported)
    assert (kernels["QLinearConv"], kernels["QuantizeLinear"], kernels["DequantizeLinear"]) == (2, 1, 1)
    assert (
        sqnr_db(
            quantize.Session(quantize.create_eval_graph(graph)).run(data)["y"], run_plain(exported, data)[0]
        )
        > 45
    )


def test_padding_that_wraps_keeps_its_opset():
    text = 'g (float[N, 3, 8, 8] image) => (float[N, C, H, W] y) { a = Pad <mode = "wrap"> (image, p) y = Conv (a, w) }'
    model = parse(text, 19, p=[0, 0, 1, 1] * 2, w=normal(0, 4, 3, 3, 3))
    assert quickly(model, images(4)).opset_imports[""] == 19
