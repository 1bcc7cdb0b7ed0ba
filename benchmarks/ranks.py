"""Training on one rank against two, at one thread each and with the same global batch."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from argparse import ArgumentParser
from pathlib import Path

import numpy as np

import quantize
from benchmarks.our_step import read_inputs
from benchmarks.turns import milliseconds, ratio, take_turns

_BATCHES, _VALIDATION_SAMPLES, _CALIBRATION_SAMPLES = 2, 2, 16


def one_against_two(model: Path, data: Path, batch_size: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        graph, inputs = Path(folder, "graph.onnx"), read_inputs(np.load(data), _CALIBRATION_SAMPLES)
        quantize.save(
            quantize.calibrate(quantize.create_training_graph(model), inputs, calibrator="minmax"), graph
        )
        mpiexec = Path(sysconfig.get_path("scripts"), "mpiexec")
        command = [mpiexec, "-n", 2, sys.executable, "-m", "benchmarks.ranks", graph, data, "--on-ranks"]
        command += ["--batch-size", batch_size, "--rounds", rounds]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run(list(map(str, command)), env=environment, check=True, stdout=subprocess.PIPE)
    seconds, sent = json.loads(done.stdout)
    print(f"\nA step of {model} on a batch of {batch_size}, at one thread per rank")
    for name, each in seconds.items():
        print(f"  {name:32}{milliseconds(each):>10}")
    print(f"  speed of two ranks: {ratio(*seconds.values())}")
    print(f"  each rank adds {sent:,} bytes to a step")


def _on_ranks(graph: Path, data: Path, batch_size: int, rounds: int) -> None:
    """The leader takes turns between a trainer of its own and one that it shares. Meanwhile the other sleeps."""
    from mpi4py import MPI

    world, inputs = MPI.COMM_WORLD, read_inputs(np.load(data), _BATCHES * batch_size)
    validation = read_inputs(inputs, _VALIDATION_SAMPLES)
    options = quantize.TrainOptions(100_000, batch_size, "distill", validation_data=validation)
    shared = quantize.Trainer(graph, inputs, options, threads=1, communicator=world)
    alone = quantize.Trainer(graph, inputs, options, threads=1) if world.rank == 0 else None

    def timer(trainer: quantize.Trainer | None) -> float:
        start = time.perf_counter()
        for _ in range(_BATCHES if trainer else 0):
            trainer.step()
        return (time.perf_counter() - start) / _BATCHES

    # The round that warms up is one epoch, after which both have the teacher's outputs.
    seconds = take_turns({"1 rank": lambda: timer(alone), "2 ranks": lambda: timer(shared)}, rounds)
    if world.rank == 0:
        print(json.dumps([seconds, shared.bytes_per_step]))


if __name__ == "__main__":
    parser = ArgumentParser("python -m benchmarks.ranks", description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path, help="an .npz file")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--on-ranks", action="store_true", help="the part that it starts under mpiexec")
    given = parser.parse_args()
    (_on_ranks if given.on_ranks else one_against_two)(
        given.model, given.data, given.batch_size, given.rounds
    )
