"""Lets small variables share the optimizer's nodes, as one vector. On a GPU each node is the start of a kernel."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from quantize.runtime.state import State
from rewrites.builder import Builder
from rewrites.values import Array, array_of, name_of


class Pack:
    def __init__(self, op: Builder, variables: Sequence[ir.Value]) -> None:
        self._op, self.variables = op, variables
        self._shapes = [array_of(variable).shape for variable in variables]

    def joined(self, values: Sequence[ir.Value]) -> ir.Value:
        """One vector of tensors that are shaped as the variables are."""
        if len(values) == 1:
            return values[0]
        pairs = zip(values, self._shapes, strict=True)
        return self._op.Concat(
            *(x if len(shape) == 1 else self._op.Reshape(x, [-1]) for x, shape in pairs), axis=0
        )

    def joined_arrays(self, arrays: Sequence[Array]) -> Array:
        """The same for arrays, which may need broadcasting."""
        if len(arrays) == 1:
            return arrays[0]
        return np.concatenate(
            [np.broadcast_to(x, shape).ravel() for x, shape in zip(arrays, self._shapes, strict=True)]
        )

    def parts(self, vector: ir.Value) -> list[ir.Value]:
        """Undo `joined`. A Gather both cuts and shapes."""
        if len(self._shapes) == 1:
            return [vector]
        places = np.arange(sum(map(math.prod, self._shapes)), dtype=np.int32)
        return [self._op.Gather(vector, each) for each in unpacked(places, self._shapes)]

    def zeros(self, state: State, kind: str) -> ir.Value:
        """Add a state of the optimizer. A checkpoint has a part of it for each variable, whatever the device."""
        names = [f"optimizer/{variable.name}/{kind}" for variable in self.variables]
        if len(names) == 1:
            return state.zeros(self._op, names[0], like=self.variables[0])
        like = ir.val("", ir.DataType.FLOAT, [sum(map(math.prod, self._shapes))])
        vector = state.zeros(self._op, f"optimizer/packed/{kind}", like)
        state.parts[name_of(vector)] = dict(zip(names, self._shapes, strict=True))
        return vector


def unpacked(vector: Array, shapes: Collection[tuple[int, ...]]) -> list[Array]:
    """Views of the tensors that lie end to end in a vector."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    return [part.reshape(shape) for part, shape in zip(np.split(vector, ends[:-1]), shapes, strict=True)]
