import onnx_ir as ir
import pytest

from quantize.reconstruction.partition import block_outputs, blocks_of
from tests.support import normal, parse

SQUARE = {f"w{index}": normal(index, 8, 8) for index in range(10)}


def graph_of(body, outputs="float[N, 4, 8] y", **weights):
    model = parse(f"g (float[N, 4, 8] x) => ({outputs}) {{ {body} }}", **(weights or SQUARE))
    return ir.from_proto(model).graph


def residual(x, y, first):
    return f"{y}a = MatMul ({x}, w{first}) {y}b = Relu ({y}a) {y}c = MatMul ({y}b, w{first + 1}) {y} = Add ({x}, {y}c)"


ATTENTION = """q = MatMul (s, w1) k = MatMul (s, w2) v = MatMul (s, w3) t = Transpose <perm = [0, 2, 1]> (k)
    e = MatMul (q, t) p = Softmax (e) m = MatMul (p, v) o = MatMul (m, w4) h = Add (s, o)"""
CHAIN = " ".join(f"t{index + 1} = MatMul (t{index}, w{index})" for index in range(9))
BODIES = {
    "residual": (f"s = MatMul (x, w0) {residual('s', 'h', 1)} {residual('h', 'y', 3)}", [["h"], ["y"]]),
    "transformer": (f"s = MatMul (x, w0) {ATTENTION} {residual('h', 'y', 5)}", [["h"], ["y"]]),
    "chain": (f"t0 = Relu (x) {CHAIN} y = Relu (t9)", [["t4"], ["t8"], ["y"]]),
}


@pytest.mark.parametrize(("body", "ends"), BODIES.values(), ids=BODIES)
def test_blocks_end_where_one_tensor_crosses_and_hold_each_node_once(body, ends):
    graph = graph_of(body)
    assert block_outputs(graph) == ends
    blocks = list(blocks_of(graph, ends, set(graph.inputs)))
    assert [node for block in blocks for node in block.nodes] == list(graph)
    assert [[x.name for x in block.inputs] for block in blocks] == [["x"], *ends[:-1]]


def test_a_long_skip_connection_does_not_make_one_block_of_all():
    graph = graph_of(f"t0 = MatMul (x, w9) {CHAIN} y = Add (t0, t9)")
    blocks = list(blocks_of(graph, block_outputs(graph), set(graph.inputs)))
    assert max(sum(node.op_type == "MatMul" for node in block.nodes) for block in blocks) <= 8
    assert "t0" in [x.name for x in blocks[-1].inputs]


def test_an_output_halfway_is_a_target():
    graph = graph_of(
        "early = MatMul (x, w0) a = MatMul (x, w1) y = Relu (a)", "float[N, 4, 8] early, float[N, 4, 8] y"
    )
    assert {name for names in block_outputs(graph) for name in names} == {"early", "y"}
