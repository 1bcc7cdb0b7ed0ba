"""The quantizers' kernels against a copy of the same tensor on as many threads, and against PyTorch's."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import torch

from benchmarks.turns import milliseconds, ratio, take_turns, timer
from quantize.runtime.cpu.backend import CpuBackend
from rewrites.builder import Builder
from rewrites.program import VariableStore
from rewrites.signatures import complete_nodes
from rewrites.values import Array, name_of

_TURN_SECONDS = 0.04


def _kernel(
    op_type: str, inputs: list[Array | None], y: Array, threads: int, **attributes: Any
) -> Callable[[], None]:
    """One node, with its buffers bound beforehand as in a training step."""
    op = Builder(ir.Graph([], [], nodes=[], opset_imports={"": 18}, name=op_type))
    values = [None if x is None else op.input("x", ir.val("", ir.DataType.FLOAT, x.shape)) for x in inputs]
    op.graph.outputs.extend(
        op.custom(op_type, *values, like=op.graph.inputs[:1], rounding="onnx", **attributes).outputs
    )
    model = ir.Model(op.graph, ir_version=10)
    complete_nodes(model)
    options = CpuBackend(threads).settings.options()
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for value, x in zip(values, inputs, strict=True):
        if value is not None:
            binding.bind_ortvalue_input(name_of(value), ort.OrtValue.ortvalue_from_numpy(x))
    binding.bind_ortvalue_output(name_of(op.graph.outputs[0]), ort.OrtValue.ortvalue_from_numpy(y))
    return lambda: session.run_with_iobinding(binding)


def _pytorch_moving_average(x: Array) -> Callable[[], object]:
    on, ends = torch.ones(1, dtype=torch.long), (torch.tensor(-3.0), torch.tensor(3.0))
    grid = torch.ones(1), torch.zeros(1, dtype=torch.int32)
    return lambda: torch.fused_moving_avg_obs_fake_quant(
        torch.from_numpy(x), on, on, *ends, *grid, 0.01, 0, 255, 0
    )


def against_a_copy(side: int, threads: int, rounds: int) -> None:
    """On a square tensor."""
    torch.set_num_threads(threads)
    noise = np.random.default_rng(0).standard_normal((side, side), np.float32)
    x, dy, y = VariableStore(
        dict.fromkeys(("x", "dy", "y"), noise), in_place=("x", "dy", "y")
    ).current.values()
    works = {
        "memcpy": lambda: ctypes.memmove(y.ctypes.data, x.ctypes.data, x.nbytes),
        "threaded copy": lambda: torch.from_numpy(y).copy_(torch.from_numpy(x)),
    }
    for name, axis in (("per tensor", None), ("first axis", 0), ("last axis", -1)):
        ends = [np.full(() if axis is None else side, end, np.float32) for end in (-3, 3)]
        layout = {"per_channel": axis is not None, "axis": axis}
        works[f"fixed range, {name}"] = _kernel(
            "LastValueQuantize", [x, *ends], y, threads, is_training=0, **layout
        )
        works[f"gradient, {name}"] = _kernel("FakeQuantizeGrad", [dy, x, *ends], y, threads, **layout)
    zero = np.zeros((), np.float32)
    works["moving average"] = _kernel("MovingAvgQuantize", [x, zero, zero, None, *[zero] * 4], y, threads)
    works["PyTorch's moving average"] = _pytorch_moving_average(x)
    seconds = take_turns({name: timer(work, _TURN_SECONDS) for name, work in works.items()}, rounds)
    print(f"\n{f'Quantizers, {x.size:,} floats':38}  {'against memcpy':24}against the threaded copy")
    for name, each in seconds.items():
        against = [ratio(each, seconds[copy]) for copy in ("memcpy", "threaded copy")]
        print(f"  {name:26}{milliseconds(each):>10}  {against[0]:24}{against[1]}")
    speed = ratio(seconds["PyTorch's moving average"], seconds["moving average"])
    print(f"  our moving average's speed against PyTorch's: {speed}")
