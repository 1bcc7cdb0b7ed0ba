"""Decides what the target's runtime is asked of an export, and says what that showed."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import onnx_ir as ir
import onnxruntime as ort

from quantize.pipeline.runtimes.first_fault import first_faulty_node
from quantize.pipeline.runtimes.vendors import RUNTIMES, Runtime, RuntimeRefusalError
from quantize.pipeline.runtimes.worker import Arrays, Shapes
from quantize.pipeline.verification import Verification
from quantize.targets.options import ExportOptions
from quantize.targets.target import Target
from rewrites.saving import weight_bytes
from rewrites.values import name_of, required_inputs

_SAMPLES, _FEW_SAMPLES, _SMALL_MODEL_BYTES = 8, 2, 4e6


@dataclass(frozen=True)
class Verified:
    """One runtime's part in the verification."""

    runtime: str
    # "numbers": its outputs matched the simulation. "load" and "build": it took the file.
    by: Literal["numbers", "load", "build", "nothing"]
    samples: int = 0
    # Why it was not asked.
    reason: str | None = None

    def __str__(self) -> str:
        if self.by == "nothing":
            return f"not in {self.runtime}: {self.reason}"
        how = {"load": "by loading it", "build": "by building an engine, which was not run"}
        return f"in {self.runtime}, " + how.get(self.by, f"by its numbers on {self.samples} samples")


def samples_for_runtime(target: Target, graph: ir.Model, options: ExportOptions) -> int:
    """How many samples the target's own runtime will compute."""
    runtime = None if target.runtime is None or options.skip_runtime_check else RUNTIMES[target.runtime]
    if runtime is None or runtime.installed() is None:
        return 0
    return _FEW_SAMPLES if runtime.is_slow and weight_bytes(graph) > _SMALL_MODEL_BYTES else _SAMPLES


def check_in_runtimes(
    path: Path, graph: ir.Graph, target: Target, verification: Verification | None, options: ExportOptions
) -> list[Verified]:
    """For an export that onnxruntime has passed. Raises if the target's own runtime is at odds with it."""
    count = 0 if verification is None else verification.samples
    found = [Verified(f"onnxruntime {ort.__version__}", "numbers" if count else "load", count)]
    if target.runtime is not None:
        found.append(_check(path, graph, RUNTIMES[target.runtime], verification, options.skip_runtime_check))
    return found


def _check(
    path: Path, graph: ir.Graph, runtime: Runtime, verification: Verification | None, skip: bool
) -> Verified:
    title = runtime.installed()
    if title is None or skip:
        reason = "--skip-runtime-check was given" if skip else f"install the extra [{runtime.extra}]"
        return Verified(title or runtime.package, "nothing", reason=reason)
    if verification is not None:
        return _with_samples(path, graph, runtime, title, verification)
    shapes = _shapes_for_one_sample(graph)
    if shapes is None and runtime.needs_shapes:
        return Verified(title, "nothing", reason="the inputs have free sizes, and no data gives them")
    runtime.run(path, shapes or {}, [])
    return Verified(title, "load" if runtime.computes else "build")


def _with_samples(
    path: Path, graph: ir.Graph, runtime: Runtime, title: str, verification: Verification
) -> Verified:
    batches, names = verification.batches_for_runtime, set(map(name_of, required_inputs(graph)))
    feeds = [{name: x for name, x in batch.inputs.items() if name in names} for batch in batches]
    if not runtime.computes or not verification.samples:
        runtime.run(path, _shapes_of(feeds[0]), feeds[:1])
        return Verified(title, "load" if runtime.computes else "build")
    with verification.pinned_file(path) as pinned:
        if pinned != path:
            runtime.run(path, _shapes_of(feeds[0]), [])
            feeds = [batch.inputs for batch in batches]
        shapes = _shapes_of(feeds[0])
        if (mismatch := verification.mismatch_in_runtime(runtime.run(pinned, shapes, feeds))) is not None:
            node = None
            # With further outputs the runtime may refuse the file, which says nothing new.
            with contextlib.suppress(RuntimeRefusalError):
                node = first_faulty_node(
                    pinned, feeds[0], lambda copy: runtime.run(copy, shapes, feeds[:1])[0]
                )
            raise RuntimeRefusalError(f"in {title}, {mismatch}", node)
    return Verified(title, "numbers", sum(batch.count for batch in batches))


def _shapes_of(feed: Arrays) -> Shapes:
    return {name: array.shape for name, array in feed.items()}


def _shapes_for_one_sample(graph: ir.Graph) -> Shapes | None:
    """The inputs' shapes, if no size is free but the first."""
    shapes = {}
    for x in required_inputs(graph):
        if x.shape is None or not all(isinstance(size, int) for size in x.shape[1:]):
            return None
        shapes[name_of(x)] = [size if isinstance(size, int) else 1 for size in x.shape]
    return shapes
