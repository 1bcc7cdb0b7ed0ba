import numpy as np
import onnx_ir as ir
import pytest

from quantize import QuantizeError, Session
from tests.support import normal


def histogram(x, threads=1, **attributes):
    value, counts = ir.val("x", ir.DataType.FLOAT, ["N"]), ir.val("counts", ir.DataType.INT64)
    node = ir.node("Histogram", [value], attributes, domain="onnx_qat", outputs=[counts])
    graph = ir.Graph([value], [counts], nodes=[node], opset_imports={"": 17, "onnx_qat": 1}, name="g")
    return Session(ir.Model(graph, ir_version=10), threads=threads).run({"x": x})["counts"]


@pytest.mark.parametrize("size", [0, 1, 255, 257, 600_001])
def test_it_counts_as_numpy_does(size):
    x = np.round(normal(size, size) * 64) / 64
    wanted, _ = np.histogram(np.clip(x[x != 0], -2, 2), bins=32, range=(-2, 2))
    np.testing.assert_array_equal(histogram(x, threads=2, min=-2.0, max=2.0, bins=32), wanted)


def test_odd_numbers_and_ranges_stay_inside_the_bins():
    x = np.float32([np.nan, np.inf, -np.inf, 0, 1e-45, 3e38])
    assert histogram(x, min=0.0, max=1.0, bins=2).tolist() == [2, 2]
    assert histogram(x, min=0.0, max=0.0, bins=2).sum() == 4


@pytest.mark.parametrize("attributes", [{"bins": 0}, {"min": 2.0}, {"max": np.inf}])
def test_bad_attributes(attributes):
    with pytest.raises(QuantizeError, match="bins"):
        histogram(normal(0, 4), **({"min": 0.0, "max": 1.0, "bins": 4} | attributes))
