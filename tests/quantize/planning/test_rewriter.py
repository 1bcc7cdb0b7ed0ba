import numpy as np
import onnx
import onnx_ir as ir
import pytest

import quantize
from quantize import QuantizeError, Session, create_training_graph
from quantize.graph.record import Record
from tests.selection import full_only
from tests.support import as_proto, count_ops, images, nodes_of, normal, parse, run_plain, small_cnn, sqnr_db

QUANTIZERS = ("FixedQuantize", "LastValueQuantize", "MovingAvgQuantize")


def quantized_tensors(graph):
    """For each quantized tensor, its quantizer's type and width."""
    return {
        node.inputs[0].name: (node.op_type.removesuffix("Quantize"), node.attributes["num_bits"].value)
        for node in nodes_of(graph, *QUANTIZERS)
    }


def dense(nodes, **weights):
    weights = {"w": normal(0, 8, 8), "v": normal(1, 8, 8)} | weights
    return parse(f"g (float[N, 8] x) => (float[N, 8] y) {{ {nodes} }}", **weights)


def test_quantizers_sit_where_integer_kernels_round():
    graph = create_training_graph(small_cnn(), activation_bits=6)
    assert quantized_tensors(graph) == {
        "image": ("MovingAvg", 8),
        **dict.fromkeys(["c", "e", "f", "g", "h"], ("MovingAvg", 6)),
        # Only the layer with an 8-bit input could saturate.
        "stem": ("LastValue", 7),
        **dict.fromkeys(["depthwise", "pointwise", "classifier"], ("LastValue", 8)),
    }
    assert not nodes_of(graph, "BatchNormalization")


@pytest.mark.parametrize(("op", "low"), [("Sigmoid", 0), ("Softmax", 0), ("Tanh", -1)])
def test_a_known_range_is_fixed(op, low):
    graph = create_training_graph(dense(f"a = MatMul (x, w) b = {op} (a) c = Flatten (b) y = MatMul (c, v)"))
    (node,) = nodes_of(graph, "FixedQuantize")
    assert (node.inputs[0].name, node.attributes["min"].value, node.attributes["max"].value) == ("c", low, 1)
    assert "a" not in quantized_tensors(graph)


def test_products_of_activations_are_quantized_unless_they_are_attention():
    gram = 't = Transpose (a) ["scores"] s = MatMul (t, a)'
    plain = create_training_graph(dense(f"a = MatMul (x, w) {gram} y = MatMul (a, s)"))
    assert quantized_tensors(plain).keys() == {"x", "w", "a", "t", "s"}
    attention = create_training_graph(
        dense(f'a = MatMul (x, w) {gram} p = Softmax (s) ["mix"] y = MatMul (a, p)')
    )
    assert quantized_tensors(attention).keys() == {"x", "w"}
    assert all("attention" in Record.of(attention.graph).left_float[name] for name in ("scores", "mix"))


def test_only_real_parameters_are_trainable():
    model = dense(
        """c = Sub (x, centre) m = MatMul (c, w) a = Add (m, bias) p = Pow (a, two) e = Add (p, epsilon)
        n = LayerNormalization (e, gain) y = Add (n, mask)""",
        **{name: normal(seed, 8) for seed, name in enumerate(("centre", "bias", "gain", "mask"))},
        two=2.0,
        epsilon=1e-5,
    )
    assert quantize.collections(create_training_graph(model))["trainable_variables"] == ["w", "bias", "gain"]


def test_an_operator_of_another_domain_stays_float_and_is_reported():
    model = dense('a = MatMul (x, w) ["triangle"] b = com.microsoft.Trilu (a) y = MatMul (b, v)')
    graph = create_training_graph(model)
    assert quantized_tensors(graph).keys() == {"x", "w", "b", "v"}
    assert "domain" in Record.of(graph.graph).left_float["triangle"]


@pytest.mark.covering
@pytest.mark.parametrize("opset", [11, 13, 17, 21, 24])
@pytest.mark.parametrize("make", [create_training_graph, quantize.create_eval_graph])
def test_graphs_are_ordinary_files(tmp_path, make, opset):
    graph = make(small_cnn(opset))
    onnx.checker.check_model(ir.to_proto(graph), full_check=True)
    quantize.save(graph, tmp_path / "graph.onnx")
    native = Session(tmp_path / "graph.onnx").run(images(8))["logits"]
    assert sqnr_db(native, run_plain(tmp_path / "graph.onnx", images(8))[0]) > 45


def test_an_eval_graph_has_no_state_to_update():
    graph = quantize.create_eval_graph(quantize.calibrate(create_training_graph(small_cnn()), images(16)))
    assert [value.name for value in graph.graph.outputs] == ["logits"]
    session = Session(graph)
    before = dict(session.variables)
    session.run(images(4, seed=9))
    np.testing.assert_equal(dict(session.variables), before)


@pytest.mark.parametrize("kind", [ir.from_proto, full_only(lambda proto: proto)])
def test_no_stage_touches_its_argument(kind):
    stages = [
        lambda model: create_training_graph(model, weight_bits=4),
        lambda graph: quantize.calibrate(graph, images(16)),
        lambda graph: quantize.train(graph, images(16), steps=4),
        quantize.create_eval_graph,
        quantize.export,
    ]
    model = small_cnn()
    for stage in stages:
        given = kind(as_proto(model))
        before = as_proto(given).SerializeToString()
        model = stage(given)
        assert as_proto(given).SerializeToString() == before


@pytest.mark.parametrize("target", ["ort-cpu", "tensorflow"])
def test_quant_delay_trains_ranges_while_it_passes_floats(target):
    session, data = (
        Session(create_training_graph(small_cnn(), target, weight_bits=4, quant_delay=3)),
        images(8),
    )
    (wanted,) = run_plain(small_cnn(), data)
    assert [sqnr_db(wanted, session.run(data)["logits"]) > 100 for _ in range(2)] == [True, True]
    assert all(array.min() != -6 for name, array in session.variables.items() if name.endswith("_quant/min"))
    assert sqnr_db(wanted, session.run(data)["logits"]) < 40
    assert session.variables["fake_quantization_step"] == 3
    early = Session(create_training_graph(small_cnn(), target, weight_bits=4, quant_delay=100))
    early.run(data)
    assert sqnr_db(wanted, Session(quantize.create_eval_graph(early.to_model())).run(data)["logits"]) < 40


def test_scopes_add_up_and_a_second_rewrite_adds_nothing():
    stem = create_training_graph(small_cnn(), scope="stem")
    assert quantized_tensors(stem).keys() == {"image", "stem", "c"}
    assert Record.of(stem.graph).left_float["head/gemm"] == "it is outside the scope"
    whole = create_training_graph(stem)
    assert {"depthwise", "pointwise", "classifier", "e", "f"} < quantized_tensors(whole).keys()
    assert "head/gemm" not in Record.of(whole.graph).left_float
    assert as_proto(create_training_graph(whole)) == as_proto(whole)
    exported = quantize.export(quantize.calibrate(whole, images(32)))
    assert sqnr_db(*(run_plain(each, images(32))[0] for each in (small_cnn(), exported))) > 25


def test_a_quantizer_of_the_users_is_kept_and_not_doubled():
    model = quantize.insert(small_cnn(), "e", quantize.quant_ops.FixedQuantize, init_min=0, num_bits=5)
    graph = create_training_graph(model)
    assert quantized_tensors(graph)["e"] == ("Fixed", 5)
    assert len(nodes_of(graph, *QUANTIZERS)) == len(nodes_of(create_training_graph(small_cnn()), *QUANTIZERS))


def test_live_batch_norm_normalizes_by_the_batch_until_it_is_frozen():
    """With the quantizers delayed, onnxruntime's own operator in training mode is the truth."""
    statistics = {
        name: 1 + normal(seed, 8) ** 2 for seed, name in enumerate(("gamma", "beta", "mean", "variance"))
    }
    nodes = (
        "a = Gemm (x, w, beta) b{0} = BatchNormalization <{1}> (a, gamma, beta, mean, variance) c = Relu (b) "
    )
    nodes += "y{2} = BatchNormalization <{1}> (c, gamma, beta, mean, variance)"
    inference = dense(nodes.format("", "momentum = 0.5", ""), **statistics)
    training = dense(nodes.format(", m1, v1", "training_mode = 1", ", m2, v2"), **statistics)
    graph = create_training_graph(inference, batch_norm="live", quant_delay=100, freeze_bn_delay=2)
    session, data = Session(graph), {"x": normal(7, 16, 8)}
    np.testing.assert_allclose(
        session.run(data)["y"], run_plain(training, data, optimize=False)[0], atol=1e-4
    )

    moved = {name: array for name, array in session.variables.items() if name.endswith(("mean", "variance"))}
    raw = data["x"] @ normal(0, 8, 8) + statistics["beta"]
    assert len(moved) == 4
    for wanted in ((statistics["mean"] + raw.mean(0)) / 2, (statistics["variance"] + raw.var(0, ddof=1)) / 2):
        assert any(np.allclose(array, wanted, atol=1e-5) for array in moved.values())
    whole = session.run(data)["y"]
    np.testing.assert_allclose(session.run({"x": data["x"][:3]})["y"], whole[:3], atol=1e-5)
    np.testing.assert_equal({name: session.variables[name] for name in moved}, moved)


@pytest.mark.full
def test_a_deep_graph_meets_no_recursion_limit():
    chain = " ".join(f"t{i + 1} = Neg (t{i})" for i in range(3000))
    model = dense(f"t0 = MatMul (x, w) {chain} y = MatMul (t3000, v)")
    assert count_ops(quantize.quantize_model(model, {"x": normal(0, 8, 8)}))["QuantizeLinear"] == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target": "tpu"}, "'ort-cpu'"),
        ({"activation_bits": 3}, "from 4 to 16"),
        ({"weight_bits": 4.5}, "whole number"),
        ({"quant_delay": -1}, "at least 0"),
        ({"scope": "stme"}, "did you mean 'stem'"),
        ({"batch_norm": "on"}, "'live'"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(QuantizeError, match=cause):
        create_training_graph(small_cnn(), **options)


@pytest.mark.parametrize("bias", ["", ", b"])
def test_a_frozen_normalization_written_as_mul_and_add_is_folded(bias):
    model = parse(
        f"""g (float[N, 4, 6, 6] x) => (float[N, 8, 6, 6] y) {{
            c = Conv (x, w{bias}) m = Mul (gain, c) a = Add (m, shift) r = Relu (a) y = Conv (r, v)
        }}""",
        **{"w": normal(0, 8, 4, 1, 1), "v": normal(1, 8, 8, 1, 1), "b": normal(2, 8)},
        **{"gain": normal(3, 1, 8, 1, 1), "shift": normal(4, 8, 1, 1)},
    )
    graph, data = create_training_graph(model, activation_bits=8), {"x": normal(5, 64, 4, 6, 6)}
    assert quantized_tensors(graph).keys() == {"x", "w", "r", "v", "y/before"}
    assert ("b" if bias else "shift") in quantize.collections(graph)["trainable_variables"]
    export = quantize.export(quantize.calibrate(graph, data))
    assert sqnr_db(run_plain(model, data)[0], run_plain(export, data)[0]) > 30
    assert not quantize.compare(model, export, data, threads=1).unmatched
