"""The node cases that ship with onnx, as an independent source of attributes and shapes."""

import importlib
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases
from onnx.backend.test.case.test_case import TestCase as NodeCase
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from rewrites.autodiff import NoGradientError
from tests.rewrites.autodiff.harness import Runner, derive
from tests.selection import full_only

# For each module, how many of its cases are checked. A later release of onnx may add more.
FEWEST_CHECKED = {
    "attention": 81,
    "averagepool": 21,
    "batch_normalization": 4,
    "clip": 9,
    "concat": 12,
    "conv": 6,
    "convtranspose": 11,
    "depthtospace": 2,
    "gather": 4,
    "gatherelements": 3,
    "gathernd": 1,
    "gelu": 4,
    "gemm": 11,
    "gridsample": 18,
    "groupnormalization": 2,
    "gru": 5,
    "instance_normalization": 2,
    "layernormalization": 19,
    "logsoftmax": 13,
    "lpnormalization": 7,
    "lstm": 5,
    "matmul": 7,
    "maxpool": 11,
    "negativeloglikelihoodloss": 18,
    "pad": 6,
    "pow": 6,
    "prelu": 2,
    "reducel2": 9,
    "reducemean": 8,
    "reduceprod": 9,
    "reducesum": 12,
    "reshape": 10,
    "resize": 39,
    "rmsnormalization": 19,
    "rnn": 5,
    "rotaryembedding": 8,
    "scatterelements": 7,
    "scatternd": 7,
    "slice": 8,
    "softmax": 7,
    "split": 16,
    "tile": 2,
    "topk": 3,
}
# The rules refuse these forms.
REFUSED = re.compile(r"gridsample_(bicubic|reflection)|resize_.*_not_(larger|smaller)")
# onnxruntime refuses these forms, or computes something else than the case expects.
RUNTIME_GAPS = re.compile(
    r"_batchwise|_int32_indices|gemm_(linear|high_rank)|pow_types_float32_uint|scatter(nd|_elements)_mean"
    r"|averagepool_1d_dilations_same|averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    r"|attention_4d_diff_heads_mask4d_padded_kv"
)
RUNTIME_ERRORS = (
    runtime.Fail,
    runtime.NotImplemented,
    runtime.InvalidGraph,
    runtime.InvalidArgument,
    runtime.RuntimeException,
)
# Among more numbers than this, some lie within a step of a tie.
LARGEST_INPUT_OF_A_MAXIMUM = 1000
NEWEST_OPSET = 28
STEP = 1e-3
NOT_DIFFERENTIABLE = onnx.defs.OpSchema.DifferentiationCategory.NonDifferentiable


def cases_of(module: str) -> list[NodeCase]:
    """Importing a module makes its cases. Importing all of them would take minutes."""
    already = len(node_cases._NodeTestCases)
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{node_cases.__name__}.{module}")
    cases = [case for case in node_cases._NodeTestCases[already:] if "_expanded" not in case.name]
    for case in cases:
        opset = case.model.opset_import[0]
        opset.version = min(opset.version, NEWEST_OPSET)
    return cases


def differentiable_inputs(model: onnx.ModelProto, feeds: dict[str, np.ndarray]) -> list[str]:
    (node,) = model.graph.node
    formals = list(onnx.defs.get_schema(node.op_type, model.opset_import[0].version).inputs)
    formals += formals[-1:] * len(node.input)
    return [
        name
        for name, formal in zip(node.input, formals, strict=False)
        if name and formal.differentiation_category != NOT_DIFFERENTIABLE
        if feeds[name].dtype == np.float32 and np.isfinite(feeds[name]).all()
    ]


def feeds_of(case: NodeCase) -> dict[str, np.ndarray]:
    inputs, _ = case.data_sets[0]
    return {info.name: np.asarray(array) for info, array in zip(case.model.graph.input, inputs, strict=True)}


def runtime_agrees(case: NodeCase) -> bool:
    _, (expected, *_) = case.data_sets[0]
    try:
        got = Runner(case.model)(feeds_of(case))[case.model.graph.output[0].name]
    except RUNTIME_ERRORS:
        return False
    return got.shape == expected.shape and np.allclose(got, expected, rtol=1e-3, atol=1e-4)


def reason_to_skip(case: NodeCase) -> str | None:
    """No reason depends on our code, so a fault of ours cannot turn a check into a skip."""
    _, (expected, *_) = case.data_sets[0]
    if getattr(expected, "dtype", None) != np.float32:
        return "the output is not float32"
    feeds = feeds_of(case)
    if not differentiable_inputs(case.model, feeds):
        return "no input is differentiable"
    largest = max(array.size for array in feeds.values())
    if case.model.graph.node[0].op_type == "MaxPool" and largest > LARGEST_INPUT_OF_A_MAXIMUM:
        return "finite differences would cross ties"
    if runtime_agrees(case):
        return None
    if not RUNTIME_GAPS.search(case.name):
        # A case that onnx has added ends here. One that was checked before also fails the count.
        warnings.warn(f"onnxruntime does not pass {case.name}; add it to RUNTIME_GAPS", stacklevel=1)
    return "onnxruntime does not pass the case"


def check(case: NodeCase) -> None:
    """Compare one directional derivative per input, or expect a refusal."""
    model, feeds = case.model, feeds_of(case)
    y, wrt = model.graph.output[0].name, differentiable_inputs(model, feeds)
    rng = np.random.default_rng(0)
    # The cases are full of round numbers, which tie and sit on kinks.
    feeds |= {x: np.asarray(feeds[x] + rng.uniform(0.05, 0.45, feeds[x].shape), np.float32) for x in wrt}
    if REFUSED.search(case.name):
        with pytest.raises(NoGradientError):
            derive(model, feeds, [y], wrt)
        return
    run = Runner(model)
    found = derive(model, feeds, [y], wrt)
    seed = found.feeds[f"grad/{y}"].astype(np.float64)
    for x in wrt:
        direction = rng.normal(size=feeds[x].shape) * STEP
        ahead, behind = (np.asarray(feeds[x] + sign * direction, np.float32) for sign in (1, -1))
        y_ahead, y_behind = run({**feeds, x: ahead})[y], run({**feeds, x: behind})[y]
        terms = found.gradients[f"grad/{x}"] * (ahead.astype(np.float64) - behind)
        rounding = 8 * np.finfo(np.float32).eps * np.linalg.norm(np.ravel(y_ahead * seed))
        allowed = 0.02 * np.linalg.norm(np.ravel(terms)) + rounding
        assert abs(terms.sum() - np.vdot(y_ahead - y_behind, seed)) <= allowed, f"{case.name}: {x}"


@pytest.mark.parametrize(
    "module", [full_only(name) if name == "attention" else name for name in FEWEST_CHECKED]
)
def test_node_cases(module: str) -> None:
    cases = cases_of(module)
    skipped = {case.name: reason for case in cases if (reason := reason_to_skip(case))}
    for case in cases:
        if case.name not in skipped:
            check(case)
    assert len(cases) - len(skipped) >= FEWEST_CHECKED[module], skipped
