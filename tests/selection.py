"""Chooses the tests that run without `--full`. The markers are described in pyproject.toml."""

import collections

import pytest

# The best comes first. Each has the processor features that it needs, by NumPy's names.
INSTRUCTION_SETS = {"avx512": ["AVX512F", "AVX2", "FMA3"], "avx2": ["AVX2", "FMA3"], "portable": []}


def supported_instruction_sets():
    from numpy._core._multiarray_umath import __cpu_features__

    return [name for name, needs in INSTRUCTION_SETS.items() if all(map(__cpu_features__.get, needs))]


def full_only(*values, **options):
    """A parameter set that runs only with `--full`."""
    return pytest.param(*values, marks=pytest.mark.full, **options)


def default_run(items):
    lesser_sets = INSTRUCTION_SETS.keys() - {supported_instruction_sets()[0]}
    by_function = collections.defaultdict(list)
    for item in items:
        if not item.get_closest_marker("full") and _instruction_set_to_limit(item) not in lesser_sets:
            by_function[item.parent, item.originalname].append(item)
    kept = set()
    for group in by_function.values():
        if group[0].get_closest_marker("covering"):
            group = covering_subset({item: _parameter_values(item) for item in group})
        kept.update(group)
    return kept


def _instruction_set_to_limit(item):
    if not hasattr(item, "callspec") or item.get_closest_marker("every_instruction_set"):
        return None
    return item.callspec.params.get("instruction_set", item.callspec.params.get("native"))


def _parameter_values(item):
    """The value that the test has from each `parametrize` and from each parametrized fixture."""
    params = dict(item.callspec.params)
    values = []
    for marker in item.iter_markers("parametrize"):
        names = marker.args[0]
        names = (names,) if isinstance(names, str) else tuple(names)
        values.append((names, repr([params.pop(name) for name in names])))
    return values + [(name, repr(value)) for name, value in params.items()]


def covering_subset(rows):
    """A few keys of `rows` whose values include all values. Each is used about equally often."""
    uses = dict.fromkeys((value for values in rows.values() for value in values), 0)

    def overlap(key):
        counts = [uses[value] for value in rows[key]]
        return -counts.count(0), sum(counts)

    chosen = []
    while 0 in uses.values():
        chosen.append(min(rows, key=overlap))
        for value in rows[chosen[-1]]:
            uses[value] += 1
    return chosen
