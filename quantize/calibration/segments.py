"""Runs a part of a graph as a model of its own. Small parts that differ only in their weights share a session."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from quantize.runtime.backend import Backend
from quantize.runtime.cpu.channels_last import first_order, last_order
from rewrites.builder import DOMAIN, Builder
from rewrites.editing import replace_uses
from rewrites.layers import LINEAR_OPS
from rewrites.program import Copy, Program
from rewrites.topology import bodies_of, reads
from rewrites.values import Array, array_of, is_float, is_op, name_of

# With at most this many bytes of weights, and as many in a batch, opening a session takes longer than using it.
_SMALL_BYTES = 1 << 18
_MOST_SHARED = 8
_TAKE_WEIGHTS = (*LINEAR_OPS, "Abs", "Add", "Div", "Mul", "Sub", "LayerNormalization")


@dataclass(frozen=True)
class Segment:
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    outputs: list[ir.Value]

    @functools.cached_property
    def initializers(self) -> list[ir.Value]:
        operands = dict.fromkeys(value for node in self.nodes for value in reads(node) if value is not None)
        return [value for value in operands if value.is_initializer() and value not in self.inputs]

    def copy_from(self, model: ir.Model) -> ir.Model:
        view = ir.GraphView(
            self.inputs,
            self.outputs,
            nodes=self.nodes,
            initializers=self.initializers,
            opset_imports=dict(model.opset_imports),
            name="segment",
        )
        return ir.Model(view.clone(), ir_version=model.ir_version)


class SegmentRunner:
    """The tensors that have a rank in `image_ranks` go in and come out with their channels last."""

    def __init__(self, model: ir.Model, backend: Backend, image_ranks: Mapping[ir.Value, int]) -> None:
        self._model, self._backend, self._image_ranks = model, backend, image_ranks
        self._shared: dict[Hashable, tuple[Program, list[str]]] = {}

    def open(
        self, segment: Segment, batch_bytes: int, copy: Copy
    ) -> Callable[[Sequence[Array]], list[Array]]:
        """Return a function from the segment's inputs to its outputs, with the weights as they are now."""
        weight_bytes = sum(array_of(value).nbytes for value in segment.initializers)
        if max(weight_bytes, batch_bytes) > _SMALL_BYTES or any(map(bodies_of, segment.nodes)):
            fed, (program, names) = [], self._open(segment)
        else:
            fed = list(filter(_is_weight, segment.initializers))
            segment = Segment(segment.nodes, [*segment.inputs, *fed], segment.outputs)
            key = self._structure_of(segment)
            # The one that was used last moves to the end.
            opened = self._shared.pop(key) if key in self._shared else self._open(segment)
            program, names = self._shared[key] = opened
            if len(self._shared) > _MOST_SHARED:
                del self._shared[next(iter(self._shared))]
        weights = list(map(array_of, fed))
        return lambda inputs: list(
            program.run(dict(zip(names, (*inputs, *weights), strict=True)), copy).values()
        )

    def _open(self, segment: Segment) -> tuple[Program, list[str]]:
        model = segment.copy_from(self._model)
        graph, op = model.graph, Builder(model.graph, "layout")
        for x, original in zip(graph.inputs, segment.inputs, strict=True):
            x.const_value = None
            if (rank := self._image_ranks.get(original)) is not None:
                uses, dims = tuple(x.uses()), x.shape or [None] * rank
                x.shape = ir.Shape([dims[axis] for axis in last_order(rank)])
                replace_uses(uses, op.Transpose(x, perm=first_order(rank)))
        for index, original in enumerate(segment.outputs):
            if (rank := self._image_ranks.get(original)) is not None:
                graph.outputs[index] = op.Transpose(graph.outputs[index], perm=last_order(rank))
        graph.sort()
        return self._backend.open(model), list(map(name_of, graph.inputs))

    def _structure_of(self, segment: Segment) -> Hashable:
        """Return all that a session for the segment depends on. That is no name, and no value of an input."""
        values = [
            *segment.inputs,
            *segment.initializers,
            *(y for node in segment.nodes for y in node.outputs),
        ]
        numbers: dict[ir.Value | None, int] = {value: number for number, value in enumerate(values)}
        wiring = [
            (node.op_identifier(), len(node.outputs), *map(numbers.get, node.inputs))
            for node in segment.nodes
        ]
        return (
            tuple((value.dtype, str(value.shape), self._image_ranks.get(value)) for value in values),
            tuple(array_of(value).tobytes() for value in segment.initializers),
            tuple(wiring),
            tuple(tuple(map(_attribute_key, node.attributes.values())) for node in segment.nodes),
            (len(segment.inputs), *map(numbers.get, segment.outputs)),
        )


def _is_weight(initializer: ir.Value) -> bool:
    """Whether it may be fed. Other operators, such as Resize, need some of their operands as constants."""
    readers = initializer.consumers()
    return is_float(initializer) and all(
        node.domain == DOMAIN or is_op(node, *_TAKE_WEIGHTS) for node in readers
    )


def _attribute_key(attribute: ir.Attr) -> Hashable:
    if attribute.type == ir.AttributeType.TENSOR:
        array = attribute.value.numpy()
        return attribute.name, array.dtype, array.shape, array.tobytes()
    return attribute.name, repr(attribute.value)
