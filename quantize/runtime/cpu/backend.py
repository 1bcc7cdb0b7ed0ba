"""The backend with our compiled kernels."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from quantize.native import library_path
from quantize.runtime.backend import AdamUpdate, Backend
from quantize.runtime.cpu.adam import add_adam_kernel, suits_kernel
from quantize.runtime.cpu.before_gradients import CheapenGradientsPass
from quantize.runtime.cpu.fuse_gelu import FuseGeluPass
from quantize.runtime.cpu.fused_rules import FUSED_RULES
from quantize.runtime.cpu.integer_products import multiply_in_integers
from quantize.runtime.cpu.lowering import PRIVATE_OPS, lowered
from quantize.runtime.cpu.recompute import dequantize_again, quantize_again
from quantize.runtime.cpu.schedule import run_early
from quantize.runtime.state import State
from rewrites.autodiff.engine import Rule
from rewrites.builder import Builder
from rewrites.program import CPU_PROVIDERS, SessionSettings
from rewrites.signatures import SIGNATURES


@dataclass(frozen=True)
class CpuBackend(Backend):
    @property
    def settings(self) -> SessionSettings:
        return replace(super().settings, library=library_path())

    @property
    def kernels(self) -> Collection[str]:
        """The operators that kernels/ort/library.cc registers."""
        return PRIVATE_OPS | SIGNATURES.keys()

    @property
    def gradient_rules(self) -> Mapping[tuple[str, str], Rule]:
        return FUSED_RULES

    def lowered(self, model: ir.Model, variables: Collection[str]) -> ir.Model:
        # Our layers run on the CPU, and would take the work from any other provider.
        if self.optimize and tuple(self.providers) == CPU_PROVIDERS:
            return lowered(model, variables)
        return model

    def before_gradients(self, model: ir.Model, variables: Collection[str]) -> None:
        CheapenGradientsPass()(model)
        FuseGeluPass(variables)(model)

    def after_gradients(
        self, op: Builder, forward: Collection[ir.Node], gradients: Iterable[ir.Value]
    ) -> None:
        gradients = list(gradients)
        quantize_again(op, forward, gradients)
        dequantize_again(op, forward, gradients)
        multiply_in_integers(op, [node for node in op.graph if node in forward])

    def schedule(self, graph: ir.Graph, urgent: Collection[ir.Node]) -> None:
        run_early(graph, urgent)

    def fuse_adam(self, op: Builder, state: State, update: AdamUpdate) -> bool:
        if not suits_kernel(update):
            return False
        add_adam_kernel(op, state, update)
        return True
