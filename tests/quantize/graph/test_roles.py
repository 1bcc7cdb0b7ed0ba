import numpy as np
import pytest

import quantize
from quantize.graph.roles import Head, Roles
from tests.support import parse


def roles_of(text):
    return Roles.of(quantize.load(parse(text)).graph)


def test_heads_are_the_scores_behind_the_outputs():
    roles = roles_of("""g (float[N, 4] x) => (int64[N, 1] best, float[N, 4] p, float[N, 4] y, int64[2] shape)
        <float[N, 4] s> {
        s = Neg (x) best = ArgMax <axis = 1> (s) z = Abs (x) p = Softmax <axis = 1> (z) y = Exp (x) shape = Shape (x)
    }""")
    assert roles.heads == [
        Head("best", "s", "s", None, 1, "classes"),
        Head("p", "p", "z", "Softmax", 1, "classes"),
        Head("y", "y", "y"),
    ]
    assert (roles.labelled_head(None).name, roles.labelled_head("y").name) == ("best", "y")
    with pytest.raises(quantize.QuantizeError, match="no float output 'shape'"):
        roles.labelled_head("shape")


@pytest.mark.parametrize(("name", "is_mask"), [("attention_mask", True), ("lengths", False)])
def test_padding_is_known_only_for_a_vector_per_token(name, is_mask):
    roles = roles_of(f"g (float[N, 3, 4] x, int64[N, 3] {name}) => (float[N, 3, 4] y) {{ y = Neg (x) }}")
    inputs = {name: np.array([[1, 1, 0]])}
    real = roles.real_positions(inputs, np.zeros((1, 3, 4)))
    assert (None if real is None else real.tolist()) == ([[[True], [True], [False]]] if is_mask else None)
    assert roles.real_positions(inputs, np.zeros((1, 3))) is None
    assert roles.real_positions(inputs, np.zeros((1, 5, 4))) is None
