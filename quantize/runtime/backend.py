"""A backend runs graphs on one kind of device. It owns its kernels, the passes that lead to them, and the buffers.

The base class has no kernels: our operators run as their function bodies, on any provider. `cpu.backend`
adds the compiled kernels, and `gpu.backend` a device.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

import quantize.operators  # noqa: F401 - registers the bodies
from quantize.runtime.state import State
from rewrites.autodiff.engine import Rule
from rewrites.bodies import attach_bodies
from rewrites.builder import Builder
from rewrites.program import CPU_PROVIDERS, Program, Provider, SessionSettings, VariableStore
from rewrites.values import Array


@dataclass(frozen=True)
class AdamUpdate:
    """The variable moves by `rate * factor * mean / (sqrt(square) + epsilon)`."""

    variable: ir.Value
    gradient: ir.Value
    # The rate may vary by channel. The factor is a scalar that varies by step.
    rate: Array
    factor: ir.Value
    # These are the decays of the moving averages of the gradient and of its square.
    mean_decay: float
    square_decay: float
    epsilon: float
    # If there is one, it makes the next value of the variable from the moved one.
    projection: Callable[[ir.Value], ir.Value] | None = None


@dataclass(frozen=True)
class Backend:
    # 0 means one thread per core.
    threads: int = 0
    providers: Sequence[Provider] = CPU_PROVIDERS
    # False turns off onnxruntime's optimizations, and any lowering of ours.
    optimize: bool = True

    @property
    def settings(self) -> SessionSettings:
        return SessionSettings(None, self.threads, self.providers, self.optimize)

    @property
    def kernels(self) -> Collection[str]:
        """The operators of our domain that need no function body."""
        return ()

    @property
    def gradient_rules(self) -> Mapping[tuple[str, str], Rule]:
        """Gradient rules that replace the standard ones and emit this backend's kernels."""
        return {}

    @property
    def largest_packed(self) -> int:
        """Variables of at most this size share the nodes of Adam."""
        return 0

    def open(
        self,
        model: ir.Model,
        stores: Sequence[VariableStore] = (),
        updates: Mapping[str, str] | None = None,
        *,
        in_order: bool = False,
        keeps_memory: bool = True,
    ) -> Program:
        """Open the model as a program. It may get function bodies in place. The flags are `SessionSettings`."""
        model = self.lowered(model, {name for store in stores for name in store.current})
        attach_bodies(model, except_for=self.kernels, private=True)
        return Program(
            model, replace(self.settings, in_order=in_order, keeps_memory=keeps_memory), stores, updates
        )

    def allocate(self, state: State, blocks: Mapping[str, Sequence[str]] | None = None) -> VariableStore:
        """Buffers for the variables. Those listed under one name in `blocks` lie side by side."""
        return VariableStore(state.initial, state.in_place, blocks)

    def lowered(self, model: ir.Model, variables: Collection[str]) -> ir.Model:
        """A model with the same results that runs faster here. The `variables` change between runs."""
        return model

    def before_gradients(self, model: ir.Model, variables: Collection[str]) -> None:
        """Rewrite a forward pass, in place, so that its gradient is cheaper."""

    def after_gradients(
        self, op: Builder, forward: Collection[ir.Node], gradients: Iterable[ir.Value]
    ) -> None:
        """Rewrite a differentiated graph, in place, so that it needs less memory or time."""

    def schedule(self, graph: ir.Graph, urgent: Collection[ir.Node]) -> None:
        """Order the graph so that the urgent nodes run early, if that is faster on this backend."""

    def fuse_adam(self, op: Builder, state: State, update: AdamUpdate) -> bool:
        """Add the update as one kernel. False if there is none for it, and nothing was added."""
        return False
