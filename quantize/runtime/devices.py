"""Chooses the backend for the device that the user names."""

from typing import Literal, get_args

from quantize.runtime.backend import Backend
from quantize.runtime.cpu.backend import CpuBackend
from quantize.runtime.gpu.backend import GpuBackend
from quantize.runtime.gpu.devices import Cuda, WebGpu
from quantize.runtime.ranks import Ranks
from rewrites.options import check_choice

DeviceName = Literal["cpu", "webgpu", "cuda"]


def backend_for(device: DeviceName, threads: int, ranks: Ranks) -> Backend:
    """All ranks must call it. Those on one machine take its GPUs in turn."""
    check_choice("the device", device, get_args(DeviceName))
    threads, local_rank = ranks.threads(threads), ranks.local_rank()
    if device == "cpu":
        return CpuBackend(threads)
    gpu = (WebGpu if device == "webgpu" else Cuda).find(local_rank)
    backend = GpuBackend(threads, device=gpu)
    backend.require_device(device, gpu.remedy)
    return backend
