import logging

import numpy as np
import onnx
import pytest

import quantize
from tests.golden.cases import golden
from tests.support import (
    as_proto,
    images,
    nodes_of,
    normal,
    parse,
    run_plain,
    small_cnn,
    sqnr_db,
    with_outputs,
)
from tests.training_support import calibrated, two_layers, vectors

NCHW, NHWC, OIHW, HWIO = (0, 3, 1, 2), (0, 2, 3, 1), (3, 2, 0, 1), (2, 3, 1, 0)
RANGES = {
    f"{role}_{end}": f"layer/{role}_quant/{end}" for role in ("weights", "act") for end in ("min", "max")
}
PARAMETERS = ["weights", "gamma", "beta"]


def conv_norm_relu6(case):
    start = case.arrays("inputs")
    return parse(
        f"""g (float[N, 2, 3, 3] x) => (float[N, 3, 2, 2] y) {{
            ["layer/Conv2D"] c = Conv (x, weights)
            ["layer/BatchNorm"] preactivation, new_mean, new_variance = BatchNormalization
                <epsilon = {case.model["epsilon"]}, momentum = {case.model["decay"]}, training_mode = 1>
                (c, gamma, beta, moving_mean, moving_variance)
            ["layer/Relu6"] y = Clip (preactivation, zero, six)
        }}""",
        weights=start["weights"].transpose(OIHW),
        zero=0.0,
        six=6.0,
        **{name: start[name] for name in ("gamma", "beta", "moving_mean", "moving_variance")},
    )


@pytest.mark.covering
@golden("experimental_create_training_graph", "experimental_create_eval_graph")
def test_matches_tensorflow_step_by_step(case, native):
    given = case.arrays("inputs")
    graph = getattr(quantize, case.op)(conv_norm_relu6(case), **case.attrs)
    folded = nodes_of(graph, "LastValueQuantize")[0].inputs[0].name
    if "gradients" in given:
        graph = quantize.gradients(graph, of=["y"], wrt=PARAMETERS)
    session = quantize.Session(with_outputs(graph, "preactivation", folded), native)
    session.variables.update({RANGES[key]: given[key] for key in RANGES.keys() & given.keys()})
    for step, x in enumerate(given["inputs"]):
        feeds = {"x": x} | ({"grad/y": given["gradients"][step]} if "gradients" in given else {})
        results = session.run({name: array.transpose(NCHW) for name, array in feeds.items()})
        got = {name: results[name].transpose(NHWC) for name in ("y", "preactivation")}
        got |= {"folded_weights": results[folded].transpose(HWIO)}
        got |= {key: session.variables[name] for key, name in RANGES.items()}
        got |= {name: session.variables[name] for name in ("moving_mean", "moving_variance")}
        if "gradients" in given:
            got |= {f"d{name}": results[f"grad/{name}"] for name in PARAMETERS}
            got["dweights"] = got["dweights"].transpose(HWIO)
        assert got.keys() == case.outputs.keys()
        for name, array in got.items():
            case.check(name, array, step)


def layers(nodes):
    weights = {name: normal(seed, 4, 4) for seed, name in enumerate(("w", "v"))}
    return parse(
        f"g (float[N, 4] x) => (float[N, 4] y) {{ {nodes} }}", b=normal(2, 4), c=normal(3, 4), **weights
    )


def placement(graph):
    """For each quantizer's name, the type of the node whose result it reads, or the weight."""
    found = {}
    for node in nodes_of(graph, "LastValueQuantize", "MovingAvgQuantize"):
        source = node.inputs[0]
        found[node.inputs[1].name.removesuffix("/min")] = (
            source.producer().name if source.producer() else source.name
        )
    return found


LAYER = '["a/l/MatMul"] m = MatMul (x, w) ["a/l/Bias"] z = Add (m, b)'
WEIGHTS = {"a/l/weights_quant": "w"}


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        (f'{LAYER} ["a/l/Relu"] y = Relu (z)', {"a/l/act_quant": "a/l/Relu"}),
        (
            '["a/l/MatMul"] m = MatMul (x, w) ["a/l/Id"] i = Identity (m) y = Neg (i)',
            {"a/l/act_quant": "a/l/Id"},
        ),
        ('["a/l/Gemm"] z = Gemm (x, w, b) y = Sigmoid (z)', {"a/l/act_quant": "a/l/Gemm"}),
        (
            f'{LAYER} ["a/Add"] s = Add (z, x) ["a/Relu"] y = Relu (s)',
            {"a/l/conv_quant": "a/l/Bias", "a/act_quant": "a/Relu"},
        ),
        (
            f'{LAYER} ["a/l/Relu"] r = Relu (z) ["b/Add"] y = Add (r, x)',
            {"a/l/act_quant": "a/l/Relu", "b/post_activation_bypass_quant": "b/Add"},
        ),
        (f'{LAYER} ["a/l/Relu"] r = Relu (z) s = Add (r, x) y = Relu (s)', {"a/l/act_quant": "a/l/Relu"}),
        (
            f'{LAYER} ["Add"] s = Add (z, x) f = Flatten (s) ["Mul"] y = Mul (f, x)',
            {
                "a/l/act_quant": "a/l/Bias",
                "Add/activation_Add_quant": "Add",
                "Mul/activation_Mul_quant": "Mul",
            },
        ),
        (
            '["a/l/MatMul"] m = MatMul (x, w) ["p/Gemm"] y = Gemm (m, v, b)',
            {"a/l/act_quant": "a/l/MatMul", "p/weights_quant": "v", "p/act_quant": "p/Gemm"},
        ),
        (
            f'{LAYER} ["a/k/Gemm"] k = Gemm (x, v, c) s = Add (z, k) ["a/Relu"] y = Relu (s)',
            {
                "a/l/conv_quant": "a/l/Bias",
                "a/act_quant": "a/Relu",
                "a/k/weights_quant": "v",
                "a/k/act_quant": "a/k/Gemm",
            },
        ),
    ],
)
def test_placement(nodes, wanted):
    graph = quantize.create_training_graph(layers(nodes), target="tensorflow")
    assert placement(graph) == WEIGHTS | wanted
    assert as_proto(quantize.experimental_create_training_graph(graph)) == as_proto(graph)


@pytest.mark.parametrize(
    ("nodes", "complaint"),
    [
        ('["lone"] m = MatMul (x, w) y = Sigmoid (m)', "stay float: 'lone'"),
        (
            '["a"] m = MatMul (x, w) s = Sigmoid (m) ["b"] n = MatMul (s, w) y = Sigmoid (n)',
            "float: 'a', 'b'",
        ),
        ('m = MatMul (x, w) ["skip"] y = Add (m, x)', "counts as its bias: 'skip'"),
    ],
)
def test_what_tensorflow_passes_over_in_silence_is_reported(caplog, nodes, complaint):
    with caplog.at_level(logging.WARNING, "onnx_qat"):
        quantize.experimental_create_training_graph(layers(nodes))
    assert complaint in caplog.text


def test_an_eval_graph_takes_no_quant_delay():
    with pytest.raises(quantize.QuantizeError, match="quant_delay"):
        quantize.experimental_create_eval_graph(small_cnn(), quant_delay=5)


@pytest.mark.parametrize("symmetric", [False, True])
def test_it_trains_and_exports(symmetric):
    data = images(64)
    graph = quantize.experimental_create_training_graph(small_cnn(), symmetric=symmetric, batch_norm="live")
    graph = quantize.create_eval_graph(quantize.train(graph, data, steps=5))
    exported = quantize.export(graph)
    onnx.checker.check_model(as_proto(exported), full_check=True)
    (got,) = run_plain(exported, data, optimize=False)
    np.testing.assert_allclose(got, quantize.Session(graph).run(data)["logits"], atol=1e-5)
    assert sqnr_db(run_plain(small_cnn(), data)[0], run_plain(exported, data)[0]) > 25


def test_training_improves_the_export():
    """At 8 bits, training may hand back the calibrated graph, so the test above passes without learning."""
    data = vectors(256)
    graph = calibrated(two_layers(), data, target="tensorflow")
    before, after = (
        sqnr_db(run_plain(two_layers(), data)[0], run_plain(quantize.export(each), data, optimize=False)[0])
        for each in (graph, quantize.train(graph, data, steps=40))
    )
    assert after > before + 2
