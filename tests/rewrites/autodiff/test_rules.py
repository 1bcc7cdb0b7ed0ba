"""Every case of the table, to first and second order, with fixed and with free shapes."""

import onnx
import pytest

from rewrites.autodiff import NoGradientError
from rewrites.autodiff.engine import RULES
from tests.rewrites.autodiff.cases import CASES
from tests.rewrites.autodiff.harness import (
    Case,
    Derivative,
    assert_close,
    check_gradients,
    check_second_order,
    derive,
    differentiate,
    with_free_dimensions,
    with_unknown_ranks,
)
from tests.selection import full_only

# Their bodies are graphs, so their cases are in test_control_flow.py.
CONTROL_FLOW = {"If", "Loop", "Scan"}
# Their outputs are random, so differences tell nothing. See test_engine.py.
RANDOM = {"Bernoulli", "RandomNormalLike", "RandomUniformLike"}
# The default run checks these in full, and the other cases to first order.
FIRST_OF_EACH_OPERATOR = {case.op_type: case for case in reversed(CASES)}.values()
OTHER_CASES = [case for case in CASES if case not in FIRST_OF_EACH_OPERATOR]


@pytest.mark.parametrize("case", OTHER_CASES, ids=repr)
def test_rule_to_first_order(case: Case) -> None:
    check_gradients(*case.build())


@pytest.mark.parametrize("case", [*FIRST_OF_EACH_OPERATOR, *map(full_only, OTHER_CASES)], ids=repr)
def test_rule(case: Case) -> None:
    model, feeds = case.build()
    first = check_gradients(model, feeds)
    second = check_second_order(first)
    if case.needs != "sizes":
        free = derive(with_free_dimensions(model), feeds, case.of, list(feeds))
        assert_same(free, first)
        assert_same(derive(free.model, free.feeds, list(free.gradients), list(free.feeds), "second"), second)
    if not case.needs:
        assert_same(derive(*with_unknown_ranks(model, feeds), case.of, list(feeds)), first)


def assert_same(actual: Derivative, expected: Derivative) -> None:
    for name, gradient in expected.gradients.items():
        assert_close(actual.gradients[name], gradient, 1e-5, name)


def test_every_standard_rule_has_a_case() -> None:
    registered = {op_type for domain, op_type in RULES if domain == "" and onnx.defs.has(op_type)}
    assert registered == {case.op_type for case in CASES} | CONTROL_FLOW | RANDOM


@pytest.mark.parametrize("case", [case for case in CASES if case.needs], ids=repr)
def test_a_rule_says_which_shapes_it_lacks(case: Case) -> None:
    model, feeds = case.build()
    with pytest.raises(NoGradientError, match=f"{case.op_type} node 'tested': .* is (unknown|free)"):
        differentiate(with_unknown_ranks(model, feeds)[0], case.of, list(feeds))
