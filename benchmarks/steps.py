"""A training step against PyTorch's, and against itself over time and batch sizes."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import quantize
from benchmarks.language_step import LENGTH, SAMPLES
from benchmarks.our_step import read_inputs
from benchmarks.turns import TUNED_ALLOCATOR, Contestant, milliseconds, ratio, take_turns, timer
from rewrites.values import Array

_LIVE, _FOLDED = ("live batch norm, NCHW", "live batch norm, NHWC"), ("folded, NCHW", "folded, NHWC")


@dataclass(frozen=True)
class Workload:
    name: str
    model: Path
    data: Mapping[str, Array]
    batch_size: int
    is_transformer: bool = False

    def variants(self) -> tuple[str, ...]:
        """The ways in which PyTorch can do this work."""
        if self.is_transformer:
            return ("transformer",)
        has_norms = any(node.op_type == "BatchNormalization" for node in onnx.load(self.model).graph.node)
        return (*_LIVE, *_FOLDED) if has_norms else _FOLDED

    def write_training_graph(self, folder: Path) -> tuple[Path, Path]:
        """The calibrated graph, and just enough data that neither side pays for reading more."""
        inputs = read_inputs(self.data, 2 * self.batch_size)
        np.savez(folder / "data.npz", **inputs)
        quantize.save(
            quantize.calibrate(quantize.create_training_graph(self.model), inputs), folder / "graph.onnx"
        )
        return folder / "graph.onnx", folder / "data.npz"


def against_pytorch(work: Workload, threads: int, rounds: int, device: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        graph, data = work.write_training_graph(Path(folder))
        common = [data, work.batch_size, threads, device]
        ours = Contestant("benchmarks.our_step", [graph, *common], {})
        peers = {
            variant: Contestant("benchmarks.torch_step", [work.model, *common, variant], TUNED_ALLOCATOR)
            for variant in work.variants()
        }
        _compete(f"{work.name}, batch {work.batch_size}, on {device}", ours, peers, rounds)


def language_against_pytorch(source: Path, threads: int, rounds: int, device: str) -> None:
    """`source` holds SmolLM2-135M. The tokens are random, which changes no timing."""
    with tempfile.TemporaryDirectory() as folder:
        ids = np.random.default_rng(0).integers(0, 40_000, (40, LENGTH))
        np.save(Path(folder, "ids.npy"), ids)
        graph = quantize.calibrate(quantize.create_training_graph(source / "model.onnx"), ids[:4])
        quantize.save(graph, Path(folder, "graph.onnx"))
        del graph
        ours = Contestant("benchmarks.language_step", ["ours", folder, threads, device], {})
        peer = Contestant("benchmarks.language_step", ["torch", folder, threads, device], TUNED_ALLOCATOR)
        _compete(
            f"SmolLM2-135M, {SAMPLES} x {LENGTH} tokens, on {device}", ours, {"transformer": peer}, rounds
        )


def _compete(title: str, ours: Contestant, peers: Mapping[str, Contestant], rounds: int) -> None:
    seconds = take_turns({"ours": ours, **peers}, rounds)
    print(f"\nQAT step, {title}")
    print(f"  {'onnx-qat':32}{milliseconds(seconds['ours']):>10}{ours.megabytes:7.0f} MB")
    for variant, peer in peers.items():
        figures = f"{milliseconds(seconds[variant]):>10}{peer.megabytes:7.0f} MB"
        print(f"  PyTorch, {variant:23}{figures}   our speed: {ratio(seconds[variant], seconds['ours'])}")
    for each in (ours, *peers.values()):
        each.close()


def steadiness(work: Workload, threads: int, rounds: int) -> None:
    """Whether time or memory grows over 1,000 steps, and what ten times the batch or the samples cost."""
    with tempfile.TemporaryDirectory() as folder:
        graph, data = work.write_training_graph(Path(folder))
        aged, fresh, large = (
            Contestant("benchmarks.our_step", [graph, data, factor * work.batch_size, threads, "cpu"], {})
            for factor in (1, 1, 10)
        )
        early = aged.megabytes
        while aged.steps < 1000:
            aged()
        seconds = take_turns({"aged": aged, "fresh": fresh, "large": large}, rounds)
        print(f"\nAfter 1,000 steps of the {work.name}")
        print(f"  a step takes {ratio(seconds['aged'], seconds['fresh'])} the time of one in a new process")
        print(f"  peak memory is {aged.megabytes:.0f} MB, and was {early:.0f} MB at the start")
        print(f"  ten times the batch takes {ratio(seconds['large'], seconds['fresh'])}")
        for each in (aged, fresh, large):
            each.close()
    model = quantize.create_training_graph(work.model)
    calibrate = partial(quantize.calibrate, model, threads=threads)
    timers = {str(count): timer(partial(calibrate, read_inputs(work.data, count))) for count in (50, 500)}
    seconds = take_turns(timers, rounds)
    print(f"  calibrating on 500 samples, not 50, takes {ratio(seconds['500'], seconds['50'])}")
