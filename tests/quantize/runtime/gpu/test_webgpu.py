"""Training on WebGPU. Without a GPU, Chromium's software adapter stands in, which shows all but the speed."""

import collections
import importlib.util
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import quantize
from models.fashion.get import MODEL, model_inputs
from models.synthetic.decoders import optimum_decoder
from quantize.runtime.devices import backend_for
from quantize.runtime.gpu.devices import WebGpu
from quantize.runtime.ranks import ALONE
from quantize.runtime.state import State
from rewrites.program import SessionSettings
from tests.end_to_end.test_ranks import DEADLINE_SECONDS, MPIEXEC
from tests.language_support import TINY, token_ids
from tests.quantize.runtime.gpu import on_ranks
from tests.quantize.targets.models import MODELS
from tests.rewrites.autodiff.cases import CASES
from tests.rewrites.autodiff.harness import Runner, assert_close, derive
from tests.selection import full_only
from tests.support import normal, parse, run_plain, sqnr_db
from tests.training_support import calibrated, residual_layers, two_layers, vectors

_SOFTWARE_ADAPTER = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
# The gradient graph of the Fashion net has this many when it is not lowered.
_PORTABLE_NODES = 3700

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("onnxruntime_ep_webgpu") is None, reason="needs the extra [webgpu]"
)


@pytest.fixture(scope="module", autouse=True)
def adapter(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if _SOFTWARE_ADAPTER.exists() and "VK_ICD_FILENAMES" not in os.environ:
            patch.setenv("VK_ICD_FILENAMES", str(_SOFTWARE_ADAPTER))
            patch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
            patch.setenv("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("vulkan")))
        backend_for("webgpu", 1, ALONE)
        yield


def trainer(graph, data, device, **options):
    options = quantize.TrainOptions(**({"steps": 8, "batch_size": 4} | options))
    return quantize.Trainer(graph, data, options, device=device)


@pytest.fixture
def recorded(monkeypatch, tmp_path):
    """Gives the providers and the counts of the operators of the last program that was opened `in_order`."""
    path, plain = tmp_path / "step.onnx", SessionSettings.options

    def options(settings):
        made = plain(settings)
        if settings.device is not None and settings.in_order:
            made.optimized_model_filepath = str(path)
            made.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return made

    def placement(program):
        providers = {part.ep_name for part in program._session.get_provider_graph_assignment_info()}
        return providers, collections.Counter(node.op_type for node in onnx.load(path).graph.node)

    monkeypatch.setattr(SessionSettings, "options", options)
    return placement


@pytest.fixture
def placed_step(recorded):
    def placement(graph, data, **options):
        return recorded(
            trainer(graph, data, "webgpu", learning_rate=1e-4, **options)._run.fit.program._program
        )

    return placement


def losses(graph, data, device, **options):
    return [result.loss for result in trainer(graph, data, device, **options)]


@pytest.mark.parametrize("name", list(map(full_only, [*MODELS, "fashion"])))
def test_a_whole_step_runs_on_the_device_without_a_copy(name, placed_step):
    if name == "fashion":
        model, data = MODEL, {"image": model_inputs("train")["image"][:16]}
    else:
        model, data = MODELS[name][0](), MODELS[name][1](16)
    graph = quantize.calibrate(quantize.create_training_graph(model), data)
    providers, counts = placed_step(graph, data)
    assert providers == {WebGpu.provider}
    assert counts["MatMul"] and not counts["MemcpyFromHost"] + counts["MemcpyToHost"]
    assert counts.total() <= _PORTABLE_NODES / 3


def gated_by_a_mean():
    """The sizes of its Reshape come from arithmetic that shape inference cannot follow."""
    return parse(
        """g (float[N, 12] x) => (float[N, 6] y) {
            a = MatMul (x, w) size = Shape (a) halves = Div (size, two) sizes = Concat <axis = 0> (halves, last)
            b = Reshape (a, sizes) mean = ReduceMean <axes = [1]> (b) c = Mul (b, mean) d = Reshape (c, size)
            y = MatMul (d, v)
        }""",
        w=normal(0, 12, 8),
        v=normal(1, 8, 6),
        two=[1, 2],
        last=[2],
    )


@pytest.mark.full
def test_known_sizes_leave_nothing_to_the_cpu(placed_step):
    providers, _ = placed_step(calibrated(gated_by_a_mean(), vectors(16)), vectors(16))
    assert providers == {WebGpu.provider}


@pytest.mark.full
def test_a_classifier_stays_on_the_device_with_one_sample_at_a_time(placed_step):
    model, data = two_layers("y = Softmax (z)"), vectors(16)
    providers, _ = placed_step(calibrated(model, data), data, batch_size=1)
    assert providers == {WebGpu.provider}


@pytest.mark.full
def test_a_language_model_stays_on_the_device_and_has_the_losses_of_the_cpu(placed_step):
    data = token_ids(8)
    graph = quantize.create_training_graph(optimum_decoder(TINY), weight_bits=4, block_size=32)
    graph = quantize.calibrate(graph, data)
    providers, counts = placed_step(graph, data)
    assert providers == {WebGpu.provider} and not counts["MemcpyToHost"]
    wanted, got = (losses(graph, data, device, steps=2, learning_rate=1e-4) for device in ("cpu", "webgpu"))
    np.testing.assert_allclose(got, wanted, rtol=0.01)


def test_no_tensor_comes_to_the_host_to_be_counted(recorded):
    model = parse("g (float[N, M] x) => (int64 y) { r = Relu (x) y = Size (r) }")
    program = backend_for("webgpu", 1, ALONE).open(ir.from_proto(model), in_order=True)
    assert program.run({"x": normal(0, 3, 5)})["y"] == 15
    assert not recorded(program)[1]["MemcpyToHost"]


@pytest.mark.parametrize("name", list(map(full_only, MODELS)))
def test_the_losses_are_those_of_the_cpu(name):
    data = MODELS[name][1](16)
    graph = calibrated(MODELS[name][0](), data)
    wanted, got = (losses(graph, data, device, steps=4, learning_rate=1e-3) for device in ("cpu", "webgpu"))
    np.testing.assert_allclose(got, wanted, rtol=0.02)


@pytest.mark.parametrize(
    "options",
    [{}, *map(full_only, ({"optimizer": "sgd"}, {"micro_batch_size": 2}, {"max_gradient_norm": 0.01}))],
    ids=str,
)
def test_each_kind_of_step_learns_as_on_the_cpu(options):
    data = vectors(40)
    graph = calibrated(two_layers(), data)
    wanted, got = (losses(graph, data, device, **options) for device in ("cpu", "webgpu"))
    np.testing.assert_allclose(got, wanted, rtol=0.01)


@pytest.mark.parametrize("also", ["x", "w"], ids=["alone", "beside the device"])
def test_a_node_on_the_cpu_reads_the_latest_value_of_a_variable(also):
    model = parse(
        f"g (float[2, 2] x, float[2, 2] w) => (float[2, 2] y) {{ d = Det (w) y = Add (d, {also}) }}"
    )
    backend, x = backend_for("webgpu", 1, ALONE), normal(0, 2, 2)
    store = backend.allocate(State({"w": np.eye(2, dtype="f")}))
    program = backend.open(ir.from_proto(model), [store])
    for w in (normal(1, 2, 2), normal(2, 2, 2)):
        store.set("w", w)
        wanted = np.linalg.det(w) + {"x": x, "w": w}[also]
        np.testing.assert_allclose(program.run({"x": x})["y"], wanted, atol=1e-5)


@pytest.mark.full
def test_a_layer_that_the_provider_lacks_learns_as_on_the_cpu():
    model = parse(
        """g (float[N, 12] x) => (float[N, 6] y) {
            rows = Reshape (x, shape) steps = Transpose <perm = [1, 0, 2]> (rows)
            all, last = RNN <hidden_size = 4> (steps, w, r, b) h = Squeeze (last, axes) y = MatMul (h, v)
        }""",
        shape=[-1, 3, 4],
        axes=[0],
        w=normal(0, 1, 4, 4, scale=0.4),
        r=normal(1, 1, 4, 4, scale=0.4),
        b=normal(2, 1, 8, scale=0.4),
        v=normal(3, 4, 6, scale=0.4),
    )
    data = vectors(40)
    graph = calibrated(model, data)
    wanted, got = (losses(graph, data, device, learning_rate=1e-2) for device in ("cpu", "webgpu"))
    np.testing.assert_allclose(got, wanted, rtol=0.01)


@pytest.mark.parametrize("case", list(map(full_only, CASES)), ids=repr)
def test_each_operator_and_its_gradient_give_the_numbers_of_the_cpu(case):
    model, feeds = case.build()
    derivative = derive(model, feeds, case.of, list(feeds))
    got = backend_for("webgpu", 1, ALONE).open(ir.from_proto(derivative.model)).run(derivative.feeds)
    for name, wanted in Runner(derivative.model)(derivative.feeds).items():
        assert_close(got[name], wanted, 2e-3, name)


def test_an_einsum_broadcasts():
    model = parse(
        'g (float[2, 3] a, float[2, 1] b) => (float[2] y) { y = Einsum <equation = "ij,ij->i"> (a, b) }'
    )
    a, b = normal(0, 2, 3), normal(1, 2, 1)
    got = backend_for("webgpu", 1, ALONE).open(ir.from_proto(model)).run({"a": a, "b": b})["y"]
    np.testing.assert_allclose(got, (a * b).sum(axis=1), atol=1e-6)


def test_a_mask_between_transposes_stays_on_the_device(recorded):
    model = parse(
        """g (float[2, 3] x, float[3, 2] a, float[3, 2] b) => (float[3, 2] y) {
            r = Floor (x) kept = Equal (r, x) at = Transpose <perm = [1, 0]> (a) bt = Transpose <perm = [1, 0]> (b)
            masked = Where (kept, at, bt) y = Transpose <perm = [1, 0]> (masked)
        }"""
    )
    program = backend_for("webgpu", 1, ALONE).open(ir.from_proto(model), in_order=True)
    assert recorded(program)[0] == {WebGpu.provider}


@pytest.mark.full
def test_delayed_quantizers_start_at_the_same_step():
    data = vectors(40)
    graph = quantize.create_training_graph(two_layers(), weight_bits=3, quant_delay=3)
    wanted, got = (losses(graph, data, device, learning_rate=1e-4) for device in ("cpu", "webgpu"))
    # Until they start, the student is its teacher, and the loss is the noise of float32.
    assert max(got[:2]) < 1e-3 * got[2]
    np.testing.assert_allclose(got[2:], wanted[2:], rtol=0.01)


@pytest.mark.full
@pytest.mark.skipif(MPIEXEC is None, reason="needs the packages mpich and mpi4py")
def test_two_ranks_take_the_step_of_one_on_the_cpu(tmp_path):
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "MPIEXEC_TIMEOUT": str(DEADLINE_SECONDS)}
    command = [MPIEXEC, "-n", "2", sys.executable, "-m", on_ranks.__name__]
    subprocess.run(command, cwd=tmp_path, env=os.environ | settings, check=True)
    first, second = (pickle.loads((tmp_path / f"rank{rank}.pickle").read_bytes()) for rank in range(2))
    np.testing.assert_equal(first, second)
    for name, wanted in on_ranks.after_a_step("cpu", None).items():
        np.testing.assert_allclose(first[name], wanted, rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    "devices", list(map(full_only, [("webgpu", "cpu"), ("cpu", "webgpu")])), ids="-".join
)
def test_a_checkpoint_moves_between_devices(devices, tmp_path):
    data = vectors(40)
    graph = calibrated(two_layers(), data)
    saved = {"checkpoint": tmp_path / "run.ckpt"}
    first = trainer(graph, data, devices[0], **saved)
    before = [first.step().loss for _ in range(4)]
    first.save_checkpoint()
    del first
    np.testing.assert_allclose(
        before + losses(graph, data, devices[1], **saved), losses(graph, data, "cpu"), rtol=0.01
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        *map(
            full_only,
            ({"calibrator": "percentile"}, {"calibrator": "minmax"}, {"weight_bits": 3, "steps": 20}),
        ),
        full_only({"weight_bits": 3, "reconstruct": True, "reconstruct_steps": 20}),
    ],
    ids=str,
)
def test_an_export_from_the_device_is_as_good_as_one_from_the_cpu(options):
    model, unseen = residual_layers(), vectors(200, seed=1)
    exports = (
        quantize.quantize_model(model, vectors(100), device=each, **options) for each in ("cpu", "webgpu")
    )
    wanted, got = (sqnr_db(run_plain(model, unseen)[0], run_plain(each, unseen)[0]) for each in exports)
    assert got >= wanted - 1
