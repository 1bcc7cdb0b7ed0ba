"""What targets refuse, and targets of the user's own."""

import importlib.metadata

import numpy as np
import pytest

import quantize
from quantize import QuantizeError
from quantize.cli import main
from quantize.targets import registry
from tests.quantize.targets.models import named, scale_and_zero_point
from tests.support import as_proto, images, normal, parse, small_cnn

NPU = quantize.Target(
    "npu",
    weight_bits=[4, 6],
    activations="signed",
    integer_outputs=["Conv"],
    integer_biases=["Conv"],
    style="groups",
)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"target": "tensorrt", "activation_bits": 16}, "no activations of 16 bits; choose 8"),
        ({"target": "qnn", "activation_bits": 4}, "choose 8 or 16"),
        ({"target": "qnn", "symmetric": True}, "no symmetric"),
        ({"target": "qnn", "block_size": 32}, "no weights in blocks"),
        ({"target": "tensorrt", "block_size": 64, "weight_bits": 8}, "no weights in blocks of 8 bits"),
        ({"target": "tensorrt", "float8": True, "weight_bits": 4}, "float8 has 8 bits"),
        ({"target": "tensorrt", "format": "qoperator"}, "cannot load the format"),
        ({"float8": True}, "use the target tensorrt"),
        ({"block_size": 24}, "no blocks of 24"),
        ({"block_size": 32, "activation_bits": 8}, "only weights"),
        ({"block_size": 32, "format": "qoperator"}, "has no blocks"),
        ({"activation_bits": 12, "format": "qoperator"}, "at most 8 bits"),
        ({"format": "onnx"}, "choose from 'qdq'"),
        ({"target": "tpu"}, "choose from 'ort-cpu'"),
    ],
)
def test_what_a_target_cannot_run_is_refused_before_the_data_is_opened(options, complaint):
    with pytest.raises(QuantizeError, match=complaint):
        quantize.quantize_model(small_cnn(), "missing.npz", **options)


def test_the_export_refuses_a_format_too():
    graph = quantize.calibrate(quantize.create_training_graph(small_cnn(), "qnn"), images(4))
    with pytest.raises(QuantizeError, match="cannot load the format"):
        quantize.export(graph, "qoperator")


def test_a_static_chip_of_ones_own_refuses_control_flow_and_mixed_widths(tmp_path):
    quantize.register_target(quantize.Target("dsp", activation_bits=[8, 16], static=True, style="groups"))
    model = parse(
        """g (float[2, 4] x, bool c) => (float[2, 4] y) {
            m = MatMul (x, w)
            y = If (c) <then_branch = t () => (float[2, 4] a) { a = Relu (m) },
                        else_branch = e () => (float[2, 4] b) { b = Neg (m) }>
        }""",
        w=normal(0, 4, 4),
    )
    with pytest.raises(QuantizeError, match="without control flow"):
        quantize.create_training_graph(model, "dsp")
    (tmp_path / "plan.toml").write_text('[[rule]]\nop_type = "Gemm"\nactivation_bits = 16')
    with pytest.raises(QuantizeError, match="one width"):
        quantize.create_training_graph(small_cnn(), "dsp", plan=tmp_path / "plan.toml")


@pytest.mark.parametrize(
    "flags", [["--target", "tensorrt", "--float8"], ["--block-size", "16"], ["--target", "qnn"]]
)
def test_a_plan_file_carries_the_choice(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    quantize.save(small_cnn(), "model.onnx")
    assert main(["plan", "model.onnx", "-o", "plan.toml", *flags]) == 0
    assert main(["prepare", "model.onnx", "-o", "a.onnx", *flags]) == 0
    assert main(["prepare", "model.onnx", "-o", "b.onnx", "--plan", "plan.toml"]) == 0
    assert as_proto("a.onnx") == as_proto("b.onnx")


def test_a_registered_target_travels_with_the_graph(tmp_path):
    quantize.register_target(NPU)
    quantize.save(quantize.create_training_graph(small_cnn(), "npu"), tmp_path / "graph.onnx")
    del registry._registered["npu"]
    exported = quantize.export(quantize.calibrate(tmp_path / "graph.onnx", images(16)))
    x, weight, bias = named(exported, "block/pointwise").inputs
    assert [scale_and_zero_point(each)[1].dtype.name for each in (x, weight, bias)] == [
        "int8",
        "int8",
        "int32",
    ]
    assert np.abs(weight.producer().inputs[0].const_value.numpy()).max() == 31


def test_a_package_can_offer_a_target(monkeypatch):
    points = [
        importlib.metadata.EntryPoint(name, value, "onnx_qat.targets")
        for name, value in (("npu", f"{__name__}:NPU"), ("broken", "no_such_module:TARGET"))
    ]
    monkeypatch.setattr(
        importlib.metadata, "entry_points", lambda group: importlib.metadata.EntryPoints(points)
    )
    assert registry.target_of(quantize.create_training_graph(small_cnn(), "npu").graph) == NPU
    with pytest.raises(QuantizeError, match="'broken' cannot be loaded"):
        quantize.create_training_graph(small_cnn(), "broken")


@pytest.mark.parametrize(
    "fields",
    [{"name": "qnn"}, {"layers": "Conv"}, {"layers": ["Relu"]}, {"weight_bits": [1]}, {"style": "mine"}],
)
def test_a_faulty_profile_is_refused(fields):
    with pytest.raises(QuantizeError):
        quantize.register_target(quantize.Target(**{"name": "npu"} | fields))
