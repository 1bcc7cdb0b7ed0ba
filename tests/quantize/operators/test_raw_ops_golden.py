import pytest

from quantize import raw_ops
from tests.golden.cases import golden
from tests.quantize.operators.nodes import run_node

OUTPUTS = {
    "FakeQuantWithMinMaxVarsGradient": raw_ops.FakeQuantBackprops._fields,
    "FakeQuantWithMinMaxVarsPerChannelGradient": raw_ops.FakeQuantBackprops._fields,
    "QuantizeAndDequantizeV4Grad": raw_ops.QuantizeAndDequantizeBackprops._fields,
    "MaxPoolWithArgmax": raw_ops.Pooled._fields,
}


@pytest.mark.covering
@golden(*raw_ops.__all__)
def test_matches_tensorflow(case, native):
    inputs = case.arrays("inputs")
    if native:
        result = getattr(raw_ops, case.op)(**inputs, **case.attrs)
        results = result._asdict() if case.op in OUTPUTS else dict.fromkeys(case.outputs, result)
    else:
        names = OUTPUTS.get(case.op, case.outputs)
        found = run_node(case.op, inputs, native, len(names), ranks=False, **case.attrs)
        results = dict(zip(names, found, strict=True))
    assert results.keys() == case.outputs.keys()
    for name, array in results.items():
        case.check(name, array)
