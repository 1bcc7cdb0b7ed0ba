"""Each definition against onnxruntime's own kernel, and the derived gradients against finite differences of it."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import quantize
from rewrites.loading import load_model
from rewrites.passes.normalize import flatten
from tests.support import count_kernels, count_ops, normal, run_plain


def ints(values, dtype=np.int32):
    return np.array(values, dtype)


def one_node(op_type, inputs, outputs="y", opset=17, domain="com.microsoft", stored=(), **attributes):
    """A model and its feeds. `inputs` holds arrays or None, and `outputs` names, of which some may be empty."""
    arrays = {f"x{index}": x for index, x in enumerate(inputs) if x is not None}
    names = [f"x{index}" if x is not None else "" for index, x in enumerate(inputs)]
    weights = {f"x{index}": arrays.pop(f"x{index}") for index in stored}
    node = helper.make_node(op_type, names, outputs.split(","), domain=domain, **attributes)
    graph = helper.make_graph(
        [node],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
            for name, x in arrays.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
        [numpy_helper.from_array(x, name) for name, x in weights.items()],
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=8), arrays


X, SKIP, IMAGE = normal(0, 2, 3, 16), normal(1, 2, 3, 16), normal(2, 2, 3, 6, 6)
GAMMA, BETA, BIAS, KERNEL = normal(3, 16), normal(4, 16), normal(5, 16), normal(6, 4, 3, 3, 3)
QKV = X, normal(7, 16, 48, scale=0.3), normal(8, 48)
KEY, VALUE, MASK = normal(9, 2, 5, 16), normal(10, 2, 5, 16), ints([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
PAST = normal(11, 2, 2, 2, 8), normal(12, 2, 2, 2, 8)
TABLES = np.cos(normal(13, 12, 8)), np.sin(normal(13, 12, 8))
TOKENS, WORDS = ints([[1, 4, 2], [3, 0, 0]]), (normal(14, 5, 16), normal(15, 4, 16))
GROUPED = normal(16, 2, 3, 64), normal(17, 2, 3, 32), normal(18, 2, 3, 32)
NEXT_TOKEN, CACHE = [x[:, :1] for x in GROUPED], (normal(19, 2, 2, 5, 16), normal(20, 2, 2, 5, 16))
EMPTY = [x[:, :, :0] for x in CACHE]


def grouped(operands, past, last, total, *more, **attributes):
    inputs = [*operands, *past, ints(last), ints(total), *more]
    return one_node("GroupQueryAttention", inputs, "y,k,v", num_heads=4, kv_num_heads=2, **attributes)


def multi_head(*inputs, outputs="y", **attributes):
    return one_node("MultiHeadAttention", inputs, outputs, num_heads=2, **attributes)


def attention(*more, outputs="y", **attributes):
    return one_node("Attention", [*QKV, *more], outputs, stored=(1, 2), num_heads=2, **attributes)


def old(op_type, *inputs, **attributes):
    return one_node(op_type, inputs, opset=8, domain="", **attributes)


KEPT = {
    "heads": multi_head(X, KEY, VALUE),
    "heads, bias and mask": multi_head(X, KEY, VALUE, QKV[2], MASK, scale=0.2),
    "heads, lengths": multi_head(X, KEY, VALUE, None, ints([3, 5]), mask_filter_value=-2.0),
    "heads, mask by query": multi_head(X, KEY, VALUE, None, ints(normal(21, 2, 3, 5) > -0.5)),
    "heads, split keys": multi_head(X, *PAST, QKV[2]),
    "heads, causal": multi_head(X, SKIP, X, None, None, normal(22, 1, 2, 3, 3), unidirectional=1),
    "heads, past": multi_head(X, SKIP, X, None, MASK, None, *PAST, outputs="y,k,v", unidirectional=1),
    "rotary": one_node("RotaryEmbedding", [X, ints([[0, 1, 2], [7, 3, 5]], np.int64), *TABLES]),
    "rotary, offset": one_node("RotaryEmbedding", [GROUPED[0], ints([4], np.int64), *TABLES], interleaved=1),
    "rotary, with heads": one_node("RotaryEmbedding", [CACHE[0], ints([2], np.int64), *TABLES]),
    "rotary, partial": one_node(
        "RotaryEmbedding", [GROUPED[0], ints([1], np.int64), *TABLES], num_heads=2, rotary_embedding_dim=16
    ),
    "grouped, prompt": grouped(GROUPED, EMPTY, [2, 2], 3),
    "grouped, no cache": grouped(GROUPED, [None, None], [2, 2], 3, scale=0.1),
    "grouped, packed": grouped(
        [np.concatenate(GROUPED, 2), None, None], EMPTY, [2, 2], 3, *TABLES, do_rotary=1
    ),
    "grouped, next token": grouped(NEXT_TOKEN, CACHE, [5, 5], 6, *TABLES, do_rotary=1, rotary_interleaved=1),
    "grouped, second prompt": grouped([x[:1] for x in GROUPED], [x[:1] for x in CACHE], [7], 8, softcap=1.5),
    "grouped, window": grouped(NEXT_TOKEN, CACHE, [5, 5], 6, local_window_size=3),
    "grouped, smooth": grouped(GROUPED, EMPTY, [2, 2], 3, smooth_softmax=1),
    "grouped, sinks": grouped(GROUPED, EMPTY, [2, 2], 3, None, None, None, normal(23, 2, 4, 3, 3), BIAS[:4]),
}
EXPANDED = {
    "attention": attention(),
    "attention, lengths": attention(ints([2, 3])),
    "attention, ends and starts": attention(ints([2, 3, 0, 1])),
    "attention, mask and bias": attention(MASK[:, :3], None, normal(24, 2, 2, 3, 3), scale=0.3),
    "attention, sizes": attention(qkv_hidden_sizes=[12, 12, 24]),
    "attention, past": attention(MASK, np.stack(PAST), outputs="y,present", unidirectional=1),
    "embed": one_node(
        "EmbedLayerNormalization",
        [TOKENS, TOKENS % 2, *WORDS, normal(25, 2, 16), GAMMA, BETA, ints(TOKENS > 0)],
        "y,lengths,sum",
        stored=range(2, 7),
    ),
    "embed, positions": one_node(
        "EmbedLayerNormalization",
        [TOKENS, None, *WORDS, None, GAMMA, BETA, None, TOKENS % 4],
        "y,lengths",
        stored=(2, 3, 5, 6),
    ),
    "skip": one_node("SkipLayerNormalization", [X, SKIP, GAMMA, BETA, BIAS], "y,,,sum", opset=12),
    "skip, shared": one_node("SkipLayerNormalization", [X, SKIP[0], GAMMA], epsilon=0.1),
    "skip simplified": one_node("SkipSimplifiedLayerNormalization", [X, SKIP, GAMMA, BIAS], "y,,,sum"),
    "simplified": one_node("SimplifiedLayerNormalization", [X, GAMMA], domain="", opset=11),
    "simplified, two axes": one_node(
        "SimplifiedLayerNormalization", [X, SKIP[0]], domain="", axis=1, opset=21
    ),
    "early normalization": one_node("LayerNormalization", [X, GAMMA, BETA], domain="", opset=12),
    "gelu": one_node("Gelu", [X]),
    "bias gelu": one_node("BiasGelu", [X, BIAS]),
    "fast gelu": one_node("FastGelu", [X, BIAS]),
    "quick gelu": one_node("QuickGelu", [X]),
    "conv": one_node("FusedConv", [IMAGE, KERNEL, BIAS[:4]], activation="Relu", pads=[1, 1, 1, 1]),
    "conv, clip": one_node("FusedConv", [IMAGE, KERNEL], activation="Clip", activation_params=[0.0, 6.0]),
    "conv, sum": one_node(
        "FusedConv",
        [IMAGE, KERNEL, BIAS[:4], normal(26, 2, 4, 4, 4)],
        activation="HardSigmoid",
        activation_params=[0.1, 0.4],
    ),
    "gemm": one_node("FusedGemm", [X[0], SKIP[0]], transB=1, activation="LeakyRelu", activation_alpha=0.3),
    "product": one_node("FusedMatMul", [X, KEY], transB=1, alpha=0.5),
    "product, batches": one_node("FusedMatMul", [IMAGE, IMAGE], transBatchA=1, transBatchB=1, transA=1),
    "affine": old("Affine", X, alpha=2.0, beta=1.0),
    "scale": old("Scale", X, scale=2.0),
    "image scaler": old("ImageScaler", IMAGE, scale=0.5, bias=[1.0, 2.0, 3.0]),
    "scaled tanh": old("ScaledTanh", X, alpha=2.0, beta=0.5),
    "softplus": old("ParametricSoftplus", X, alpha=2.0, beta=0.5),
    "slice": old("DynamicSlice", X, ints([1]), ints([9]), ints([2])),
    "crop": old("Crop", IMAGE, border=[1, 2, 0, 1]),
    "crop to a size": old("Crop", IMAGE, border=[1, 2, 0, 0], scale=[2, 3]),
}


@pytest.mark.parametrize("keep_faster", [False, True])
@pytest.mark.parametrize("name", KEPT | EXPANDED)
def test_a_definition_computes_what_the_kernel_does(name, keep_faster):
    model, feeds = (KEPT | EXPANDED)[name]
    flat = flatten(load_model(model), 13, keep_faster_fused=keep_faster)
    foreign = [node for node in flat.graph if node.domain or not onnx.defs.has(node.op_type)]
    assert len(foreign) == (keep_faster and (name in KEPT or name.startswith("attention")))
    for got, wanted in zip(run_plain(flat, feeds, False), run_plain(model, feeds, False), strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, atol=2e-5, rtol=1e-4)


def test_samples_may_have_filled_different_parts_of_a_cache():
    model, feeds = grouped(NEXT_TOKEN, CACHE, [2, 5], 6, *TABLES, do_rotary=1)
    got, key, _ = run_plain(flatten(load_model(model), 13, keep_faster_fused=False), feeds)
    wanted, wanted_key, _ = run_plain(model, feeds)
    np.testing.assert_allclose(got, wanted, atol=2e-5)
    np.testing.assert_allclose(key[0, :, :3], wanted_key[0, :, :3], atol=2e-5)


@pytest.mark.parametrize(
    "name",
    [
        "heads, past",
        "rotary, partial",
        "grouped, next token",
        "grouped, sinks",
        "attention",
        "skip",
        "simplified",
        "fast gelu",
    ],
)
def test_the_gradient_is_that_of_the_kernel(name):
    model, feeds = (KEPT | EXPANDED)[name]
    floats = [key for key, x in feeds.items() if x.dtype == np.float32 and x.size]
    seed = normal(0, *run_plain(model, feeds)[0].shape)
    model = onnx.ModelProto.FromString(model.SerializeToString())
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * 3))
    with_gradients = quantize.gradients(model, ["y"], floats)
    found = run_plain(with_gradients, feeds | {"grad/y": seed})[-len(floats) :]
    for key, gradient in zip(floats, found, strict=True):
        step = normal(1, *feeds[key].shape, scale=0.003)
        ends = [run_plain(model, feeds | {key: feeds[key] + sign * step})[0] for sign in (1, -1)]
        assert np.sum(gradient * step) == pytest.approx(
            np.sum((ends[0] - ends[1]) * seed) / 2, rel=0.02, abs=2e-5
        )


@pytest.mark.parametrize(
    ("op_type", "domain", "inputs"),
    [
        ("Gelu", "com.microsoft", [X]),
        ("BiasGelu", "com.microsoft", [X, BIAS]),
        ("FastGelu", "com.microsoft", [X, BIAS]),
        ("QuickGelu", "com.microsoft", [X]),
        ("SimplifiedLayerNormalization", "", [X, GAMMA]),
    ],
)
def test_onnxruntime_fuses_an_expanded_operator_again(op_type, domain, inputs):
    model, _ = one_node(op_type, inputs, "z", domain=domain, stored=range(1, len(inputs)))
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 16
    model.graph.node.append(helper.make_node("Neg", ["z"], ["y"]))
    model.graph.output[0].name = "y"
    flat = flatten(load_model(model), 13)
    assert op_type not in count_ops(flat)
    assert count_kernels(flat) == {op_type: 1, "Neg": 1}
