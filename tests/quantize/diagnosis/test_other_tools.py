"""Files that onnx-qat did not write."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from tests.support import count_kernels, images, normal, parse, small_cnn

LAYERS = ["stem/conv", "block/depthwise", "block/pointwise", "head/gemm"]
UINT8 = quantization.QuantType.QUInt8


class Reader(quantization.CalibrationDataReader):
    def __init__(self, data):
        self.waiting = [data]

    def get_next(self):
        return self.waiting.pop() if self.waiting else None


def static(form):
    options = {"quant_format": quantization.QuantFormat[form], "activation_type": UINT8, "weight_type": UINT8}
    return lambda source, data: quantization.quantize_static(source, "small.onnx", Reader(data), **options)


TOOLS = {
    "qdq": static("QDQ"),
    "qoperator": static("QOperator"),
    "dynamic": lambda source, _: quantization.quantize_dynamic(source, "small.onnx", weight_type=UINT8),
}


def anonymize(path):
    model = onnx.load(path)
    kept, names = {each.name for each in (*model.graph.input, *model.graph.output)} | {""}, {}

    def renamed(name):
        return name if name in kept else names.setdefault(name, f"t{len(names)}")

    for node in model.graph.node:
        node.name = ""
        node.input[:], node.output[:] = map(renamed, list(node.input)), map(renamed, list(node.output))
    for each in (*model.graph.initializer, *model.graph.value_info):
        each.name = renamed(each.name)
    onnx.save(model, path)


def summed_damage_db(report):
    return -10 * np.log10(sum(10 ** (-each["damage_db"] / 10) for each in report["layers"].values()))


@pytest.mark.covering
@pytest.mark.parametrize("folded", [False, True], ids=["with batch norm", "folded"])
@pytest.mark.parametrize("tool", TOOLS)
def test_onnxruntimes_quantizer_with_every_name_changed(given, compare, capfd, tool, folded):
    model = small_cnn()
    (gamma,) = (each for each in model.graph.initializer if each.name == "gamma")
    gamma.raw_data = np.float32([1, -1, -0.5, 2, -1, 0.5, -2, 1]).tobytes()
    given(model, images(64))
    if folded:
        quantization.quant_pre_process("float.onnx", "folded.onnx", skip_symbolic_shape=True)
    TOOLS[tool]("folded.onnx" if folded else "float.onnx", images(64))
    anonymize("small.onnx")
    capfd.readouterr()
    report = compare()
    layers = [report["layers"][name] for name in LAYERS]
    assert report["unmatched"] == []
    assert all((each["weight_bits"], each["activation_bits"]) == (8, 8) for each in layers)
    assert all(30 < each["sqnr_db"] < 55 and not each["rescaled"] for each in layers)
    # Errors that have nothing to do with each other add up.
    assert summed_damage_db(report) == pytest.approx(report["sqnr_db"]["logits"], abs=2)
    kernels = count_kernels("small.onnx")
    names = ("QLinearConv", "ConvInteger", "QGemm", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")
    assert sum(each["integer"] for each in layers) == sum(kernels[name] for name in names) > 0


def test_twin_layers_are_told_apart_by_their_weights(given, compare):
    head, (p, q) = "g (float[N, 16] x) => (float[N, 16] y)", normal(0, 2, 16, 16)
    model = parse(head + '{ ["p"] a = MatMul (x, p) ["q"] b = MatMul (x, q) y = Sub (a, b) }', p=p, q=q)
    body = """{ u = DequantizeLinear (lq, coarse) b = MatMul (x, u)
                v = DequantizeLinear (lp, fine) a = MatMul (x, v) y = Sub (a, b) }"""
    levels = {"lq": np.rint(q / 0.5).astype(np.int8), "lp": np.rint(p / 0.04).astype(np.int8)}
    given(model, {"x": normal(1, 8, 16)}, parse(head + body, coarse=0.5, fine=0.04, **levels))
    layers = compare()["layers"]
    assert layers["q"]["damage_share"] > 0.95
    assert layers["p"]["damage_db"] > 30


def test_packed_blocks(given, compare):
    head, weight = "g (float[N, 32] x) => (float[N, 4] y)", normal(0, 32, 4)
    blocks = weight.T.reshape(4, 2, 16)
    scales = np.abs(blocks).max(axis=2, keepdims=True) / 7
    levels = (np.rint(blocks / scales) + 8).astype(np.uint8)
    small = parse(
        head
        + "{ y = com.microsoft.MatMulNBits <K = 32, N = 4, bits = 4, block_size = 16> (x, packed, scales) }",
        packed=levels[..., ::2] | levels[..., 1::2] << 4,
        scales=scales.ravel(),
    )
    given(parse(head + "{ y = MatMul (x, w) }", w=weight), {"x": normal(1, 8, 32)}, small)
    report = compare()
    (layer,) = report["layers"].values()
    assert (layer["weight_bits"], layer["integer"]) == (4, False)
    assert layer["damage_db"] == pytest.approx(report["sqnr_db"]["y"], abs=0.02)


def test_a_rounded_mask_is_blamed_on_the_node_that_adds_it(given, compare, capfd):
    text = """g (float[N, 8] x, float[N, 8] mask) => (float[N, 8] y) {
        ["scores"] s = MatMul (x, w) ["masking"] m = Add (s, mask) p = Softmax (m) ["values"] y = MatMul (p, v) }"""
    data = {"x": normal(0, 32, 8), "mask": np.tile(np.float32([0] * 6 + [-1e4] * 2), (32, 1))}
    given(parse(text, w=normal(1, 8, 8), v=normal(2, 8, 8)), data)
    TOOLS["qdq"]("float.onnx", data)
    capfd.readouterr()
    assert compare()["layers"]["masking"]["damage_share"] > 0.99


def test_a_layer_without_a_counterpart_is_reported(given, compare):
    head, weight = "g (float[N, 16] x) => (float[N, 16] y)", normal(0, 16, 16)
    body = '{ u = DequantizeLinear (l, s) ["narrow"] a = MatMul (x, u) ["wide"] y = MatMul (a, v) }'
    small = parse(head + body, l=np.ones((16, 2), np.int8), s=0.1, v=weight[:2])
    given(parse(head + '{ ["whole"] y = MatMul (x, w) }', w=weight), {"x": normal(1, 8, 16)}, small)
    report = compare()
    assert (report["unmatched"], report["layers"]["whole"]["integer"]) == (["narrow", "wide"], None)
