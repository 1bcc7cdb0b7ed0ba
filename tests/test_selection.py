import itertools

from tests.selection import covering_subset


def test_a_covering_subset_has_every_value_in_as_few_rows_as_the_longest_parameter():
    columns = ["ab", "cdefg", "hij"]
    rows = {values: values for values in itertools.product(*columns)}
    chosen = covering_subset(rows)
    assert set(itertools.chain(*chosen)) == set("".join(columns))
    assert len(chosen) == 5
