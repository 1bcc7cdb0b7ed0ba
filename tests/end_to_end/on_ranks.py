"""What `test_ranks.py` runs under mpiexec, and once more alone. Each rank saves what it got."""

import contextlib
import io
import os
import pickle
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import quantize
from quantize import Trainer, TrainOptions
from quantize.calibration import stage
from quantize.cli import main
from quantize.optim.step import Step
from quantize.runtime import mpi
from tests.support import as_proto, images, initializers, normal, parse
from tests.training_support import (
    PLAIN_DESCENT,
    calibrated,
    linear_graph,
    normalized_convolution,
    ragged_tokens,
    residual_layers,
    two_layers,
    vectors,
)

# Another teacher leaves much to gain in a few steps.
COMMAND = (
    "quantize model.onnx --data data.npz --weight-bits 3 --teacher other.onnx --steps 12 --threads 1 --json"
)


def after_steps(graph, data, options, communicator):
    trainer = Trainer(graph, data, options, threads=1, communicator=communicator)
    losses = [(result.loss, result.validation_loss) for result in trainer]
    return initializers(trainer.to_model(best=False)), losses


def library(communicator):
    """The ranks share unevenly: batches of 13, and 5 batches to calibrate on, or a single one."""
    results, shared = {}, {"threads": 1, "communicator": communicator}
    graph = quantize.create_training_graph(two_layers(), weight_bits=4, activation_bits=5)
    for calibrator in ("ema", "entropy"):
        results[calibrator] = initializers(
            quantize.calibrate(graph, vectors(37), calibrator=calibrator, **shared)
        )
    layer = parse(
        "g (float[N, 12] x) => (float[N, 9] y) { y = Gemm (x, w, b) }", w=normal(0, 12, 9), b=normal(1, 9)
    )
    graph = quantize.create_training_graph(layer, weight_bits=4, activation_bits=4)
    # Each batch lies somewhere else, so each rank sums around another mean.
    drifting = {"x": vectors(37)["x"] + np.arange(37, dtype=np.float32)[:, None] / 9}
    results["corrected"] = initializers(quantize.calibrate(graph, drifting, **shared))
    graph = quantize.create_training_graph(two_layers())
    results["mixed"] = as_proto(quantize.calibrate(graph, vectors(8), average_bits=6, **shared))
    graph = quantize.create_training_graph(residual_layers(), weight_bits=2, activation_bits=6)
    results["blocks"] = as_proto(quantize.calibrate(graph, vectors(300), reconstruct_steps=500, **shared))
    # Here the second rank has no held-out batch.
    results["few blocks"] = as_proto(quantize.calibrate(graph, vectors(20), reconstruct_steps=10, **shared))

    tokens = linear_graph("float[N, T, 4] x", "float[N, T, 3] y")
    options = TrainOptions(1, 13, "cross-entropy", **PLAIN_DESCENT)
    results["tokens"] = after_steps(tokens, ragged_tokens(13), options, communicator)
    graph = calibrated(two_layers(), vectors(13), activation_bits=5)
    options = TrainOptions(1, 13, **PLAIN_DESCENT | {"learning_rate": 0.01})
    results["start"] = initializers(graph)
    results["learned"] = after_steps(graph, vectors(13), options, communicator)
    # With the delay it observes without rounding, so no rank's own range has a bearing on the statistics.
    graph = quantize.create_training_graph(normalized_convolution(), batch_norm="live", quant_delay=9)
    graph = quantize.calibrate(graph, {"image": images(8)["image"] / 100}, calibrator="minmax")
    results["observed"] = after_steps(graph, images(13), TrainOptions(2, 13, learning_rate=0), communicator)
    return results


def command(line):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(line.split())
    return status, out.getvalue(), err.getvalue()


def at_step(number, action, active):
    """Act on this rank as it begins that step."""
    run, steps = Step.run, iter(range(1, 1000))

    def acting(*arguments):
        if active and next(steps) == number:
            action()
        return run(*arguments)

    return mock.patch.object(Step, "run", acting)


def commands(communicator):
    rank = communicator.rank
    results = {"whole": command(f"{COMMAND} -o {'nowhere/' * rank}whole.onnx --log whole.log")}
    resumable = f"{COMMAND} -o out.onnx --checkpoint {'nowhere/' * rank}run.ckpt --log out.log"
    with at_step(5, lambda: os.kill(os.getpid(), signal.SIGTERM), rank == 1):
        results["terminated"] = command(resumable)
    results["resumed"] = command(resumable)
    with at_step(3, mock.Mock(side_effect=MemoryError), rank == 1):
        results["failed"] = command(f"{COMMAND} -o never.onnx")
    results["bad input"] = command(f"{COMMAND} -o never.onnx --batch-size 1")
    results["other seed"] = command(f"{COMMAND} -o never.onnx --seed {rank}")
    results["plan"] = command("plan model.onnx --json")

    set_ranges = stage.set_weight_ranges

    def with_other_rounding(model, weights, calibrator):
        searched = set_ranges(model, weights, calibrator)
        for weight in weights:
            weight.set_range(*(end * (1 + rank / 1000) for end in weight.stored_range()))
        return searched

    with mock.patch.object(stage, "set_weight_ranges", with_other_rounding):
        graph = quantize.create_training_graph(two_layers())
        graph = quantize.calibrate(graph, vectors(8), calibrator="minmax", communicator=communicator)
    return results | {"other processor": as_proto(graph)}


if __name__ == "__main__":
    from mpi4py import MPI

    world, mpi._NUMBERS_AT_ONCE = MPI.COMM_WORLD, 100
    if sys.argv[1:] == ["die"]:
        with at_step(3, lambda: os.kill(os.getpid(), signal.SIGKILL), world.rank == 1):
            sys.exit(main(f"{COMMAND} -o never.onnx".split()))
    Path(f"rank{world.rank}.pickle").write_bytes(pickle.dumps(library(world) | commands(world)))
