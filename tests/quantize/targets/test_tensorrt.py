"""float16 and float8 for `tensorrt`. Each export is also built, if TensorRT-RTX is installed."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import quantize
from rewrites.inference import infer_shapes
from tests.conformance.patterns import ROWS
from tests.quantize.targets.models import named, scale_and_zero_point
from tests.support import as_proto, nodes_of, normal, parse, run_plain, sqnr_db

HALF, FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT


def half_model(interface):
    """Float16 but for a Softplus, with a Resize whose scales must stay float32 and a weight that is nearly 0."""
    to = {"float16": HALF, "float": FLOAT}[interface]
    w = normal(0, 16, 3, 3, 3, scale=0.3)
    w[0] *= 1e-6
    return parse(
        f"""g ({interface}[N, 3, 8, 8] x) => ({interface}[N, 4, 12, 12] y) {{
            h = Cast <to = {HALF}> (x)  [first] a = Conv (h, w, b)  [swish] s = HardSwish (a)
            [grow] r = Resize <mode = "linear"> (s, "", scales)
            wide = Cast <to = {FLOAT}> (r)  [exact] p = Softplus (wide)  narrow = Cast <to = {HALF}> (p)
            [last] c = Conv (narrow, v)  [shift] d = Add (c, one)  y = Cast <to = {to}> (d) }}""",
        w=w.astype(np.float16),
        b=normal(1, 16).astype(np.float16),
        v=normal(2, 4, 16, 1, 1, scale=0.3).astype(np.float16),
        one=np.float16(1),
        scales=[1.0, 1, 2, 2],
    )


@pytest.mark.parametrize(("interface", "float8"), [("float16", False), ("float", False), ("float16", True)])
def test_a_float16_model_keeps_float16_and_its_float32_parts(interface, float8, tmp_path):
    model = half_model(interface)
    data = {"x": normal(3, 32, 3, 8, 8).astype(np.float16 if interface == "float16" else np.float32)}
    quantize.save(quantize.create_training_graph(model, "tensorrt", float8=float8), tmp_path / "graph.onnx")
    exported = quantize.export(quantize.calibrate(tmp_path / "graph.onnx", data))
    onnx.checker.check_model(as_proto(exported), full_check=True)
    assert b"onnx_qat" not in as_proto(exported).SerializeToString()
    infer_shapes(exported)
    types = {
        name: named(exported, name).outputs[0].dtype
        for name in ("first", "swish", "grow", "exact", "last", "shift")
    }
    assert types == dict.fromkeys(types, HALF) | {"exact": FLOAT}
    for layer in nodes_of(exported, "Conv"):
        assert all((scale_and_zero_point(x)[0] > 0).all() for x in layer.inputs[:2])
    casts = [node for node in nodes_of(exported, "Cast") if node.inputs[0].dtype != node.outputs[0].dtype]
    assert len(casts) == (2 if interface == "float16" else 4)
    assert sqnr_db(run_plain(model, data)[0], run_plain(exported, data, optimize=False)[0]) > (
        22 if float8 else 30
    )


@pytest.mark.parametrize(
    ("name", "has_kernel"), [("Conv and Relu", True), ("Conv, grouped", False), ("Conv, 7 by 7", False)]
)
def test_float8_leaves_out_the_convolutions_without_a_kernel(name, has_kernel):
    model, data = next(row for row in ROWS if row.name == name).build()
    _, conv, _ = nodes_of(quantize.quantize_model(model, data, target="tensorrt", float8=True), "Conv")
    x, weight = (scale_and_zero_point(each) for each in conv.inputs[:2])
    assert (x is not None, weight[1].dtype.name) == (has_kernel, "float8_e4m3fn" if has_kernel else "int8")


def test_what_needs_float32_keeps_it_where_onnxruntime_would_not_show_the_loss():
    """onnxruntime computes float16 nodes in float32 on the CPU. ONNX's reference does not."""
    model = parse(
        f"""g (float16[N, 16] x, float[N, 16] time) => (float16[N, 16] y) {{
            a = MatMul (x, w)  n = SimplifiedLayerNormalization <stash_type = 1> (a, gamma)
            early = Less (time, limit)  mask = Cast <to = {HALF}> (early)  y = Mul (n, mask) }}""",
        w=normal(0, 16, 16, scale=200).astype(np.float16),
        gamma=np.ones(16, np.float16),
        limit=80_008.0,
    )
    times = np.tile(80_000 + np.arange(16, dtype=np.float32), (32, 1))
    data = {"x": normal(1, 32, 16).astype(np.float16), "time": times}
    exported = quantize.quantize_model(model, data, target="tensorrt", activation_bits=8)
    (got,) = ReferenceEvaluator(as_proto(exported)).run(None, data)
    assert sqnr_db(run_plain(model, data)[0], got) > 30
