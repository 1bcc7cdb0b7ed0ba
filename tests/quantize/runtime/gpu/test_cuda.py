"""Each node of a step for CUDA, against the provider's published kernels. The lowered step itself runs on the CPU."""

import collections
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import quantize
from models.fashion.get import MODEL, model_inputs
from quantize.pipeline import job
from quantize.runtime.gpu.backend import GpuBackend
from quantize.runtime.gpu.devices import Cuda
from tests.quantize.runtime.gpu.host_memory import HostMemory
from tests.quantize.targets.models import MODELS
from tests.rewrites.autodiff.harness import Case, Runner, assert_close, derive
from tests.selection import full_only
from tests.training_support import calibrated

_TYPE_NAMES = {"float32": "float", "float64": "double"}


def published_kernels():
    kernels = collections.defaultdict(list)
    for line in Path(__file__).with_name("cuda_kernels.txt").read_text(encoding="utf-8").splitlines():
        if not line.startswith("#"):
            op_type, first, last, *constraints = line.split()
            types = {name: set(each.split(",")) for name, each in (x.split("=") for x in constraints)}
            kernels[op_type].append((int(first), np.inf if last == "+" else int(last), types))
    return kernels


def has_kernel(node, opset, kernels):
    if node.domain:
        return False
    # The provider hands a ConvTranspose to the CPU if its padding is asymmetric, which the table does not show.
    pads = list(node.attributes.get_ints("pads", ()))
    if node.op_type == "ConvTranspose" and pads[: len(pads) // 2] != pads[len(pads) // 2 :]:
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    used = [
        (formal[min(index, len(formal) - 1)].type_str, value.dtype.numpy().name)
        for values, formal in ((node.inputs, schema.inputs), (node.outputs, schema.outputs))
        for index, value in enumerate(values)
        if value is not None and value.dtype is not None
    ]
    return any(
        first <= schema.since_version <= last
        and all(_TYPE_NAMES.get(dtype, dtype) in types[name] for name, dtype in used if name in types)
        for first, last, types in kernels[node.op_type]
    )


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("cnn", 8),
        ("encoder", 4),
        *(full_only(*each) for each in [("cnn", 4), ("branching", 8), ("encoder", 8), ("fashion", 8)]),
    ],
)
def test_every_node_of_a_step_has_a_kernel_and_the_losses_are_right(name, bits, monkeypatch):
    if name == "fashion":
        model, data = MODEL, {"image": model_inputs("train")["image"][:16]}
    else:
        model, data = MODELS[name][0](), MODELS[name][1](16)
    graph, lowered = calibrated(model, data, weight_bits=bits, activation_bits=bits), []

    class Recording(GpuBackend):
        def lowered(self, model, variables):
            lowered.append(super().lowered(model, variables))
            return lowered[-1]

    # In a deep net, an update flips a few roundings by the order of sums, and later losses follow those.
    options = quantize.TrainOptions(steps=1 if name == "fashion" else 3, batch_size=4, learning_rate=1e-4)
    wanted = [result.loss for result in quantize.Trainer(graph, data, options)]
    monkeypatch.setattr(job, "backend_for", lambda *_: Recording(1, device=HostMemory()))
    got = [result.loss for result in quantize.Trainer(graph, data, options)]
    np.testing.assert_allclose(got, wanted, rtol=0.01)

    (step,) = [each for each in lowered if any("optimizer" in y.name for y in each.graph.outputs)]
    kernels, opset = published_kernels(), step.opset_imports[""]
    assert [node for node in step.graph.all_nodes() if not has_kernel(node, opset, kernels)] == []


@pytest.mark.parametrize(
    "case",
    [
        Case("Conv", (1, 2, 6, 7), (3, 2, 3, 3), kernel_shape=[3, 3], strides=[2, 2], pads=[0, 2, 1, 1]),
        Case("ConvTranspose", (1, 2, 4), (2, 3, 3), (3,), kernel_shape=[3], strides=[2], pads=[1, 2]),
    ],
    ids=repr,
)
def test_asymmetric_padding_needs_no_cpu(case):
    model, feeds = case.build()
    derivative, backend = derive(model, feeds, case.of, list(feeds)), GpuBackend(1, device=HostMemory())
    lowered, kernels = backend.lowered(ir.from_proto(derivative.model), ()), published_kernels()
    assert all(has_kernel(node, lowered.opset_imports[""], kernels) for node in lowered.graph)
    got = backend.open(ir.from_proto(derivative.model)).run(derivative.feeds)
    for name, wanted in Runner(derivative.model)(derivative.feeds).items():
        assert_close(got[name], wanted, 1e-5, name)


@pytest.mark.parametrize(
    ("op_type", "dtype", "found"), [("Relu", "f", True), ("Relu", "i", False), ("Det", "f", False)]
)
def test_the_table_tells_operators_and_types_apart(op_type, dtype, found):
    node = ir.node(op_type, [ir.val("x", ir.DataType.from_numpy(np.dtype(dtype)))])
    assert has_kernel(node, 18, published_kernels()) == found


@pytest.mark.parametrize(("visible", "indices"), [("", [0, 1, 2]), ("4,5", [0, 1, 0]), ("7", [0, 0, 0])])
def test_the_ranks_of_a_machine_take_its_gpus_in_turn(visible, indices, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: [Cuda.provider])
    monkeypatch.setattr("onnxruntime.preload_dlls", lambda: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [Cuda.find(rank).index for rank in range(3)] == indices
