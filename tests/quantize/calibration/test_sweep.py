import numpy as np
import pytest

import quantize
from quantize import Session
from quantize.calibration import sweep
from quantize.calibration.activation_store import ActivationStore
from quantize.calibration.equalization import equalize
from quantize.calibration.ranges import partners_of, set_activation_ranges
from quantize.calibration.source import Source
from quantize.data import DataOptions, open_samples
from quantize.data.signature import signature_of
from quantize.graph.files import open_model
from quantize.graph.modes import float_model
from quantize.graph.quantizer import quantizers_in
from quantize.runtime.cpu.backend import CpuBackend
from quantize.runtime.progress import QUIET
from rewrites.values import find_values, required_inputs
from tests.support import normal, parse, run_plain, sqnr_db, with_outputs


class CountingBackend(CpuBackend):
    opened = 0

    def open(self, *arguments, **flags):
        type(self).opened += 1
        return super().open(*arguments, **flags)


def source_of(model, data):
    samples = open_samples(data, signature_of(required_inputs(model.graph)), DataOptions())
    return Source(samples, range(len(samples)), 0, CountingBackend(1), QUIET)


def residual_network():
    return parse(
        """g (float[N, 3, 6, 5] x) => (float[N, 4, 6, 5] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, u) r = Relu (a) b = Conv (r, v) c = Relu (b)
            d = Conv (c, w) s = Add (d, r) e = Relu (s) y = Conv (e, z)
        }""",
        u=normal(0, 4, 3, 3, 3) * np.float32([0.02, 1, 30, 1]).reshape(4, 1, 1, 1),
        v=normal(1, 4, 4, 1, 1) / np.float32([0.02, 1, 30, 1]).reshape(4, 1, 1),
        w=normal(2, 4, 4, 1, 1) * np.float32([0.02, 1, 30, 1]).reshape(4, 1, 1, 1),
        z=normal(3, 4, 4, 1, 1) / np.float32([0.02, 1, 30, 1]).reshape(4, 1, 1),
    )


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("memory", [0, 12_000, 1 << 30], ids=["disk", "both", "memory"])
def test_a_sweep_gives_the_models_own_tensors(memory, channels_last, monkeypatch):
    monkeypatch.setattr(sweep, "_MEMORY_BYTES", memory)
    data, names = {"x": normal(4, 20, 3, 6, 5)}, ["r", "c", "e"]
    _, *tensors = run_plain(with_outputs(residual_network(), *names), data)
    model = open_model(residual_network())
    with sweep.sweeping(model, source_of(model, data), channels_last=channels_last) as one:
        for value, wanted in zip(find_values(model.graph, names), tensors, strict=True):
            np.testing.assert_allclose(np.concatenate(list(one.arrays(value))), wanted, rtol=1e-4, atol=1e-4)


def test_layers_share_a_session_only_if_they_differ_in_nothing_but_weights(monkeypatch):
    monkeypatch.setattr(CountingBackend, "opened", 0)
    kinds = [(0.1, "forth"), (0.1, "forth"), (0.5, "forth"), (0.1, "back"), (0.1, "forth"), (0.5, "forth")]
    layer = "m{0} = MatMul (h{0}, w{0}) g{0} = Gather <axis = 1> (m{0}, {3}) h{1} = LeakyRelu <alpha = {2}> (g{0})"
    layers = [layer.format(i, i + 1, *kind) for i, kind in enumerate(kinds)]
    proto = parse(
        f"""g (float[N, 3] h0) => (float[N, 3] y) <int64[3] forth = {{0, 1, 2}}, int64[3] back = {{2, 1, 0}}>
        {{ {" ".join(layers)} y = Neg (h6) }}""",
        **{f"w{i}": normal(i, 3, 3) for i in range(6)},
    )
    data, names = {"h0": normal(9, 10, 3)}, [f"h{i}" for i in range(1, 7)]
    _, *tensors = run_plain(with_outputs(proto, *names), data)
    model = open_model(proto)
    with sweep.sweeping(model, source_of(model, data)) as one:
        for value, wanted in zip(find_values(model.graph, names), tensors, strict=True):
            np.testing.assert_allclose(np.concatenate(list(one.arrays(value))), wanted, atol=1e-5)
    # There are three kinds, and only the first layer's input has a declared shape.
    assert CountingBackend.opened == 4


@pytest.mark.parametrize("surveyed", [40, 20])
def test_the_ranges_after_equalization_are_those_of_the_rescaled_tensors(surveyed):
    data, model = {"x": normal(4, 40, 3, 6, 5)}, quantize.create_training_graph(residual_network())
    activations, source = [q for q in quantizers_in(model.graph) if not q.is_weight], source_of(model, data)
    changed, survey = equalize(model, activations, {}, source.at_most(surveyed))
    assert "r" in changed
    set_activation_ranges(model, activations, "minmax", source, survey)
    exact = float_model(model, original=False, outputs=[q.x.name for q in activations])
    for quantizer, x in zip(activations, Session(exact).run(data).values(), strict=True):
        np.testing.assert_allclose(quantizer.stored_range(), (min(x.min(), 0), x.max()), rtol=1e-4)


def test_memory_is_reused_only_when_no_view_of_it_is_left(tmp_path):
    store, first, second = ActivationStore(tmp_path, 0), normal(0, 300, 200), normal(1, 200, 200)
    view = store.copy(first).T[3:]
    address = view.base.ctypes.data
    held = store.copy(second)
    np.testing.assert_array_equal(view, first.T[3:])
    del view
    assert store.copy(second).ctypes.data == address != held.ctypes.data


def test_the_survey_knows_how_far_a_residual_input_matters():
    data, model = {"x": normal(4, 32, 3, 6, 5)}, quantize.create_training_graph(residual_network())
    activations, source = [q for q in quantizers_in(model.graph) if not q.is_weight], source_of(model, data)
    partners = partners_of(activations, "auto")
    set_activation_ranges(
        model, activations, "auto", source, equalize(model, activations, partners, source)[1]
    )
    surveyed = [q.stored_range() for q in activations]
    set_activation_ranges(model, activations, "auto", source)
    assert partners
    np.testing.assert_allclose(surveyed, [q.stored_range() for q in activations], rtol=1e-4)


@pytest.mark.parametrize(
    ("resize", "opset"),
    [
        ("Resize (r, none, scales)", 13),
        ("Resize (r, none, none, sizes)", 17),
        ("Resize <axes = [2, 3]> (r, , sides)", 18),
        ("Resize <axes = [3, -2]> (r, , , lengths)", 18),
    ],
)
def test_a_resize_between_small_layers(resize, opset):
    model = parse(
        f"""g (float[2, 3, 4, 4] x) => (float[2, 4, 8, 8] y) <int64[4] sizes = {{2, 4, 8, 8}}>
        {{ a = Conv (x, u) r = Relu (a) b = {resize} y = Conv (b, v) }}""",
        opset,
        **{
            "u": normal(0, 4, 3, 1, 1),
            "v": normal(1, 4, 4, 1, 1),
            "none": [],
            "scales": [1.0, 1, 2, 2],
            "lengths": [8, 8],
            "sides": [2.0, 2],
        },
    )
    exported, fresh = (
        quantize.quantize_model(model, {"x": normal(2, 32, 3, 4, 4)}),
        {"x": normal(3, 2, 3, 4, 4)},
    )
    assert sqnr_db(run_plain(model, fresh)[0], run_plain(exported, fresh)[0]) > 25
