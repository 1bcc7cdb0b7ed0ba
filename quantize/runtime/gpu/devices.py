"""The two kinds of GPU. One that is missing is an error, as a silent fall-back would only look like training there."""

import contextlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import onnxruntime as ort

from rewrites.errors import QuantizeError, one_line
from rewrites.program import to_ort
from rewrites.values import Array

_WEBGPU, _CUDA = "WebGpuExecutionProvider", "CUDAExecutionProvider"


@dataclass(frozen=True)
class WebGpu:
    """Any Vulkan, Metal or Direct3D GPU."""

    ep_device: Any
    # None leaves the choice to the provider, which prefers the fastest.
    adapter: int | None
    # The names of the nodes that the provider must leave to the CPU.
    cpu_nodes: tuple[str, ...] = ()
    provider = _WEBGPU
    remedy = "check its driver"

    @classmethod
    def find(cls, local_rank: int | None) -> Self:
        try:
            import onnxruntime_ep_webgpu as plugin
        except ImportError:
            raise QuantizeError(
                "the device 'webgpu' needs the package onnxruntime-ep-webgpu; install the extra [webgpu]"
            ) from None
        if not _ep_devices(_WEBGPU):
            try:
                ort.register_execution_provider_library(_WEBGPU, plugin.get_library_path())
            except Exception as error:  # onnxruntime's errors have no common base.
                if "already registered" not in str(error):
                    raise QuantizeError(
                        f"onnxruntime-ep-webgpu cannot be loaded ({one_line(error)})"
                    ) from error
        if not (found := _ep_devices(_WEBGPU)):
            raise QuantizeError(
                "onnxruntime-ep-webgpu finds no GPU; check its driver and, on Linux, libvulkan, or use the device 'cpu'"
            )
        return cls(found[0], None if local_rank is None else local_rank % len(found))

    def attach(self, options: ort.SessionOptions) -> Sequence[Any] | None:
        # Its other layout would put two Transposes around each convolution and each gradient of one.
        settings = {"preferredLayout": "NCHW", "enableInt64": "1"}
        settings |= {} if self.adapter is None else {"adapterIndex": str(self.adapter)}
        if self.cpu_nodes:
            settings["forceCpuNodeNames"] = "\n".join(self.cpu_nodes)
        # It would move a Transpose onto the mask of a quantizer's gradient, and the provider transposes no bools.
        options.add_session_config_entry("optimization.disable_specified_optimizers", "TransposeOptimizer")
        options.add_provider_for_devices([self.ep_device], settings)
        return None

    def allocate(self, like: Array) -> ort.OrtValue:
        memory = self.ep_device.memory_info(ort.OrtDeviceMemoryType.DEFAULT)
        return ort.OrtValue.ortvalue_from_shape_and_type(like.shape, like.dtype.type, memory_info=memory)

    def upload(self, array: Array, buffer: ort.OrtValue) -> None:
        ort.copy_tensors([to_ort(array)], [buffer])

    def download(self, buffer: ort.OrtValue, array: Array) -> None:
        ort.copy_tensors([buffer], [to_ort(array)])


def _ep_devices(provider: str) -> list[Any]:
    return [each for each in ort.get_ep_devices() if each.ep_name == provider]


@dataclass(frozen=True)
class Cuda:
    index: int
    provider = _CUDA
    remedy = "check its driver, that each rank has a GPU, and that onnxruntime-gpu[cuda,cudnn] is installed"

    @classmethod
    def find(cls, local_rank: int | None) -> Self:
        if _CUDA not in ort.get_available_providers():
            raise QuantizeError(
                "the device 'cuda' needs another package; install onnxruntime-gpu[cuda,cudnn] in place of onnxruntime"
            )
        # This finds CUDA and cuDNN where pip has put them. What it prints must not mix with a summary in JSON.
        with contextlib.redirect_stdout(sys.stderr):
            ort.preload_dlls()
        # A scheduler may show each rank only its own GPU.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        index = local_rank or 0
        return cls(index % len(visible.split(",")) if visible else index)

    def attach(self, options: ort.SessionOptions) -> Sequence[Any] | None:
        # TF32 keeps 11 bits, and would round the sums of products more coarsely than any export does.
        settings = {"device_id": self.index, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
        return [(_CUDA, settings), "CPUExecutionProvider"]

    def allocate(self, like: Array) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_shape_and_type(like.shape, like.dtype.type, "cuda", self.index)

    def upload(self, array: Array, buffer: ort.OrtValue) -> None:
        buffer.update_inplace(array)

    def download(self, buffer: ort.OrtValue, array: Array) -> None:
        array[...] = buffer.numpy()
