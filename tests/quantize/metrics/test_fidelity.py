"""The measure against formulas worked out by hand, and against damage that a plain squared error hides."""

import numpy as np
import onnx_ir as ir
import pytest

from quantize.data import Batch
from quantize.graph.roles import Roles
from quantize.metrics.fidelity import TOLERANCES, Fidelity
from tests.support import normal, parse, sqnr_db


def fidelity_of(name, rank):
    shape = ", ".join("?" * rank)
    model = parse(f"g (float[{shape}] x) => (float[{shape}] {name}) {{ {name} = Neg (x) }}")
    return Fidelity(Roles.of(ir.from_proto(model).graph))


def error_of(name, wanted, got, batch_size=8):
    fidelity = fidelity_of(name, wanted.ndim)
    for start in range(0, len(wanted), batch_size):
        part = slice(start, start + batch_size)
        fidelity.add(Batch({}, None, len(wanted[part])), {name: wanted[part]}, {name: got[part]})
    return fidelity.result()[name]


LOGITS = normal(0, 64, 10, scale=2)
KINDS = {"logits": "classes", "embedding": "embedding", "y": "values"}


def outputs_for(name):
    return normal(0, 64, 3, 4, 5) if name == "y" else LOGITS


@pytest.mark.parametrize("name", KINDS)
def test_an_exact_output_has_no_error_and_a_constant_one_is_far(name):
    wanted = outputs_for(name)
    exact = error_of(name, wanted, wanted)
    assert (exact.kind, exact.error, exact.is_close) == (KINDS[name], pytest.approx(0, abs=1e-12), True)
    constant = error_of(name, wanted, np.broadcast_to(wanted.mean(axis=0), wanted.shape))
    assert constant.is_far
    assert 0.7 < constant.error < 2


def test_the_divergence_and_the_cosine_are_the_usual_ones():
    got = LOGITS + normal(1, 64, 10, scale=0.3)
    p, q = (np.exp(each) / np.exp(each).sum(axis=1, keepdims=True) for each in (LOGITS, got))
    divergence = (p * np.log(p / q)).sum(axis=1).mean()
    assert error_of("logits", LOGITS, got).kl_divergence == pytest.approx(divergence, rel=1e-3)
    cosines = (LOGITS * got).sum(axis=1) / np.linalg.norm(LOGITS, axis=1) / np.linalg.norm(got, axis=1)
    assert error_of("embedding", LOGITS, got).cosine == pytest.approx(cosines.mean(), rel=1e-5)


def test_an_offset_of_all_logits_neither_counts_nor_hides():
    wanted = LOGITS + 100
    shifted, constant = wanted + 5, np.full_like(wanted, 100)
    assert sqnr_db(wanted, constant) > sqnr_db(wanted, shifted)
    assert error_of("logits", wanted, shifted).is_close
    assert error_of("logits", wanted, constant).is_far


def test_columns_that_only_look_like_logits_do_not_hide_an_offset():
    assert error_of("y", LOGITS, LOGITS + normal(1, 64, 10, scale=0.05)).kind == "classes"
    assert error_of("y", LOGITS, LOGITS + 100).is_far


def test_a_mask_that_lost_its_small_foreground_is_far():
    wanted = (normal(0, 16, 32, 32) > 2).astype(np.int64)
    assert error_of("y", wanted, np.zeros_like(wanted)).is_far
    assert error_of("y", wanted, (normal(0, 16, 32, 32) > 2.01).astype(np.int64)).is_close


def test_a_common_direction_does_not_hide_a_ruined_embedding():
    wanted = LOGITS + 100
    error = error_of("embedding", wanted, normal(1, 64, 10, scale=2) + 100)
    assert error.cosine > 0.999
    assert error.is_far


def test_what_follows_from_the_position_does_not_hide_an_embedding_that_ignores_its_input():
    by_position = normal(0, 1, 50, 16)
    wanted = by_position + normal(1, 32, 50, 16, scale=0.05)
    error = error_of("embedding", wanted, np.broadcast_to(by_position, wanted.shape))
    assert error.cosine > 0.998
    assert error.error == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("axis", [1, 3])
def test_a_large_channel_does_not_hide_a_lost_one(axis):
    wanted = normal(0, 32, 4, 4, 4) * np.array([1000, 1000, 1000, 1], np.float32)
    got = wanted * np.array([1, 1, 1, 0], np.float32)
    assert sqnr_db(wanted, got) > 60
    assert error_of("y", np.moveaxis(wanted, 3, axis), np.moveaxis(got, 3, axis)).is_far


def test_one_huge_sample_neither_hides_damage_nor_counts_as_it():
    wanted = outputs_for("y").copy()
    wanted[5] *= 1e4
    ruined, clipped = wanted + normal(1, *wanted.shape), wanted.clip(-6, 6)
    assert sqnr_db(wanted, ruined) > 50 > 1 > sqnr_db(wanted, clipped)
    assert error_of("y", wanted, ruined).is_far
    assert error_of("y", wanted, clipped).is_close


@pytest.mark.parametrize("name", KINDS)
def test_numbers_that_are_not_finite_are_far(name):
    wanted = outputs_for(name)
    assert error_of(name, wanted, np.full_like(wanted, np.nan)).is_far


def test_the_uncertainty_is_the_spread_between_draws():
    draws = [normal(seed, 32, 10, scale=2) for seed in range(40)]
    errors = [error_of("logits", z, z + normal(99 + n, 32, 10, scale=0.1)) for n, z in enumerate(draws)]
    stated = np.mean([each.uncertainty for each in errors])
    assert np.std([each.error for each in errors]) == pytest.approx(stated, rel=0.4)


@pytest.mark.parametrize("name", KINDS)
def test_random_directions_predict_the_error_of_a_small_change(name):
    wanted, rng = outputs_for(name), np.random.default_rng(0)
    change, batch = normal(1, *wanted.shape, scale=0.01), Batch({}, None, len(wanted))
    fidelity = fidelity_of(name, wanted.ndim)
    fidelity.add(batch, {name: wanted}, {name: wanted})
    effects = [
        (fidelity.direction(batch, name, wanted, rng) * change).reshape(64, -1).sum(1) for _ in range(30)
    ]
    predicted = np.square(effects).mean() * TOLERANCES[KINDS[name]]
    assert predicted == pytest.approx(error_of(name, wanted, wanted + change).error, rel=0.2)
