"""Nodes of our domain in a user's own graph."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

import quantize
from quantize import QuantizeError, raw_ops
from quantize.runtime.cpu.backend import CpuBackend
from rewrites.program import Program, RunError
from tests.quantize.operators.nodes import feeds_of, model_of, node_model, run_node
from tests.support import assert_same_bits, normal, run_plain

POOL = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}
RANGE = {"low": np.float32(-1), "high": np.float32(2)}
X = normal(0, 2, 4, 6, 3, scale=4)


def ours(op_type, inputs, outputs, **attributes):
    return helper.make_node(op_type, inputs, outputs, domain="onnx_qat", **attributes)


@pytest.fixture
def chain():
    """Ours and standard nodes in turn, in an old opset, with no inner types and most attributes left out."""
    nodes = [
        helper.make_node("Neg", ["x"], ["a"]),
        ours("FakeQuantWithMinMaxArgs", ["a"], ["b"], min=-3),
        helper.make_node("Cast", ["b"], ["c"], to=onnx.TensorProto.DOUBLE),
        ours("QuantizeAndDequantizeV4", ["c", "c", "c"], ["d"], axis=3),
        helper.make_node("Neg", ["d"], ["e"]),
        ours("MaxPoolWithArgmax", ["e"], ["y"], **POOL),
    ]
    model = model_of(nodes, {"x": X}, ["y"], opset=11)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", onnx.TensorProto.DOUBLE, [None] * 4))
    return model


def run_chain():
    b = raw_ops.FakeQuantWithMinMaxArgs(-X, min=-3)
    e = -raw_ops.QuantizeAndDequantizeV4(b.astype(np.float64), 0, 0, axis=3)
    return e, raw_ops.MaxPoolWithArgmax(e, **POOL)


def test_a_chain_runs_and_is_differentiated(chain, native):
    e, (y, argmax) = run_chain()
    assert_same_bits(quantize.Session(chain, native=native).run({"x": X})["y"], y)
    found = quantize.Session(quantize.gradients(chain, "y", "x"), native=native).run({"x": X, "grad/y": y})
    de = raw_ops.MaxPoolGradWithArgmax(e, y, argmax, **POOL)
    np.testing.assert_array_equal(found["grad/x"], raw_ops.FakeQuantWithMinMaxArgsGradient(de, -X, min=-3))


def test_a_saved_chain_needs_no_library(chain, tmp_path):
    before = chain.SerializeToString()
    quantize.save(chain, tmp_path / "chain.onnx")
    onnx.checker.check_model(tmp_path / "chain.onnx", full_check=True)
    assert_same_bits(run_plain(tmp_path / "chain.onnx", {"x": X})[0], run_chain()[1].output)
    assert chain.SerializeToString() == before


def test_the_quantizers_have_the_defaults_of_quant_ops(native):
    assert_same_bits(run_node("FixedQuantize", {"x": X}, native)[0], raw_ops.FakeQuantWithMinMaxArgs(X))
    observed = raw_ops.FakeQuantWithMinMaxVars(X, X.min(), X.max())
    assert_same_bits(run_node("LastValueQuantize", {"x": X, **RANGE}, native)[0], observed)
    stored = raw_ops.FakeQuantWithMinMaxVars(X, *RANGE.values())
    assert_same_bits(run_node("MovingAvgQuantize", {"x": X, **RANGE}, native, is_training=0)[0], stored)


def test_outputs_may_be_left_unnamed(native):
    given = {"x": X, **RANGE}
    model = model_of([ours("FakeQuantWithMinMaxVarsGradient", ["x", *given], ["", "", "y"])], given, ["y"])
    wanted = raw_ops.FakeQuantWithMinMaxVarsGradient(np.rint(X), np.rint(X), *RANGE.values()).backprop_wrt_max
    assert quantize.Session(model, native=native).run(feeds_of(given | {"x": np.rint(X)}))["y"] == wanted


@pytest.mark.parametrize(
    ("complaint", "op_type", "inputs", "options"),
    [
        ("did you mean 'num_bits'", "FixedQuantize", {"x": X}, {"numbits": 4}),
        ("num_bits is 4.5; pass a whole number", "FakeQuantWithMinMaxArgs", {"x": X}, {"num_bits": 4.5}),
        ("'ksize' is missing", "MaxPoolWithArgmax", {"x": X}, {}),
        ("Targmax is 1", "MaxPoolWithArgmax", {"x": X}, POOL | {"Targmax": 1}),
        ("'min' is missing", "FakeQuantWithMinMaxVars", {"x": X}, {}),
        ("3 inputs", "FakeQuantWithMinMaxArgs", {"x": X, **RANGE}, {}),
        ("2 outputs", "FakeQuantWithMinMaxArgs", {"x": X}, {"outputs": 2}),
        ("holds DOUBLE; cast it to FLOAT", "FixedQuantize", {"x": X.astype(np.float64)}, {}),
        ("cast it to FLOAT16", "QuantizeAndDequantizeV4", {"x": X.astype(np.float16), **RANGE}, {}),
    ],
)
def test_a_malformed_node_is_named(complaint, op_type, inputs, options):
    with pytest.raises(QuantizeError, match=f"{op_type} node .*{complaint}"):
        quantize.Session(node_model(op_type, inputs, **options))


def test_editing_one_models_bodies_leaves_the_next_models_alone():
    model = node_model("FakeQuantWithMinMaxArgs", {"x": X})
    (function,) = quantize.load(model).functions.values()
    for node in function:
        node.op_type = "Unknown"
    assert_same_bits(run_plain(quantize.load(model), {"x": X})[0], raw_ops.FakeQuantWithMinMaxArgs(X))


def is_in_the_library(op_type):
    """A node without operands loads for no operator, but onnxruntime looks it up first."""
    model = ir.from_proto(model_of([ours(op_type, [], ["y"])], {}, ["y"]))
    with pytest.raises(RunError) as refusal:
        Program(model, CpuBackend(1).settings)
    return "not a registered function/op" not in str(refusal.value)


def test_the_library_has_every_listed_kernel():
    assert all(map(is_in_the_library, CpuBackend().kernels))
    assert not is_in_the_library("NoSuchQuantize")
