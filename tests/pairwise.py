"""Generates rows of settings in which every two values of different factors meet at least once.

A row maps each factor to one of its values. A pair is a frozenset of two of a row's items.
"""

import itertools
import random

_CANDIDATES_PER_ROW = 8


def pairs_in(row):
    return set(map(frozenset, itertools.combinations(row.items(), 2)))


def all_pairs(factors):
    """In a fixed order, and each as a row of two factors."""
    return [
        {first: a, second: b}
        for first, second in itertools.combinations(factors, 2)
        for a, b in itertools.product(factors[first], factors[second])
    ]


def completed(row, factors, is_allowed):
    """The row with the first allowed values for the factors that it lacks, or None if there are none."""
    if not is_allowed(row):
        return None
    missing = next((factor for factor in factors if factor not in row), None)
    if missing is None:
        return row
    attempts = (completed(row | {missing: value}, factors, is_allowed) for value in factors[missing])
    return next(filter(None, attempts), None)


def covering_rows(starts, factors, is_allowed, seed):
    """Allowed rows that cover each pair among the keys of `starts`, whose values are rows to start from."""
    rng = random.Random(seed)
    uncovered = dict(rng.sample(list(starts.items()), len(starts)))
    rows = []
    while uncovered:
        candidates = [
            _improved(start, dict(pair), factors, is_allowed, uncovered, rng)
            for pair, start in itertools.islice(uncovered.items(), _CANDIDATES_PER_ROW)
        ]
        rows.append(max(candidates, key=lambda row: sum(pair in uncovered for pair in pairs_in(row))))
        for pair in pairs_in(rows[-1]):
            uncovered.pop(pair, None)
    return rows


def _improved(start, fixed, factors, is_allowed, uncovered, rng):
    """Gives one factor after another the allowed value that makes the most uncovered pairs."""
    row = dict(start)
    free = [factor for factor in row if factor not in fixed]
    for factor in rng.sample(free, len(free)) * 2:
        values = rng.sample(factors[factor], len(factors[factor]))
        gains = {
            value: sum(frozenset((item, (factor, value))) in uncovered for item in row.items())
            for value in values
        }
        values.sort(key=gains.get, reverse=True)
        row[factor] = next(value for value in values if is_allowed(row | {factor: value}))
    return row
