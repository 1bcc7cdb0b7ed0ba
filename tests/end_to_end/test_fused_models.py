"""Models as onnxruntime's tools write them, and layers whose weights are computed."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import quantize
from tests.support import as_proto, count_kernels, count_ops, initializers, normal, parse, run_plain, sqnr_db


def encoder():
    return parse(
        """g (int32[batch, T] ids, int32[batch, T] attention_mask) => (float[batch, T, 32] y) {
            e, lengths = com.microsoft.EmbedLayerNormalization (ids, , words, places, , gamma, beta, attention_mask)
            a = com.microsoft.Attention <num_heads = 2> (e, qkv, qkv_bias, lengths)
            n = com.microsoft.SkipLayerNormalization (a, e, gamma, beta)
            m = com.microsoft.FusedMatMul <transB = 1> (n, up) g = com.microsoft.BiasGelu (m, bias)
            d = MatMul (g, down) y = SimplifiedLayerNormalization (d, gamma)
        }""",
        12,
        **{"words": normal(0, 40, 32), "places": normal(1, 8, 32), "qkv": normal(2, 32, 96, scale=0.15)},
        **{"up": normal(3, 64, 32, scale=0.2), "down": normal(4, 64, 32, scale=0.2)},
        **{"qkv_bias": normal(5, 96, scale=0.1), "bias": normal(6, 64, scale=0.1)},
        **{"gamma": 1 + normal(7, 32, scale=0.1), "beta": normal(8, 32, scale=0.1)},
    )


def sentences(seed):
    ids = np.random.default_rng(seed).integers(40, size=(48, 6), dtype=np.int32)
    return {"ids": ids, "attention_mask": np.ones_like(ids)}


def modulated():
    return parse(
        """g (float[1, 8, 5, 5] x, float[1, 8] style) => (float[1, 16, 3, 3] y) {
            s = Reshape (style, shape) m = Mul (stored, s) squares = Mul (m, m)
            energy = ReduceSum (squares, axes) length = Sqrt (energy) w = Div (m, length) y = Conv (x, w)
        }""",
        stored=normal(0, 16, 8, 3, 3),
        shape=[1, 8, 1, 1],
        axes=[1, 2, 3],
    )


def styles(seed):
    return {"x": normal(seed, 48, 8, 5, 5), "style": 1 + normal(seed + 1, 48, 8, scale=0.3)}


def float_matrices(model):
    return [name for name, x in initializers(model).items() if x.dtype.kind == "f" and np.squeeze(x).ndim > 1]


@pytest.mark.parametrize(("make", "data"), [(encoder, sentences), (modulated, styles)])
def test_every_weight_becomes_integers_and_trains(make, data):
    model, unseen = make(), {name: x[:1] for name, x in data(7).items()}
    export = quantize.quantize_model(model, data(0), threads=1)
    onnx.checker.check_model(as_proto(export))
    assert not float_matrices(export)
    assert sqnr_db(run_plain(model, unseen)[0], run_plain(export, unseen)[0]) > 27

    graph = quantize.calibrate(quantize.create_training_graph(model, weight_bits=4), data(0), threads=1)
    trainer = quantize.Trainer(graph, data(0), quantize.TrainOptions(steps=2, batch_size=4), threads=1)
    list(trainer)
    before, after = initializers(graph), initializers(trainer.to_model(best=False))
    weights = [name for name in float_matrices(graph) if not name.endswith("/float")]
    assert len(weights) == len(float_matrices(model))
    assert not [name for name in weights if np.array_equal(before[name], after[name])]


def test_attention_stays_fused_only_for_onnxruntime():
    own, other = (
        quantize.quantize_model(encoder(), sentences(0), target=each, threads=1)
        for each in ("ort-cpu", "openvino")
    )
    assert count_kernels(own)["MultiHeadAttention"] == 1
    assert {node.domain for node in other.graph} == {""}


def test_a_computed_weight_is_restored_once_at_load():
    assert count_ops(quantize.quantize_model(modulated(), threads=1))["Cast"] == 1
    assert not count_kernels(quantize.quantize_model(modulated(), threads=1)).keys() & {
        "Cast",
        "DequantizeLinear",
    }


def test_a_table_that_scales_the_keys_of_a_product_is_no_weight():
    text = """g (float[N, 6, 8] x) => (float[N, 6, 6] y) {
        k = MatMul (x, w) r = Mul (k, cos) t = Transpose <perm = [0, 2, 1]> (r) y = MatMul (x, t)
    }"""
    graph = quantize.create_training_graph(parse(text, w=normal(0, 8, 8), cos=np.cos(normal(1, 6, 8))))
    assert quantize.collections(graph)["trainable_variables"] == ["w"]


def test_a_bfloat16_model_is_measured_against_its_float32_form():
    model = parse(
        "g (bfloat16[N, 16] x) => (bfloat16[N, 8] y) { y = MatMul (x, w) }",
        w=normal(0, 16, 8).astype(ml_dtypes.bfloat16),
    )
    data = {"x": normal(1, 48, 16)}
    export = quantize.quantize_model(model, data, threads=1)
    assert [value.dtype.name for value in (*export.graph.inputs, *export.graph.outputs)] == ["BFLOAT16"] * 2
    assert 30 < quantize.compare(model, export, data, threads=1).sqnr_db["y"] < 60


def test_an_input_with_a_default_can_still_be_fed_to_the_export():
    text = "g (float[N, 16] x, float gain) => (float[N, 8] y) { a = MatMul (x, w) y = Mul (a, gain) }"
    model, data = parse(text, w=normal(0, 16, 8), gain=2.0), {"x": normal(1, 48, 16)}
    export = quantize.quantize_model(model, data, steps=2, batch_size=8, threads=1)
    for feeds in (data, data | {"gain": np.array(-5, np.float32)}):
        assert sqnr_db(run_plain(model, feeds)[0], run_plain(export, feeds)[0]) > 30
