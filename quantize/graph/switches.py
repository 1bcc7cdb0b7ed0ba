"""Quantizers that can be switched on and off between runs, so that one session serves a whole ablation."""

from collections.abc import Callable, Collection

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.values import Array, name_of


class Switches:
    """Adds one boolean input to the graph, with an element for each switch."""

    def __init__(self, op: Builder, count: int) -> None:
        self._op, self._count = op, count
        self._input = op.input("switches", like=ir.val("", ir.DataType.BOOL, [count]))

    def choose(self, number: int, exact: ir.Value, rounded: Callable[[Builder], ir.Value]) -> ir.Value:
        """Select the result of `rounded` while that switch is on, and else `exact`. Only the chosen branch runs."""
        op = self._op
        on, off = op.body("rounded"), op.body("exact")
        on.output("y", rounded(on))
        off.output("y", exact)
        return op.If(op.Gather(self._input, number), then_branch=on.graph, else_branch=off.graph)

    def feed(self, on: Collection[int]) -> dict[str, Array]:
        """The feed that turns these switches on and all others off."""
        return {name_of(self._input): np.isin(np.arange(self._count), list(on))}
