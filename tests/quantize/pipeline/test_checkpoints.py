import sys
import types
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import quantize
from quantize import QuantizeError, Trainer, TrainOptions
from quantize.pipeline.checkpoints import checkpoint, container
from quantize.pipeline.checkpoints.packing import PackedModel
from rewrites import skeleton
from tests.support import as_proto, images
from tests.training_support import calibrated, logged, normalized_convolution, two_layers, vectors

FILE = Path("run.ckpt")


class Crash(Exception):
    pass


def crash_at(step):
    def callback(result):
        if result.step == step:
            raise Crash

    return [callback]


def stop_at(step):
    return [lambda result: result.step == step]


def run(model=None, data=None, **options):
    options = {
        "weight_bits": 3,
        "calibrator": "mse",
        "steps": 12,
        "batch_size": 16,
        "checkpoint": FILE,
    } | options
    return as_proto(quantize.quantize_model(model or two_layers(), data or vectors(90), **options))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The bytes of a checkpoint of `run()` at step 5."""
    path = tmp_path_factory.mktemp("saved") / FILE
    run(checkpoint=path, callbacks=stop_at(5))
    return path.read_bytes()


# Its outputs depend on the rest of the batch, as rounding may make them, but so little that they are cached.
SWAYED = two_layers(
    "m = ReduceMean <axes = [0]> (z) t = Constant <value_float = 1e-6> () s = Mul (m, t) y = Add (z, s)"
)


@pytest.mark.parametrize(
    "options",
    [
        {"model": SWAYED, "validate_every": 2},
        {"optimizer": "sgd", "micro_batch_size": 6, "quant_delay": 9, "validation_data": vectors(9, seed=3)},
        {"model": normalized_convolution(), "data": images(20), "batch_norm": "live"},
    ],
    ids=["adam", "sgd", "live"],
)
def test_a_resumed_run_equals_an_unbroken_one_and_does_not_calibrate_again(options, monkeypatch):
    whole = run(**options, checkpoint=None, log="whole.log")
    run(**options, log="broken.log", callbacks=stop_at(7))
    monkeypatch.setattr(quantize.pipeline.job, "calibrate_in_place", None)
    steps = []
    assert run(**options, log="broken.log", callbacks=[lambda result: steps.append(result.step)]) == whole
    assert steps == [8, 9, 10, 11, 12]
    assert logged("broken.log") == logged("whole.log")


def test_the_best_state_and_spent_patience_survive():
    options = {
        "steps": 100,
        "learning_rate": 0.01,
        "schedule": "constant",
        "validate_every": 1,
        "patience": 3,
    }
    first = run(**options, log="log")
    losses = [loss for _, _, loss in logged("log")]
    assert 0 < np.argmin(losses) == len(losses) - 4
    assert run(**options, callbacks=[pytest.fail]) == first


def test_a_run_without_steps_keeps_its_calibration(monkeypatch):
    first = run(steps=0)
    monkeypatch.setattr(quantize.pipeline.job, "calibrate_in_place", None)
    assert run(steps=0) == first


def test_a_long_calibration_is_saved_before_any_step(monkeypatch):
    whole = run(checkpoint=None)
    monkeypatch.setattr(quantize.pipeline.job, "LONG_CALIBRATION_SECONDS", -1)
    with pytest.raises(Crash):
        run(callbacks=crash_at(1))
    monkeypatch.setattr(quantize.pipeline.job, "calibrate_in_place", None)
    assert run() == whole


def test_a_graph_comes_back_from_packing_as_it_was(monkeypatch):
    graph = calibrated(two_layers(), vectors(8))
    # As the opset converter leaves them: a tensor that is stored as a list of numbers, not as bytes.
    listed = ir.serde.deserialize_tensor(onnx.helper.make_tensor("axes", onnx.TensorProto.INT64, [1], [2]))
    graph.graph.register_initializer(ir.val("axes", const_value=listed))
    monkeypatch.setattr(skeleton, "LARGE_TENSOR_BYTES", 200)
    packed = PackedModel.of(graph)
    assert packed.weights
    assert as_proto(packed.unpack()) == as_proto(graph)


@pytest.mark.parametrize(("cost", "steps"), [(0.1, [1, 6, 11, 16, 21, 26, 30]), (0.5, [1, 11, 21, 30])])
def test_it_saves_after_the_first_step_then_every_five_seconds_or_for_a_twentieth_of_the_time(
    cost, steps, monkeypatch
):
    clock, written = [0.0], []

    def write(path, facts, arrays):
        written.append(facts["training"]["step"])
        clock.append(clock[-1] + cost)

    monkeypatch.setattr(checkpoint, "time", types.SimpleNamespace(monotonic=lambda: clock[-1]))
    monkeypatch.setattr(container, "write", write)
    run(steps=30, callbacks=[lambda _: clock.append(clock[-1] + 1.001)])
    assert written == steps


def test_a_trainer_saves_on_request_and_resumes():
    graph, options = calibrated(two_layers(), vectors(40)), TrainOptions(9, 8, checkpoint=FILE)
    first = Trainer(graph, vectors(40), options)
    for _ in range(4):
        first.step()
    first.save_checkpoint()
    second = Trainer(graph, vectors(40), options)
    assert second.steps_taken == 4
    assert [result.loss for result in second] == [result.loss for result in first]


def test_any_damage_is_noticed(saved):
    places = [*range(30), *range(30, len(saved), len(saved) // 50), len(saved) - 1]
    flipped = (saved[:at] + bytes([saved[at] ^ 1]) + saved[at + 1 :] for at in places)
    for content in (*flipped, *(saved[:at] for at in places), saved + b"\0"):
        FILE.write_bytes(content)
        with pytest.raises(QuantizeError, match="damaged"):
            container.read(FILE)


def one_number_changed():
    data = vectors(90)
    data["x"][57, 3] += 1e-3
    return data


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": two_layers(seed=9)}, "another model"),
        ({"model": two_layers("y = Tanh (z)")}, "another model"),
        ({"data": one_number_changed()}, "other data"),
        ({"data": vectors(90) | {"labels": np.arange(90) % 6}}, "other data"),
        ({"steps": 13}, "steps: 12, where this run has 13"),
        ({"weight_bits": None}, "weight_bits: 3, where this run has the default"),
        ({"calibrator": "auto"}, "calibrator"),
        ({"freeze": ["first"]}, "freeze"),
        ({"seed": 1}, "seed"),
        ({"teacher": two_layers()}, "no teacher"),
        ({"validation_data": vectors(9)}, "no validation data"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_left_alone(saved, options, cause):
    FILE.write_bytes(saved)
    with pytest.raises(QuantizeError, match=cause):
        run(**options)
    assert FILE.read_bytes() == saved


def test_where_files_lie_and_how_the_result_is_stored_do_not_matter(saved):
    FILE.write_bytes(saved)
    onnx.save(two_layers(), "moved.onnx", save_as_external_data=True, size_threshold=0)
    np.savez_compressed("data.npz", **vectors(90))
    with pytest.raises(Crash):
        run(
            "moved.onnx", "data.npz", threads=2, format="qoperator", skip=[], callbacks=crash_at(6), log="log"
        )
    assert [step for step, _, _ in logged("log")] == [6]


def test_a_later_version_is_refused(saved):
    FILE.write_bytes(saved.replace(b"checkpoint %d" % container.FORMAT_VERSION, b"checkpoint 99", 1))
    with pytest.raises(QuantizeError, match="upgrade onnx-qat"):
        run()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_disk_without_room_loses_nothing_that_was_saved(saved):
    import resource

    FILE.write_bytes(saved)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = [lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (len(saved) // 2, limits[1]))]
    try:
        with pytest.raises(QuantizeError, match=r"cannot write the checkpoint.*go on from the last"):
            run(callbacks=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in Path().iterdir()} == {FILE: saved}
