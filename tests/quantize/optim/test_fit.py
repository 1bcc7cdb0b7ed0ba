"""A `Fit` takes any graph, variables, loss and feed, on any backend."""

import numpy as np
import pytest

import quantize
from quantize.data import DataOptions, open_samples
from quantize.data.signature import signature_of
from quantize.optim.fit import Fit
from quantize.optim.objective import LossGraph
from quantize.optim.optimizers import LearningRate
from quantize.optim.settings import FitSettings
from quantize.runtime.backend import Backend
from quantize.runtime.cpu.backend import CpuBackend
from quantize.runtime.ranks import ALONE
from quantize.training.run import Run
from tests.support import images, normal, parse, small_cnn

X = normal(0, 32, 4)
Y = X @ normal(1, 4, 3) + normal(2, 32, 3, scale=0.3)


class SquaredError:
    opset = 18

    def add_loss(self, op):
        y = op.graph.outputs[0]
        target = op.input("target", like=y)
        error = op.Sub(y, target)
        return LossGraph([op.reduce("ReduceMean", op.Mul(error, error))], [target.name])

    def targets(self, batch):
        return [Y[[row for _, row in batch.places]]]

    def weights(self, batch):
        return np.array([batch.count], float)


class WholeData:
    is_uniform, validation_size = True, len(X)

    def __init__(self, model, part_size):
        samples = open_samples({"x": X}, signature_of(list(model.graph.inputs)), DataOptions())
        self._parts = list(samples.batches(range(len(X)), part_size))

    def example(self):
        return self._parts

    next_batch = validation = example


@pytest.mark.parametrize("backend", [Backend(1), CpuBackend(1)], ids=["standard operators", "kernels"])
@pytest.mark.parametrize("part_size", [32, 8])
def test_a_bare_layer_reaches_the_solution_of_least_squares(backend, part_size):
    text = "g (float[N, 4] x) => (float[N, 3] y) { z = MatMul (x, w) y = Add (z, fixed) }"
    model = quantize.load(parse(text, w=np.zeros((4, 3)), fixed=np.ones(3)))
    rates = {"w": LearningRate(np.array(0.1), normalized=True)}
    fit = Fit(model, SquaredError(), rates, WholeData(model, part_size), FitSettings(200, len(X)), backend)
    while not fit.is_over:
        fit.step()
    best = fit.outcome().best
    assert list(best) == ["w"]
    np.testing.assert_allclose(best["w"], np.linalg.lstsq(X, Y - 1)[0], atol=2e-3)


def test_training_needs_no_kernels(monkeypatch):
    graph = quantize.calibrate(quantize.create_training_graph(small_cnn(), weight_bits=4), images(16))
    samples = open_samples(images(16), signature_of(list(graph.graph.inputs)), DataOptions())

    def losses(backend):
        run = Run(graph, (samples, None), quantize.TrainOptions(4, 16), backend, ALONE)
        return [run.step().loss for _ in range(4)]

    on_kernels = losses(CpuBackend(1))
    monkeypatch.setattr("quantize.runtime.cpu.backend.library_path", None)
    np.testing.assert_allclose(losses(Backend(1)), on_kernels, rtol=0.05)
    assert abs(on_kernels[-1] / on_kernels[0] - 1) > 0.1
