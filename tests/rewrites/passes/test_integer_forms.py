"""The fused forms compute what was spelled out, and what only looks like them stays."""

import numpy as np
import onnx_ir as ir
import pytest

from rewrites.passes.integer_forms import IntegerFormsPass, opset_for_forms
from rewrites.passes.normalize import flatten
from tests.conformance.patterns import PATTERNS
from tests.support import count_ops, run_plain, sqnr_db

BY_NAME = {row.name: row for row in PATTERNS}


def fused(model):
    flat = flatten(ir.from_proto(model), 13)
    flat = flatten(flat, opset_for_forms(flat.graph))
    was_modified = IntegerFormsPass()(flat).modified
    assert not IntegerFormsPass()(flat).modified
    return flat, was_modified


@pytest.mark.parametrize(
    ("name", "op_type"),
    [
        ("Gelu, with Erf", "Gelu"),
        ("Gelu, with Tanh", "Gelu"),
        ("Layer norm, spelled out", "LayerNormalization"),
        ("RMS norm, spelled out", "RMSNormalization"),
        ("GroupNormalization", "InstanceNormalization"),
        ("BatchNormalization after Relu", "Mul"),
    ],
)
def test_the_outputs_stay(name, op_type):
    model, data = BY_NAME[name].build()
    result, _ = fused(model)
    assert count_ops(result)[op_type] == 1
    assert not count_ops(result).keys() & {"Erf", "Tanh", "Sqrt", "GroupNormalization", "BatchNormalization"}
    assert sqnr_db(run_plain(model, data)[0], run_plain(result, data)[0]) > 100


@pytest.mark.parametrize(
    ("name", "constant"),
    [
        *(("Gelu, with Erf", each) for each in ("root", "one", "half")),
        *(("Gelu, with Tanh", each) for each in ("small", "three")),
        ("Layer norm, spelled out", "two"),
    ],
)
def test_a_near_miss_stays(name, constant):
    model, _ = BY_NAME[name].build()
    tensor = next(each for each in model.graph.initializer if each.name == constant)
    tensor.raw_data = (np.frombuffer(tensor.raw_data, np.float32) * np.float32(1.01)).tobytes()
    assert not fused(model)[1]
