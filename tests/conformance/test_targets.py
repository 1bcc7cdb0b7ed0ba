"""Each row of the table goes through each target, and then through that target's own runtime if it is installed."""

import pytest

from docs.support_table import PAGE, updated_page
from quantize.graph.dataflow import MOVING_OPS
from quantize.pipeline.runtimes import worker
from quantize.pipeline.runtimes.vendors import RUNTIMES
from quantize.targets.saturation import processor_saturates
from tests.conformance.patterns import ROWS, TRAPS
from tests.conformance.running import Trial, float_operators
from tests.selection import full_only

# These are in the default run too.
_QUICK = ("Attention, added mask", "ConvTranspose, grouped", "GRU", "bias_overflow", "float16_model")
each_row = pytest.mark.parametrize(
    "row", [row if row.name in _QUICK else full_only(row) for row in ROWS], ids=lambda row: row.name
)


def needs(name):
    return pytest.mark.skipif(
        not RUNTIMES[name].installed(), reason=f"needs the extra [{RUNTIMES[name].extra}]"
    )


def assert_faithful(trial, outputs, row):
    """It is close to float, and no further from the file's plain arithmetic than rounding explains."""
    plain = trial.in_onnxruntime(optimize=False)
    assert trial.sqnr_db(outputs) >= row.least_sqnr_db
    assert trial.sqnr_db(outputs, plain) >= min(trial.sqnr_db(plain) - 5, 35)


@pytest.mark.parametrize("target", ["ort-cpu", full_only("ort-cpu-full")])
@each_row
def test_onnxruntime(row, target, tmp_path):
    trial = Trial.of(row, tmp_path / "small.onnx", target=target)
    never_saturates = target == "ort-cpu-full" and processor_saturates()
    assert_faithful(trial, trial.in_onnxruntime(never_saturates=never_saturates), row)


@needs("openvino")
@each_row
def test_openvino(row, tmp_path):
    trial = Trial.of(row, tmp_path / "small.onnx", target="openvino")
    assert_faithful(trial, worker.openvino(trial.path, trial.shapes, trial.batches), row)


@pytest.mark.parametrize("float8", [False, full_only(True)], ids=["int8", "float8"])
@each_row
def test_tensorrt(row, float8, tmp_path):
    trial = Trial.of(row, tmp_path / "small.onnx", target="tensorrt", float8=float8)
    # float8 has 4 significant bits, which give each tensor 31 dB.
    assert trial.sqnr_db(trial.in_onnxruntime(optimize=False)) >= row.least_sqnr_db - 7 * float8
    if RUNTIMES["tensorrt"].installed():
        worker.tensorrt(trial.path, trial.shapes, trial.batches)


@pytest.mark.parametrize("bits", [None, full_only(16)])
@each_row
def test_htp(row, bits, tmp_path):
    trial = Trial.of(row, tmp_path / "small.onnx", target="qnn", activation_bits=bits)
    assert trial.sqnr_db(trial.in_onnxruntime(optimize=False)) >= row.least_sqnr_db
    if not RUNTIMES["htp"].installed():
        return
    session = worker.htp_session(trial.path, trial.shapes)
    names = [y.name for y in session.get_outputs()]
    assert_faithful(
        trial, [dict(zip(names, session.run(None, each), strict=True)) for each in trial.batches], row
    )

    if row in TRAPS:
        return
    parts = session.get_provider_graph_assignment_info()
    on_cpu = {node.op_type for part in parts if "CPU" in part.ep_name for node in part.get_nodes()}
    on_cpu -= {"QuantizeLinear", "DequantizeLinear"}
    if planned := set(float_operators(row, "qnn")):
        # onnxruntime fuses and expands some operators, and an enclosure also holds moves and casts.
        assert "Scan" in on_cpu
        assert not on_cpu - planned - {"Scan", "Cast", *MOVING_OPS}
    else:
        assert not on_cpu
        assert sum("QNN" in part.ep_name for part in parts) == 1


def test_the_table_of_support_is_current():
    assert PAGE.read_text(encoding="utf-8") == updated_page(), "run `python -m docs.support_table`"
