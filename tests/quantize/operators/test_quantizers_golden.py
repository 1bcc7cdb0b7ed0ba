import pytest

import quantize
from quantize import quant_ops
from tests.golden.cases import golden
from tests.support import identity_model

# Each instruction set and the bodies run the same model.
_models = {}


def model_for(case):
    if case.id not in _models:
        naming = {} if case.op == "FixedQuantize" else {"name_prefix": "q"}
        model = identity_model(case.arrays("inputs")["inputs"].shape[1:])
        model = quantize.insert(model, "x", getattr(quant_ops, case.op), **case.attrs, **naming)
        _models[case.id] = quantize.gradients(model, of=["y"], wrt=["x"])
    return _models[case.id]


@pytest.mark.covering
@golden("FixedQuantize", "LastValueQuantize", "MovingAvgQuantize")
def test_matches_tensorflow_step_by_step(case, native):
    inputs = case.arrays("inputs")
    session = quantize.Session(model_for(case), native=native)
    for step, (x, dy) in enumerate(zip(inputs["inputs"], inputs["gradients"], strict=True)):
        results = session.run({"x": x, "grad/y": dy})
        case.check("y_tf2", results["y"], step)
        case.check("dx", results["grad/x"], step)
        for end in {"min", "max"} & case.outputs.keys():
            case.check(end, session.variables[f"q/{end}"], step)
