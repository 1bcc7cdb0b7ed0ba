import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import quantize
from tests.saturation import saturating_kernels
from tests.support import as_proto, initializers, plain_session, sqnr_db

FOLDER = Path(__file__).parents[1] / "cases"
CASES = json.loads((FOLDER / "cases.json").read_text())


def feed_sets(case, session):
    """The samples as stored; then in batches of 5 and with free inner axes 2 shorter, where that is allowed."""
    data = dict(np.load(FOLDER / f"{case['name']}.npz"))
    shapes = {each.name: each.shape for each in session.get_inputs()}
    for size, crop in ((8, 0), (5, 2)):
        size = case["batch_size"] or size
        cut = {
            name: [slice(0, max(n - crop, 0) if isinstance(free, str) else n) for free, n in pairs]
            for name, array in data.items()
            if (pairs := list(zip(shapes[name], array.shape, strict=True))[1:]) is not None
        }
        yield [{k: v[(slice(i, i + size), *cut[k])] for k, v in data.items()} for i in range(0, 64, size)]


def interface(session):
    return [(each.name, each.type) for each in (*session.get_inputs(), *session.get_outputs())]


@pytest.mark.parametrize("steps", [0, 20])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_default_settings_give_a_faithful_integer_model(case, steps):
    source = FOLDER / f"{case['name']}.onnx"
    exported = as_proto(quantize.quantize_model(source, source.with_suffix(".npz"), steps=steps, threads=1))
    onnx.checker.check_model(exported, full_check=True)

    stored = initializers(exported)
    assert not [
        name for name, array in stored.items() if array.dtype.kind == "f" and np.squeeze(array).ndim > 1
    ]
    scales = [stored[node.input[1]] for node in exported.graph.node if node.op_type.endswith("antizeLinear")]
    assert all((np.isfinite(scale) & (scale > 0)).all() for scale in scales)
    assert any(node.op_type == "QuantizeLinear" for node in exported.graph.node)
    assert not saturating_kernels(exported)

    reference = plain_session(source, optimize=False)
    for optimize in (False, True):
        session = plain_session(exported, optimize)
        assert interface(session) == interface(reference)
        for feeds in feed_sets(case, reference):
            wanted, got = (
                zip(*(s.run(None, feed) for feed in feeds), strict=True) for s in (reference, session)
            )
            for pair in zip(wanted, got, strict=True):
                assert [y.shape for y in pair[0]] == [y.shape for y in pair[1]]
                flat = (np.concatenate([y.ravel() for y in each]) for each in pair)
                assert sqnr_db(*flat) >= case["min_sqnr_db"]
