"""What `qnn` does for a chip without floats. tests/conformance runs such files on the simulator."""

import numpy as np
import onnx
import pytest

import quantize
from quantize.cli import main
from quantize.pipeline.runtimes import worker
from quantize.pipeline.runtimes.vendors import RUNTIMES
from rewrites.enclosures import enclosed_nodes
from tests.conformance.patterns import ROWS
from tests.quantize.targets.models import MODELS, named, scale_and_zero_point
from tests.support import (
    as_proto,
    images,
    initializers,
    nodes_of,
    normal,
    parse,
    run_plain,
    small_cnn,
    sqnr_db,
)

BY_NAME = {row.name: row for row in ROWS}
on_simulator = pytest.mark.skipif(not RUNTIMES["htp"].installed(), reason="needs the extra [qnn]")


def exported_for_qnn(model, data, **options):
    return quantize.quantize_model(model, data, target="qnn", skip_runtime_check=True, threads=1, **options)


def on_htp(exported, feeds, folder):
    quantize.save(exported, path := folder / "small.onnx")
    (outputs,) = worker.htp(path, {name: x.shape for name, x in feeds.items()}, [feeds])
    return next(iter(outputs.values()))


@pytest.mark.parametrize("name", ["Attention, added mask", "Attention, mask by Where"])
def test_a_mask_works_although_calibration_saw_no_padding(name):
    model, data = BY_NAME[name].build()
    unpadded = data | {"mask": np.ones_like(data["mask"])}
    exported = exported_for_qnn(model, unpadded, activation_bits=16, steps=3)
    (got,) = run_plain(exported, data, optimize=False)
    assert sqnr_db(run_plain(model, data)[0], got) > 30 > 15 > sqnr_db(run_plain(model, unpadded)[0], got)


def test_attention_has_the_types_of_the_kernels_and_trains():
    make, draw = MODELS["encoder"]
    graph = quantize.create_training_graph(make(), "qnn", weight_bits=3, activation_bits=8)
    calibrated = quantize.calibrate(graph, draw(256), calibrator="minmax")
    trained, data = quantize.train(calibrated, draw(256), steps=30), draw(256, seed=1)
    before, after = (quantize.export(each, skip_runtime_check=True) for each in (calibrated, trained))
    for product in ("scores", "attend"):
        types = [scale_and_zero_point(x)[1].dtype.name for x in named(after, product).inputs]
        assert types == ["uint16", "uint8"]
    # The query's gradient comes only through both products and the Softmax.
    assert not np.array_equal(initializers(calibrated)["wq"], initializers(trained)["wq"])
    errors = [
        sqnr_db(run_plain(make(), data)[0], run_plain(each, data, False)[0]) for each in (before, after)
    ]
    assert errors[1] > errors[0] + 0.5


def test_the_default_gives_16_bits_where_8_will_not_do_and_nowhere_else():
    """One channel is a thousand times the others before a function that equalization cannot pass."""
    gains = np.ones((8, 1, 1, 1), np.float32)
    gains[0] = 1000
    model = parse(
        """g (float[N, 4, 8, 8] x) => (float[N, 4, 8, 8] y) {
            a = Conv (x, w)  [uneven] t = Tanh (a)  [even] b = Conv (t, v)  r = Relu (b)  [last] y = Conv (r, u) }""",
        w=normal(0, 8, 4, 1, 1, scale=0.5) * gains,
        v=normal(1, 64, 8, 1, 1, scale=0.3),
        u=normal(2, 4, 64, 1, 1, scale=0.2),
    )
    seen, data = ({"x": normal(seed, 64, 4, 8, 8)} for seed in (3, 4))
    default, narrow = (exported_for_qnn(model, seen, activation_bits=bits) for bits in (None, 8))
    figures = [
        sqnr_db(run_plain(model, data)[0], run_plain(each, data, False)[0]) for each in (default, narrow)
    ]
    assert figures[0] > 20 > 10 > figures[1]
    assert scale_and_zero_point(named(default, "uneven").inputs[0])[1].dtype == np.uint16
    assert scale_and_zero_point(named(default, "last").inputs[0])[1].dtype == np.uint8


def test_a_skipped_layer_is_enclosed_and_the_file_can_be_compared_and_imported():
    model, data = small_cnn(), images(32)
    exported = exported_for_qnn(model, data, skip=["block/pointwise"])
    onnx.checker.check_model(as_proto(exported), full_check=True)
    assert "block/pointwise" in [node.name for node in enclosed_nodes(exported.graph)]
    layers = {each.name for each in quantize.compare(model, exported, data).layers}
    assert layers >= {"stem/conv", "block/depthwise", "head/gemm"}
    again = quantize.export(quantize.create_training_graph(exported, "qnn"), skip_runtime_check=True)
    assert sqnr_db(run_plain(exported, data, False)[0], run_plain(again, data, False)[0]) > 60


def test_the_plan_says_what_runs_on_the_cpu(folder, capsys):
    onnx.save(BY_NAME["LSTM"].build()[0], "float.onnx")
    assert main(["plan", "float.onnx", "--target", "qnn"]) == 0
    assert "it runs on the CPU: it has no integer kernel" in capsys.readouterr().out


def test_a_pattern_still_picks_a_node_that_was_fused():
    model, data = BY_NAME["Gelu, with Erf"].build()
    exported = exported_for_qnn(model, data, skip=["Erf"], calibrator="minmax")
    assert sqnr_db(run_plain(model, data)[0], run_plain(exported, data, False)[0]) > 25
    graph = quantize.create_training_graph(model, "qnn", skip=["Erf"])
    assert nodes_of(graph, "Gelu")[0].outputs[0].consumers()[0].outputs[0].consumers()[0].op_type == "MatMul"


@on_simulator
@pytest.mark.parametrize(
    "options", [{"skip": ["block/pointwise"]}, {"scope": "block"}, {"weight_bits": 4}], ids=str
)
def test_options_give_files_that_the_simulator_computes(options, tmp_path):
    exported, data = exported_for_qnn(small_cnn(), images(32), **options), images(8, seed=1)
    assert sqnr_db(run_plain(exported, data, False)[0], on_htp(exported, data, tmp_path)) > 30


@on_simulator
def test_a_layer_of_16_bits_has_no_offset_on_the_simulator(tmp_path):
    """With any multipliers, the error would be about 7 steps."""
    model = parse("g (float[N, 64] x) => (float[N, 64] y) { y = MatMul (x, w) }", w=normal(0, 64, 64))
    data = {"x": normal(1, 32, 64)}
    exported = exported_for_qnn(model, data, activation_bits=16)
    error = on_htp(exported, data, tmp_path) - run_plain(exported, data, False)[0]
    assert error.std() < scale_and_zero_point(exported.graph.outputs[0])[0]
