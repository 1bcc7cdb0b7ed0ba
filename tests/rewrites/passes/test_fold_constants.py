import numpy as np
import pytest

from rewrites.inference import infer_shapes
from rewrites.loading import load_model
from rewrites.passes import fold_constants as folding
from tests.support import count_ops, normal, parse

SIDE = 16


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(folding, "_LARGEST_EXPANDED_WEIGHT", 4 * SIDE * SIDE)


def folded(nodes, **weights):
    model = load_model(parse(f"g (float[N, {SIDE}] x0) => (float[N, ?] y) {{ {nodes} }}", **weights))
    infer_shapes(model)
    folding.fold_constants(model)
    return model


@pytest.mark.parametrize(("layers", "left"), [(4, 0), (5, 5)])
def test_weights_that_each_fit_are_not_folded_if_all_do_not(caplog, layers, left):
    nodes = [f"w{i} = ConstantOfShape (shape) x{i + 1} = MatMul (x{i}, w{i})" for i in range(layers)]
    model = folded(f"shape = Abs (given) {' '.join(nodes)} y = Neg (x{layers})", given=np.array([SIDE, SIDE]))
    assert (count_ops(model)["ConstantOfShape"], count_ops(model)["Abs"]) == (left, 0)
    assert len(caplog.messages) == bool(left)


def test_a_tensor_cannot_be_doubled_without_end():
    nodes = " ".join(f"w{i + 1} = Concat <axis = 1> (w{i}, w{i})" for i in range(12))
    model = folded(f"{nodes} y = MatMul (x0, w12)", w0=normal(0, SIDE, SIDE))
    assert sum(value.const_value.size for value in model.graph.initializers.values()) <= 8 * SIDE * SIDE


def test_intermediate_results_do_not_count():
    nodes = " ".join(f"w{i + 1} = Neg (w{i})" for i in range(12))
    assert count_ops(folded(f"{nodes} y = MatMul (x0, w12)", w0=normal(0, SIDE, SIDE))) == {"MatMul": 1}
