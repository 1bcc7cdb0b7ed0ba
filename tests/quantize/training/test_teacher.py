import numpy as np
import pytest

import quantize
from quantize.data import DataOptions, open_samples
from quantize.data.signature import signature_of
from quantize.graph.roles import Roles
from quantize.runtime.cpu.backend import CpuBackend
from quantize.training import teacher as module
from rewrites.program import Program
from rewrites.values import required_inputs
from tests.support import normal, parse, run_plain

X = normal(0, 8, 4)


def runs_to_teach(ending, batches, monkeypatch):
    """How often the float model runs for each batch, whose outputs must be the model's own."""
    model = parse(f"g (float[N, 4] x) => (float[A, B] y) {{ z = MatMul (x, w) {ending} }}", w=normal(1, 4, 4))
    graph = quantize.create_training_graph(model)
    samples = open_samples({"x": X}, signature_of(required_inputs(graph.graph)), DataOptions())
    teacher = module.Teacher(graph, Roles.of(graph.graph).heads, CpuBackend(1))
    runs, run = [], Program.run

    def counted(program, feeds):
        runs[-1] += 1
        return run(program, feeds)

    monkeypatch.setattr(Program, "run", counted)
    for rows in batches:
        runs.append(0)
        (y,) = teacher.outputs(next(samples.batches(rows, len(rows))))
        np.testing.assert_allclose(y, run_plain(model, {"x": X[rows]})[0], atol=1e-5)
    return runs


def test_a_sample_is_taught_once_whatever_batch_it_comes_in(monkeypatch):
    batches = [[0, 1, 2, 3], [4, 5, 6, 7], [7, 0, 0, 5, 2], [3]]
    assert runs_to_teach("y = Tanh (z)", batches, monkeypatch) == [2, 1, 0, 0]


@pytest.mark.parametrize(
    "ending", ["y = Transpose (z)", "m = ReduceMean <axes = [0]> (z) y = Sub (z, m)"], ids=["turned", "mixed"]
)
def test_outputs_that_do_not_go_row_by_row_are_computed_each_time(ending, monkeypatch):
    assert runs_to_teach(ending, [[0, 1, 2, 3], [3, 1, 1, 0], [2]], monkeypatch) == [2, 1, 1]


def test_the_cache_keeps_to_its_budget(monkeypatch):
    monkeypatch.setattr(module, "CACHE_BYTES", 600)
    assert runs_to_teach("y = Tanh (z)", [[0, 1, 2, 3], [1, 0], [2, 3]], monkeypatch) == [2, 0, 1]


def test_a_shared_value_has_no_rows_and_may_set_a_size():
    model = parse(
        "g (float[N, 4] x, int64[2] repeats) => (float[N, B] y) { z = MatMul (x, w) \n y = Tile (z, repeats) }",
        w=normal(1, 4, 4),
    )
    graph = quantize.create_training_graph(model)
    samples = open_samples(
        [{"x": X[:4], "repeats": [1, 2]}, {"x": X[4:], "repeats": [1, 3]}], signature_of(graph.graph.inputs)
    )
    teacher = module.Teacher(graph, Roles.of(graph.graph).heads, CpuBackend(1))
    assert [teacher.shapes(batch) for batch in samples.batches(range(8), 4)] == [[(4, 8)], [(4, 12)]]
