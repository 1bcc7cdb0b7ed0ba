import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import quantize
from tests.saturation import saturating_kernels
from tests.selection import full_only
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


each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


def outputs_of(session, feeds):
    """For each output, its arrays from all batches."""
    return list(zip(*(session.run(None, feed) for feed in feeds), strict=True))


def flat(arrays):
    return np.concatenate([array.ravel() for array in arrays]).astype(np.float64)


def assert_valid_integer_model(exported):
    onnx.checker.check_model(exported, full_check=True)
    stored = initializers(exported)
    assert not [
        name for name, array in stored.items() if array.dtype.kind == "f" and np.squeeze(array).ndim > 1
    ]
    scales = [stored[node.input[1]] for node in exported.graph.node if node.op_type.endswith("antizeLinear")]
    assert all((np.isfinite(scale) & (scale > 0)).all() for scale in scales)
    assert any(node.op_type == "QuantizeLinear" for node in exported.graph.node)
    assert not saturating_kernels(exported)


@pytest.mark.parametrize("steps", [0, full_only(20)])
@each_case
def test_default_settings_give_a_faithful_integer_model(case, steps):
    source = FOLDER / f"{case['name']}.onnx"
    exported = as_proto(quantize.quantize_model(source, source.with_suffix(".npz"), steps=steps, threads=1))
    assert_valid_integer_model(exported)

    reference = plain_session(source, optimize=False)
    for optimize in (False, True):
        session = plain_session(exported, optimize)
        assert interface(session) == interface(reference)
        for feeds in feed_sets(case, reference):
            for wanted, got in zip(outputs_of(reference, feeds), outputs_of(session, feeds), strict=True):
                assert [y.shape for y in wanted] == [y.shape for y in got]
                assert sqnr_db(flat(wanted), flat(got)) >= case["min_sqnr_db"]


@pytest.mark.parametrize(
    "case",
    [full_only(each) if number % 5 else each for number, each in enumerate(CASES)],
    ids=lambda case: case["name"],
)
def test_training_moves_every_parameter_and_lowers_the_error_of_the_export(case):
    """Narrow weights and ranges without corrections leave an error for training to remove."""
    source = FOLDER / f"{case['name']}.onnx"
    data = source.with_suffix(".npz")
    graph = quantize.create_training_graph(source, weight_bits=2)
    calibrated = quantize.calibrate(graph, data, calibrator="minmax", threads=1)
    trained = quantize.train(calibrated, data, steps=20, validation_data=data, threads=1)

    before, after = initializers(calibrated), initializers(trained)
    parameters = quantize.collections(trained)["trainable_variables"]
    unmoved = [name for name in parameters if np.array_equal(before[name], after[name])]
    assert parameters and unmoved == case.get("without_gradient", [])

    reference = plain_session(source, optimize=False)
    feeds = next(feed_sets(case, reference))
    wanted = list(map(flat, outputs_of(reference, feeds)))

    def relative_error(exported):
        got = map(flat, outputs_of(plain_session(exported), feeds))
        return sum(np.mean((a - b) ** 2) / a.var() for a, b in zip(wanted, got, strict=True))

    exported = as_proto(quantize.export(trained))
    assert_valid_integer_model(exported)
    assert relative_error(exported) < 0.9 * relative_error(quantize.export(calibrated))


@pytest.mark.parametrize(
    "case",
    [each if "boxes" in each["name"] else full_only(each) for each in CASES],
    ids=lambda case: case["name"],
)
def test_learning_blocks_gives_a_valid_model_that_is_no_worse(case):
    source = FOLDER / f"{case['name']}.onnx"
    reference, errors = plain_session(source, optimize=False), []
    feeds = next(feed_sets(case, reference))
    for steps in (0, 20):
        options = {"weight_bits": 4, "activation_bits": 8, "reconstruct_steps": steps, "threads": 1}
        exported = as_proto(quantize.quantize_model(source, source.with_suffix(".npz"), **options))
        assert_valid_integer_model(exported)
        wanted, got = (map(flat, outputs_of(each, feeds)) for each in (reference, plain_session(exported)))
        errors.append(sum(np.mean((a - b) ** 2) / a.var() for a, b in zip(wanted, got, strict=True)))
    assert errors[1] < 1.2 * errors[0]
