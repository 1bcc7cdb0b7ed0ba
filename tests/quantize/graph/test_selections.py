import numpy as np
import pytest

from quantize.graph.selections import selections_in
from rewrites.loading import load_model
from tests.support import normal, parse

CONSTANTS = {"w": normal(0, 4, 8), "k": [3], "half": 0.5, "zero": 0, "one": 1, "table": normal(1, 8, 8)}
TRIP = "count = ReduceSum <keepdims = 0> (whole) end = Cast <to = 7> (count) r = Range (zero, end, one)"
BRANCH = "b () => (int64[N, 3] j) { v, j = TopK (s, k) }"


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        ("v, i = TopK (s, k) y = GatherElements <axis = 1> (s, i)", {"i": False}),
        ("y, i = TopK (s, k)", {}),
        ("v, i = TopK (x, k) y = GatherElements <axis = 1> (s, i)", {}),
        ("i = ArgMin <axis = 1, keepdims = 0> (s) y = Gather (table, i)", {"i": False}),
        ("m = Greater (s, half) n = NonZero (m) t = Transpose (n) y = GatherND (s, t)", {"m": False}),
        ("m = Greater (s, half) y = Where (m, s, half)", {}),
        (
            "m = Greater (s, half) n = NonZero (m) t = Transpose (n) u = GatherND (s, t) y = ScatterND (s, t, u)",
            {},
        ),
        (f"whole = Ceil (s) {TRIP} y = Cast <to = 1> (r)", {"whole": True}),
        (f"n = Shape (s) f = Cast <to = 1> (n) whole = Ceil (f) {TRIP} y = Cast <to = 1> (r)", {}),
        ("y = Round (s)", {}),
        (
            f"c = Less (zero, one) i = If <then_branch = {BRANCH}, else_branch = {BRANCH}> (c) "
            "y = GatherElements <axis = 1> (s, i)",
            {"i": False},
        ),
    ],
)
def test_a_selection_is_an_index_or_a_size_that_a_layer_decides(nodes, wanted):
    model = parse(f"g (float[N, 4] x) => (float y) {{ s = MatMul (x, w) {nodes} }}", **CONSTANTS)
    found = selections_in(load_model(model).graph)
    assert {each.name: each.rounds_lengths for each in found} == wanted


def test_an_argmax_that_only_names_the_class_is_none():
    text = """g (float[N, 4] x) => (int64[N] y) {
        s = MatMul (x, w) i = ArgMax <axis = 1, keepdims = 0> (s) y = Gather (names, i)
    }"""
    assert not list(selections_in(load_model(parse(text, w=normal(0, 4, 8), names=np.arange(8))).graph))
