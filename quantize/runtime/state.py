"""The variables of a graph that is being built, which a backend then allocates."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.values import Array, array_of, name_of


@dataclass
class State:
    """A graph's variables: what each starts from, and the output that holds its next value.

    Those that a kernel updates `in_place` have no such output. The kernels' `completion_flags` keep them in the graph.
    """

    initial: dict[str, Array] = field(default_factory=dict)
    updates: dict[str, str] = field(default_factory=dict)
    in_place: set[str] = field(default_factory=set)
    # For a vector that holds several variables end to end, their names and shapes.
    parts: dict[str, dict[str, tuple[int, ...]]] = field(default_factory=dict)
    completion_flags: list[ir.Value] = field(default_factory=list)

    def zeros(self, op: Builder, name: str, like: ir.Value | None = None) -> ir.Value:
        """Add a variable of zeros. It is a graph input, as an initializer would store a second copy of them."""
        shape = () if like is None or like.shape is None else like.shape.numpy()
        value = op.input(name, like=ir.val("", ir.DataType.FLOAT, shape))
        self.initial[name_of(value)] = np.broadcast_to(np.float32(0), shape)
        return value

    def update(self, op: Builder, variable: ir.Value, following: ir.Value) -> None:
        if variable.is_initializer():
            self.initial[name_of(variable)] = array_of(variable)
        self.updates[name_of(variable)] = name_of(op.output(f"{variable.name}/next", following))
