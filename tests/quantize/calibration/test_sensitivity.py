import itertools

import numpy as np
import pytest

import quantize
from quantize import QuantizeError, Session
from quantize.calibration.mixed_precision import best_selection
from tests.support import initializers, normal, parse, run_plain, sqnr_db

DATA = {"x": normal(9, 128, 16)}


def branches():
    """Four weights of one size, on whose outputs the result depends less and less."""
    weights = {name: normal(seed, 16, 16) for seed, name in enumerate("abcd")}
    nodes = " ".join(f"m{n} = MatMul (x, {n}) t{n} = Tanh (m{n}) s{n} = Mul (t{n}, k{n})" for n in "abcd")
    shares = {"ka": 0.01, "kb": 1.0, "kc": 0.3, "kd": 0.03}
    return parse(
        f"g (float[N, 16] x) => (float[N, 16] y) {{ {nodes} y = Sum (sa, sb, sc, sd) }}", **weights, **shares
    )


def test_traces_are_those_of_hessian_vector_products():
    model = branches()
    (y,) = run_plain(model, DATA)
    model.graph.node.extend(
        parse("g () => () { e = Sub (y, target) loss = ReduceSumSquare <keepdims = 0> (e) }").graph.node
    )
    model.graph.initializer.extend(parse("g () => () {}", target=y).graph.initializer)
    second = quantize.gradients(
        quantize.gradients(model, of=["loss"], wrt=["c"]), of=["grad/c"], wrt=["c"], prefix="h"
    )
    session, feeds = Session(second), DATA | {"grad/loss": np.float32(1 / (y.size * y.var()))}
    basis = np.eye(256, dtype=np.float32).reshape(256, 16, 16)
    exact = sum((session.run(feeds | {"h/grad/c": v})["h/c"] * v).sum() for v in basis)
    assert quantize.sensitivity(branches(), DATA)["c"].trace == pytest.approx(exact, rel=0.15)


def test_the_predicted_loss_is_near_the_real_one(tmp_path):
    (tmp_path / "plan.toml").write_text('activation_bits = 16\n[[rule]]\nmatch = "b"\nweight_bits = 4')
    exported = quantize.quantize_model(branches(), DATA, plan=tmp_path / "plan.toml", calibrator="mse")
    real = 10 ** (-sqnr_db(run_plain(branches(), DATA)[0], run_plain(exported, DATA)[0]) / 10)
    assert quantize.sensitivity(branches(), DATA)["b"].loss[4] == pytest.approx(real, rel=0.35)


@pytest.mark.parametrize(("average", "wide"), [(4, ""), (5, "b"), (6.9, "bc"), (7, "bcd"), (8, "abcd")])
def test_the_budget_goes_to_the_weights_that_matter(average, wide):
    stored = initializers(quantize.quantize_model(branches(), DATA, average_bits=average))
    assert [name for name in "abcd" if f"{name}/int8" in stored] == list(wide)
    assert all(f"{name}/int4" in stored for name in "abcd" if name not in wide)


def test_a_width_that_was_given_stands(tmp_path):
    (tmp_path / "plan.toml").write_text('[[rule]]\nmatch = "a"\nweight_bits = 8')
    assert "a/int8" in initializers(
        quantize.quantize_model(branches(), DATA, average_bits=5, plan=tmp_path / "plan.toml")
    )
    with pytest.raises(QuantizeError, match=r"average of 5\.00"):
        quantize.quantize_model(branches(), DATA, average_bits=4.5, plan=tmp_path / "plan.toml")
    with pytest.raises(QuantizeError, match="width is open"):
        quantize.quantize_model(branches(), DATA, average_bits=5, weight_bits=8)


@pytest.mark.parametrize("seed", range(20))
def test_the_knapsack_is_as_good_as_trying_everything(seed):
    rng = np.random.default_rng(seed)
    sizes, gains, room = rng.integers(1, 50, 8), rng.random(8), int(rng.integers(0, 150))
    subsets = (np.array(each) for each in itertools.product([False, True], repeat=8))
    chosen = list(best_selection(sizes.tolist(), gains.tolist(), room))
    assert sizes[chosen].sum() <= room
    assert gains[chosen].sum() == pytest.approx(
        max(gains[s].sum() for s in subsets if sizes[s].sum() <= room)
    )
