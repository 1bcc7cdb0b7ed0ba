"""The steps of `quantize.train`, one at a time."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

import quantize
from benchmarks.turns import serve
from quantize.data import DataOptions, open_samples
from quantize.data.signature import signature_of
from quantize.optim.learning_rates import learning_rates, measure_rates
from quantize.optim.step import Step
from quantize.runtime.devices import DeviceName, backend_for
from quantize.runtime.ranks import ALONE
from quantize.training.objective import BuiltInObjective
from quantize.training.options import TrainOptions
from quantize.training.variables import trainable_copy
from rewrites.values import Array, required_inputs

# Two batches take turns, so that no step finds its inputs in the cache.
BATCHES = 2


def read_inputs(arrays: Mapping[str, Array], count: int) -> dict[str, Array]:
    inputs = {name: arrays[name] for name in arrays if name != "labels"}
    return {name: array[np.arange(count) % len(array)] for name, array in inputs.items()}


def open_step(
    graph: Path, data: Path, batch_size: int, threads: int, device: DeviceName = "cpu"
) -> Callable[[], float]:
    """Each call reads a batch, gets its teacher's outputs, and updates the calibrated training graph."""
    model, backend = quantize.load(graph), backend_for(device, threads, ALONE)
    inputs = read_inputs(np.load(data), BATCHES * batch_size)
    samples = open_samples(inputs, signature_of(required_inputs(model.graph)), DataOptions())
    options = TrainOptions(steps=100_000, batch_size=batch_size, loss="distill")
    probes = list(samples.batches(range(len(samples)), batch_size))
    objective = BuiltInObjective(model, samples, probes, options, backend)
    singles = list(samples.batches(range(BATCHES), 1))
    copy = trainable_copy(model, (), singles, backend, follows_float=True)
    measured = measure_rates(copy.model, objective, copy.units, singles, batch_size, backend)
    step = Step(
        copy.model,
        objective,
        learning_rates(copy.units, measured, None),
        options.fit_settings(options.batch_size_for(samples)),
        backend,
        probes[0],
        samples.uniform,
    )
    order = np.arange(len(samples))

    def run() -> float:
        order[:] = np.roll(order, batch_size)
        return step.run(list(samples.batches(order[:batch_size].tolist(), batch_size)))

    return run


if __name__ == "__main__":
    serve(open_step(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), sys.argv[5]))
