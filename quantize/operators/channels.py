"""How a range lines up with a tensor, in standard operators that serve any rank, known or not."""

from dataclasses import dataclass
from typing import Self

import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.errors import QuantizeError
from rewrites.guards import require_shape
from rewrites.values import attribute, rank_of

_PAST_THE_END = 2**31


@dataclass(frozen=True)
class Channels:
    """A range of x is a scalar if `axis` is None, and else a vector along that axis."""

    x: ir.Value
    axis: int | None

    @classmethod
    def of(cls, node: ir.Node, x: ir.Value) -> Self:
        return cls(x, attribute(node, "axis") if attribute(node, "per_channel") else None)

    def __post_init__(self) -> None:
        rank = rank_of(self.x)
        if self.axis is not None and rank is not None and not -rank <= self.axis < rank:
            raise QuantizeError(f"the input has {rank} axes, so no axis {self.axis}; quantize it per tensor")

    def broadcast(self, op: Builder, per_channel: ir.Value) -> ir.Value:
        """Reshape a range so that it broadcasts against x."""
        if self.axis is None:
            return per_channel
        rank = -self.axis if self.axis < 0 else rank_of(self.x)
        if rank is not None:
            return op.along_axis(per_channel, self.axis, rank)
        later_axes = op.Shape(op.Slice(op.Shape(self.x), [self.axis + 1], [_PAST_THE_END]))
        return op.Reshape(per_channel, op.Concat([-1], op.Expand(op.constant(1), later_axes), axis=0))

    def gather(self, op: Builder, reduction: str, elements: ir.Value) -> ir.Value:
        """Reduce a tensor shaped like x to one number per channel."""
        if self.axis is None:
            return op.reduce(reduction, elements)
        rows = op.Flatten(op.Unsqueeze(elements, [-1]), axis=self.axis if self.axis < 0 else self.axis + 1)
        count = self.range_shape(op)
        # Reshape cannot infer its -1 if the other size is 0.
        table = op.Reshape(op.reduce(reduction, rows, [1]), op.Concat([-1], op.Max(count, 1), axis=0))
        return op.Slice(op.reduce(reduction, table, [0]), [0], count)

    def range_shape(self, op: Builder) -> ir.Value:
        return op.constant([]) if self.axis is None else op.Gather(op.Shape(self.x), [self.axis])

    def checked(self, op: Builder, variable: ir.Value) -> ir.Value:
        """Return the variable, with a check that fails the run unless it is shaped as a range of x."""
        return require_shape(op, variable, self.range_shape(op), "the range")
