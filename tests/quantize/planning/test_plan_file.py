import tomllib
from pathlib import Path

import onnx
import pytest

import quantize
from quantize.cli import main
from tests.support import as_proto, nodes_of, small_cnn

PLAN = """\
weight_bits = 6

[[rule]]
op_type = "Conv"
weight_bits = 4

[[rule]]  # Later rules win.
match = "block/point*"
weight_bits = 5
activation_bits = 12
per_channel = false

[[rule]]
match = "stem"
skip = true
"""


@pytest.fixture
def prepare(tmp_path):
    def prepare(content, **options):
        (tmp_path / "plan.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return quantize.create_training_graph(small_cnn(), plan=tmp_path / "plan.toml", **options)

    return prepare


def widths(graph):
    nodes = nodes_of(graph, "LastValueQuantize", "MovingAvgQuantize")
    return {
        n.inputs[0].name: (n.attributes["num_bits"].value, n.attributes["per_channel"].value) for n in nodes
    }


def test_a_plan_overrides_the_arguments(prepare):
    assert widths(prepare(PLAN, weight_bits=3, activation_bits=7)) == {
        **{"depthwise": (4, 1), "pointwise": (5, 0), "classifier": (6, 1)},
        **{"pooled": (7, 0), "e": (12, 0), "f": (12, 0), "features": (7, 0)},
    }


def test_a_rule_can_ask_for_symmetry_on_either_target(prepare):
    for target in ("ort-cpu", "tensorflow"):
        graph = prepare('[[rule]]\nmatch = "stem/relu"\nsymmetric = true', target=target)
        nodes = nodes_of(graph, "MovingAvgQuantize")
        assert [node.inputs[0].name for node in nodes if node.attributes["symmetric"].value] == ["c"]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").rstrip(),
        lambda text: (
            text.replace("rule", "Rule").replace("weight_bits", "Weight-Bits").replace("Conv", "CONV")
        ),
        lambda text: text.replace(" ", "\xa0"),
        lambda text: text.replace("false", "False").replace("true", "TRUE  # Yes."),
    ],
)
def test_it_reads_the_same_however_it_was_saved(prepare, saved):
    assert as_proto(prepare(saved(PLAN))) == as_proto(prepare(PLAN))


@pytest.mark.parametrize(
    "flags", ["", "--weight-bits 4 --activation-bits 4 --symmetric --skip Add", "--plan edited.toml"]
)
def test_a_written_plan_gives_the_same_graph(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    model = small_cnn()
    model.graph.node[4].name = 'odd "name" [0] * \\ é'
    onnx.save(model, "model.onnx")
    Path("edited.toml").write_text(PLAN)
    for line in (
        f"plan {flags} -o plan.toml",
        f"prepare {flags} -o direct.onnx",
        "prepare --plan plan.toml -o again.onnx",
    ):
        assert main([*line.split(), "model.onnx"]) == 0
    assert onnx.load("again.onnx") == onnx.load("direct.onnx")


def test_text_from_a_model_writes_no_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, model = 'x"\r\n[[rule]]\nmatch = "*"\nweight_bits = 2 #\x7f\u2028', small_cnn()
    model.graph.node[0].name = text
    model.graph.node.append(onnx.helper.make_node(text, ["logits"], ["more"], "odd", domain="my"))
    model.graph.output.append(onnx.helper.make_tensor_value_info("more", onnx.TensorProto.FLOAT, ["N", 5]))
    model.opset_import.append(onnx.helper.make_opsetid("my", 1))
    onnx.save(model, "model.onnx")
    assert main(["plan", "model.onnx", "--skip", "odd", "-o", "plan.toml"]) == 0
    rules = tomllib.loads(Path("plan.toml").read_text())["rule"]
    assert (len(rules), rules[0], rules[-1]) == (5, {"match": text}, {"match": "odd", "skip": True})


def test_a_node_named_like_its_op_type_is_picked_alone(tmp_path):
    model = small_cnn()
    model.graph.node[0].name = "Conv"
    (tmp_path / "plan.toml").write_text('[[rule]]\nmatch = "Conv"\nweight_bits = 3')
    found = widths(quantize.create_training_graph(model, plan=tmp_path / "plan.toml"))
    assert [name for name, (bits, _) in found.items() if bits == 3] == ["stem"]


def test_the_stored_sample_of_version_1(prepare):
    stored = (Path(__file__).parents[2] / "stored_samples" / "plan_v1.toml").read_bytes()
    assert widths(prepare(stored)) == widths(prepare(PLAN))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[[rule]]\nmatch = "head/gem"', "did you mean 'head/gemm'"),
        ('[[rule]]\nmatch = "a\xa0b"', "'a\xa0b' matches no node"),
        ('[[rule]]\nop_type = "Cnov"', "did you mean 'Conv'"),
        ('[[rule]]\nmatch = "head/*"\nop_type = "Conv"', r"no node that matches 'head/\*'"),
        (
            '[[rule]]\nmatch = "*"\nweight_bit = 4',
            "in rule 1, there is no key 'weight_bit'; did you mean 'weight_bits'",
        ),
        ('[[rules]]\nmatch = "*"', "did you mean 'rule'"),
        ('[[rule]]\nmatch = "*"\n[[RULE]]\nmatch = "*"', "spelt in two ways"),
        ("[[rule]]\nskip = true", "picks no nodes"),
        ('weight_bits = "4"', "a whole number"),
        ('[[rule]]\nmatch = "*"\nweight_bits = 9', "from 2 to 8"),
        ("# Nothing.", "no settings"),
        ("version = 2", "upgrade"),
        ("weight_bits = ", "not valid TOML"),
        ('[[rule]]\nmatch = "caf\u00e9"'.encode("latin-1"), "UTF-8"),
    ],
)
def test_faults_are_explained(prepare, content, cause):
    with pytest.raises(quantize.QuantizeError, match=cause):
        prepare(content)
