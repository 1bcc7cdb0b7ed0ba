"""What stands between an export and the output, and the warnings that name layers."""

import itertools
import re
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import quantize
from quantize.data import DataOptions, open_samples
from quantize.data.signature import signature_of
from quantize.exporting.stage import export_in_place
from quantize.metrics.alignment import Alignment
from quantize.metrics.comparison import CompareOptions
from quantize.pipeline import timing, writing
from quantize.pipeline.measurement import Measurement
from quantize.runtime.backend import Backend
from quantize.targets.options import ExportOptions
from rewrites.values import array_of, assign, input_of
from tests.quantize.diagnosis import by_hand
from tests.quantize.diagnosis.by_hand import FLOAT, X
from tests.support import normal, parse, run_plain, sqnr_db

QUANTIZE = "quantize float.onnx --data data.npz -o small.onnx"
DEFAULTS = ExportOptions()


def faulty_export(graph, options=DEFAULTS, factor=2):
    exported = export_in_place(graph, options)
    scale = exported.graph.initializers["w2/scale"]
    assign(scale, array_of(scale) * np.float32(factor))
    return exported


def calibrated(model, data, **settings):
    graph = quantize.calibrate(quantize.create_training_graph(model, **settings), data, calibrator="minmax")
    samples = open_samples(data, signature_of(list(graph.graph.inputs)), DataOptions())
    return graph, Measurement(
        model, Alignment(graph, Backend(1)), samples, list(range(len(samples))), CompareOptions(threads=1)
    )


def measure(graph, reference):
    return writing.export_checked(graph, DEFAULTS, measurement=reference)


@pytest.fixture
def verified_export(monkeypatch):
    """Checks what another function exports, as the Python functions check theirs."""

    def verified_export(graph, export, reference=None):
        monkeypatch.setattr(writing, "export_in_place", lambda graph, _: export(graph))
        return (measure(graph, reference) if reference else writing.export_checked(graph, DEFAULTS)).model

    return verified_export


def test_an_export_that_is_not_the_simulation_replaces_nothing(given, run, folder, monkeypatch):
    given(FLOAT, {"x": X})
    Path("small.onnx").write_text("what was there")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(writing, "export_in_place", faulty_export)
    status, _, err = run(f"{QUANTIZE} --calibrator minmax")
    assert status == 2
    assert re.search(r"refused, as the output 'y' differs .*SQNR -?0\.0 dB", err)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_the_float_weights_are_gone_while_the_export_is_measured(given, monkeypatch):
    given(FLOAT, {"x": X})
    graph, reference = calibrated(FLOAT, {"x": X}, weight_bits=4)
    weight, seen = weakref.ref(graph.graph.initializers["w1"].const_value), []
    monkeypatch.setattr(writing, "_run_checker", lambda _: seen.append(weight()))
    measure(graph, reference)
    assert seen == [None]


def test_the_function_refuses_a_gross_mismatch_and_warns_of_a_lesser_one(verified_export, caplog):
    graph, reference = calibrated(FLOAT, {"x": X})
    verified_export(graph.clone(), partial(export_in_place, options=DEFAULTS), reference)
    assert not caplog.messages
    verified_export(graph.clone(), partial(faulty_export, factor=1.07), reference)
    assert "differs from the simulation" in caplog.text
    with pytest.raises(quantize.QuantizeError, match="refused"):
        verified_export(graph, faulty_export, reference)


def test_a_quantized_input_may_differ_from_its_simulation_by_the_noise_of_its_grids(verified_export, caplog):
    """Its original is no yardstick, as that equals the simulation."""
    original = by_hand.quantized(hidden_step=np.float32(0.5))
    graph, reference = calibrated(original, {"x": X / 3})

    def export(graph, factor):
        exported = export_in_place(graph, DEFAULTS)
        scale = input_of(exported.graph[-1], 1).producer().inputs[1]
        assign(scale, array_of(scale) * np.float32(factor))
        return exported

    verified_export(graph.clone(), partial(export, factor=1.15), reference)
    assert "simulation" not in caplog.text
    with pytest.raises(quantize.QuantizeError, match="refused"):
        verified_export(graph, partial(export, factor=3), reference)


def test_without_data_a_model_that_does_not_load_is_refused(verified_export):
    def export(graph):
        exported = export_in_place(graph, DEFAULTS)
        exported.opset_imports["elsewhere"] = 1
        exported.graph[-1].domain = "elsewhere"
        return exported

    with pytest.raises(quantize.QuantizeError, match="onnxruntime cannot load"):
        verified_export(calibrated(FLOAT, {"x": X})[0], export)


def test_kernels_that_overflow_are_named_and_refuse_no_file_for_other_hardware(given, run, caplog):
    text = 'g (float[N, 64] x) => (float[N, 4] y) { ["hot"] y = MatMul (x, w) }'
    data = {"x": 1 - np.abs(normal(0, 16, 64, scale=0.05))}
    given(parse(text, w=np.ones((64, 4))), data)
    assert run(f"{QUANTIZE} --target ort-cpu-full --calibrator minmax")[0] == 0
    (fused,), (plain,) = (run_plain("small.onnx", data, optimize) for optimize in (True, False))
    overflows = sqnr_db(plain, fused) < 20
    assert ("the 8-bit weights of 'hot' can overflow" in caplog.text) == overflows
    assert ("--target ort-cpu" in run("compare float.onnx small.onnx --data data.npz")[1]) == overflows


def test_a_ruined_output_names_the_layer(given, run):
    text = """g (float[N, 500] x) => (float[N, 4] y) {
        t = Tanh (x) ["sound"] a = MatMul (t, v) p = Softmax (x) ["ruinous"] b = MatMul (p, w) y = Add (a, b) }"""
    given(
        parse(text, w=normal(0, 500, 4), v=normal(1, 500, 4, scale=1e-3)),
        {"x": normal(1, 16, 500, scale=0.1)},
    )
    status, _, err = run(f"{QUANTIZE} --activation-bits 4 --calibrator minmax")
    assert (status, "most damage comes from 'ruinous' (" in err, "sound" in err) == (0, True, False)


@pytest.fixture
def clock(monkeypatch):
    """Makes the runs of the two models take these milliseconds in turn."""

    def clock(*milliseconds):
        steps = itertools.chain.from_iterable((0, each / 1000) for each in itertools.cycle(milliseconds))
        ticks = itertools.accumulate(steps)
        monkeypatch.setattr(timing, "_processor_time", lambda: next(ticks))

    return clock


def test_a_slow_file_names_the_layers_without_integer_kernels(given, run, clock):
    given(FLOAT, {"x": X})
    assert run(f"{QUANTIZE} --skip first")[::2] == (0, "")
    written = Path("small.onnx").read_bytes()
    clock(10, 30)
    status, _, err = run(f"{QUANTIZE} --skip first")
    assert (status, Path("small.onnx").read_bytes()) == (0, written)
    assert "takes 3.0 times as long" in err
    assert "no integer kernel for 'first';" in err


def test_a_slow_file_of_integers_names_its_slowest_layers(given, run, clock):
    given(FLOAT, {"x": X})
    clock(10, 30)
    err = run(QUANTIZE)[2]
    assert all(part in err for part in ("its slowest layers are", "'first'", "'second'"))


@pytest.mark.parametrize(
    ("milliseconds", "flags"),
    [
        ((0.01, 0.5), ""),
        ((10, 30) * 4 + (10, 10), ""),
        ((10, 30), "--target tensorflow"),
        ((10, 30), "--target openvino"),
    ],
    ids=["tiny", "noise", "tensorflow", "openvino"],
)
def test_no_warning_of_speed(given, run, clock, milliseconds, flags):
    given(FLOAT, {"x": X})
    clock(*milliseconds)
    status, _, err = run(f"{QUANTIZE} {flags} --calibrator minmax")
    assert (status, "as long" in err) == (0, False)
