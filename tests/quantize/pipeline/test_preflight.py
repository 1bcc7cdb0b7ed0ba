import onnx
import pytest

import quantize
from quantize.calibration import stage
from rewrites.passes import old_operators
from tests.support import as_proto, normal, parse

DATA = {"x": normal(0, 16, 2, 6, 6)}


def resizing():
    text = "g (float[N, 2, 6, 6] x) => (float[N, 2, 4, 4] y) { a = Conv (x, w) y = Resize (a, scales) }"
    return parse(text, 10, w=normal(1, 2, 2, 1, 1), scales=[1.0, 1.0, 0.75, 0.75])


@pytest.fixture
def no_calibration(monkeypatch):
    monkeypatch.setattr(stage, "set_activation_ranges", lambda *_: pytest.fail("the work has started"))


@pytest.mark.usefixtures("no_calibration")
def test_a_conversion_that_changes_the_model_is_found_before_the_work(monkeypatch):
    monkeypatch.setitem(
        old_operators.UPGRADES, "Resize", lambda op, node, _: op.Resize(node.inputs[0], None, node.inputs[1])
    )
    with pytest.raises(
        quantize.QuantizeError, match="the output 'y' changed when the model was brought into"
    ):
        quantize.quantize_model(resizing(), DATA, threads=1)


@pytest.mark.usefixtures("no_calibration")
def test_a_model_that_fails_the_checker_is_refused_before_the_work():
    model = parse(
        "g (float[N, 2, 6, 6] x) => (float[N, 2, 6, 6] y) { a = Conv (x, w) y = MemcpyToHost (a) }",
        w=normal(1, 2, 2, 1, 1),
    )
    with pytest.raises(quantize.QuantizeError, match=r"fails ONNX's checker.*MemcpyToHost"):
        quantize.quantize_model(model, DATA, threads=1)


def test_a_missing_name_or_output_shape_is_filled_in():
    model = resizing()
    model.graph.name = ""
    model.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.checker.check_model(as_proto(quantize.quantize_model(model, DATA, threads=1)))
