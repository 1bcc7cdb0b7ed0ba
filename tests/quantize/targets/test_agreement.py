"""For every target and format, the file computes what was simulated, and training improves it."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import quantize
from tests.quantize.targets.models import MODELS, scale_and_zero_point
from tests.selection import full_only
from tests.support import as_proto, plain_session, run_plain, sqnr_db, with_outputs

SETTINGS = {
    "ort-cpu": {},
    "ort-cpu-full": {"target": "ort-cpu-full"},
    "openvino": {"target": "openvino"},
    "openvino-narrow": {"target": "openvino", "weight_bits": 4, "activation_bits": 6},
    "tensorrt": {"target": "tensorrt"},
    "float8": {"target": "tensorrt", "float8": True},
    "qnn": {"target": "qnn"},
    "qnn-16": {"target": "qnn", "activation_bits": 16},
    "blocks": {"block_size": 16, "weight_bits": 4},
    "tensorrt-blocks": {"target": "tensorrt", "block_size": 64},
}


def step_at(value, numbers):
    """The distance between neighbouring levels around these numbers. A float tensor has none."""
    scale, zero_point = scale_and_zero_point(value) or (0, np.uint8(0))
    return np.maximum(np.abs(numbers) / 8, scale / 512) if "float8" in zero_point.dtype.name else scale


def assert_each_node_agrees(graph, exported, data):
    """Each node of the export is fed what its twin read, so that one tipped rounding cannot grow into many."""
    twins = {node.name: node for node in graph.graph if node.op_type != "Concat"}
    activations = set(exported.graph.inputs)
    for node in exported.graph:
        activations.update(node.outputs if activations.intersection(node.inputs) else ())
    uses = [
        (node, index, twins[node.name].inputs[index].name)
        for node in exported.graph
        for index, x in enumerate(node.inputs[:2])
        if node.name in twins
        and x.producer()
        and (scale_and_zero_point(x) or node.op_type in ("Conv", "MatMul"))
        if x in activations
    ]
    assert len(uses) >= 2
    simulated = quantize.Session(with_outputs(graph, *(twin for *_, twin in uses))).run(data)
    feeds, wanted = dict(data), {}
    for node, index, twin in uses:
        x, fed = node.inputs[index], ir.val(f"{node.name}/fed_{index}", ir.DataType.FLOAT)
        numbers = simulated[twin]
        if (
            node.op_type == "Conv"
            and (levels := x.producer().inputs[0].producer())
            and levels.op_type == "Pad"
        ):
            numbers = np.pad(numbers, [(0, 0), (0, 4 - numbers.shape[1]), (0, 0), (0, 0)])
        wanted[x.name], feeds[fed.name] = (numbers, step_at(x, numbers)), numbers
        exported.graph.inputs.append(fed)
        node.replace_input_with(index, fed)
    got = plain_session(with_outputs(exported, *wanted), optimize=False).run(list(wanted), feeds)
    for array, (name, (numbers, step)) in zip(got, wanted.items(), strict=True):
        assert (np.abs(array - numbers) <= step + 1e-5 * np.abs(numbers).max()).all(), name


@pytest.mark.covering
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", MODELS)
def test_layer_by_layer_within_one_step(name, setting):
    (make, draw), calibrator = MODELS[name], "auto" if name == "branching" else "minmax"
    graph = quantize.calibrate(
        quantize.create_training_graph(make(), **SETTINGS[setting]), draw(16), calibrator=calibrator
    )
    graph, data = quantize.create_eval_graph(graph), draw(8, seed=3)
    exported = quantize.export(graph)
    onnx.checker.check_model(as_proto(exported), full_check=True)
    assert_each_node_agrees(graph, quantize.load(exported), data)
    (got,) = run_plain(exported, data, optimize=False)
    assert sqnr_db(next(iter(quantize.Session(graph).run(data).values())), got) > 40
    assert sqnr_db(got, plain_session(exported, never_saturates=True).run(None, data)[0]) > 25
    assert sqnr_db(run_plain(make(), data)[0], got) > (
        8 if "narrow" in setting or "blocks" in setting else 14
    )


@pytest.mark.parametrize(
    "options",
    [
        {"target": "tensorrt", "float8": True},
        full_only({"target": "qnn", "weight_bits": 3}),
        full_only({"target": "openvino", "weight_bits": 3}),
        {"block_size": 16, "weight_bits": 2},
        full_only({"weight_bits": 3, "format": "qoperator"}),
    ],
    ids=str,
)
def test_training_improves_the_file(options):
    (make, draw), options = MODELS["encoder"], dict(options)
    format = options.pop("format", "qdq")
    graph = quantize.calibrate(
        quantize.create_training_graph(make(), **options), draw(512), calibrator="minmax"
    )
    trained, data = quantize.train(graph, draw(512), steps=40), draw(512, seed=1)
    before, after = (run_plain(quantize.export(each, format), data)[0] for each in (graph, trained))
    (wanted,) = run_plain(make(), data)
    assert sqnr_db(wanted, after) > sqnr_db(wanted, before) + 0.5
