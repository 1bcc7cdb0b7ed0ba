"""What `test_webgpu.py` runs under mpiexec. Each rank saves its variables."""

import pickle
from pathlib import Path

import quantize
from tests.support import initializers
from tests.training_support import PLAIN_DESCENT, two_layers, vectors


def after_a_step(device, communicator):
    """With the delay, the ranges are observed and nothing is rounded by a rank's own."""
    graph = quantize.create_training_graph(two_layers(), quant_delay=9)
    graph = quantize.calibrate(graph, {"x": vectors(8)["x"] / 100}, calibrator="minmax")
    options = quantize.TrainOptions(1, 13, teacher=two_layers(seed=1), **PLAIN_DESCENT)
    trainer = quantize.Trainer(graph, vectors(13), options, device=device, communicator=communicator)
    trainer.step()
    return initializers(trainer.to_model(best=False))


if __name__ == "__main__":
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    Path(f"rank{world.rank}.pickle").write_bytes(pickle.dumps(after_a_step("webgpu", world)))
