"""The backend for a GPU."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir

from quantize.runtime.backend import Backend
from quantize.runtime.gpu.devices import WebGpu
from quantize.runtime.gpu.lowering import lowered
from quantize.runtime.gpu.webgpu_faults import name_faulty_nodes
from quantize.runtime.state import State
from rewrites.bodies import attach_bodies
from rewrites.device_store import DeviceProgram, DeviceStore
from rewrites.errors import QuantizeError
from rewrites.program import Device, Program, RunError, SessionSettings, VariableStore

# CUDA's provider starts without cuDNN, and misses it only in a node such as this.
_PROBE = """<ir_version: 8, opset_import: ["": 18]>
    probe (float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) { y = Conv (x, x) }"""
# Up to this size, starting a kernel takes longer than the kernel does.
_LARGEST_PACKED = 1 << 16


@dataclass(frozen=True, kw_only=True)
class GpuBackend(Backend):
    device: Device

    @property
    def settings(self) -> SessionSettings:
        return replace(super().settings, device=self.device)

    @property
    def largest_packed(self) -> int:
        return _LARGEST_PACKED

    def require_device(self, name: str, remedy: str) -> None:
        """Run one node, so that a missing driver shows before any work."""
        try:
            Program(ir.from_proto(onnx.parser.parse_model(_PROBE)), self.settings).run(
                {"x": np.zeros((1, 1, 2, 2), "f")}
            )
        except RunError as error:
            raise QuantizeError(f"the device '{name}' cannot be used ({error}); {remedy}") from error

    def open(
        self,
        model: ir.Model,
        stores: Sequence[VariableStore] = (),
        updates: Mapping[str, str] | None = None,
        *,
        in_order: bool = False,
        keeps_memory: bool = True,
    ) -> Program:
        model = self.lowered(model, {name for store in stores for name in store.current})
        attach_bodies(model, private=True)
        settings = replace(self.settings, in_order=in_order, keeps_memory=keeps_memory)
        if isinstance(self.device, WebGpu):
            device = replace(self.device, cpu_nodes=name_faulty_nodes(model.graph))
            settings = replace(settings, device=device)
        return DeviceProgram(model, settings, stores, updates)

    def allocate(self, state: State, blocks: Mapping[str, Sequence[str]] | None = None) -> VariableStore:
        return DeviceStore(self.device, state.initial, blocks)

    def lowered(self, model: ir.Model, variables: Collection[str]) -> ir.Model:
        return lowered(model, variables, for_webgpu=isinstance(self.device, WebGpu))
