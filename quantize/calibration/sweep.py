"""Runs a graph on all samples, one segment at a time, so that later layers can be modified in between.

Only the tensors that a later segment reads are kept. Going through a whole model this way costs one
forward pass.
"""

import contextlib
import copy
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import onnx_ir as ir

from quantize.calibration.activation_store import ActivationStore, StoredTensor
from quantize.calibration.segments import Segment, SegmentRunner
from quantize.calibration.source import Source
from quantize.runtime.cpu.channels_last import first_order
from rewrites.errors import QuantizeError
from rewrites.topology import nodes_behind, reads
from rewrites.values import Array, input_of, is_op, name_of, rank_of

# A sweep keeps this much in memory. That of a language model keeps nothing, as its weights may barely fit.
_MEMORY_BYTES = 640 << 20


class Sweep:
    """With `channels_last`, the inputs of convolutions are stored as our kernels take them, and yielded as views."""

    def __init__(
        self,
        model: ir.Model,
        source: Source,
        store: ActivationStore,
        keeps_outputs: bool,
        channels_last: bool,
    ) -> None:
        self._store = store
        self._position = {node: index for index, node in enumerate(model.graph)}
        self._stored: dict[ir.Value, StoredTensor] = {}
        # These belong to the sweep that this one branched from.
        self._borrowed: set[StoredTensor] = set()
        self._image_ranks = _image_ranks(model.graph) if channels_last else {}
        self._runner = SegmentRunner(model, source.backend, self._image_ranks)
        # This maps each value to its readers that have yet to run. None is the caller, who may ask at any time.
        self._awaited: dict[ir.Value | None, set[ir.Node | None]] = {}
        for node in model.graph:
            for value in reads(node):
                self._awaited.setdefault(value, set()).add(node)
        for value in model.graph.outputs if keeps_outputs else ():
            self._awaited.setdefault(value, set()).add(None)
        inputs = fed_inputs(model, source)
        # A decoder's caches are many, and mostly made of nothing, so they come from the samples each time.
        tokens = source.samples.signature.tokens
        self._source, self._caches = source, {x for x in inputs if tokens and x.name in tokens.caches}
        inputs = [x for x in inputs if x not in self._caches]
        batches = ([batch.inputs[name_of(x)] for x in inputs] for batch in source.batches())
        self._batches = self._keep(inputs, batches)

    def arrays(self, value: ir.Value) -> Iterator[Array]:
        """Yield the value for each batch. Call in graph order, and only for values that a node has yet to read."""
        if value not in self._stored:
            self._advance_to(value)
        if (rank := self._image_ranks.get(value)) is None:
            return self._read(value)
        return (array.transpose(first_order(rank)) for array in self._read(value))

    def _read(self, value: ir.Value) -> Iterator[Array]:
        if value in self._caches:
            arrays = (batch.inputs[name_of(value)] for batch in self._source.batches())
            return itertools.islice(arrays, self._batches)
        return itertools.islice(self._stored[value], self._batches)

    def _keep(self, values: list[ir.Value], batches: Iterable[Iterable[Array]]) -> int:
        tensors, count = {value: self._store.new() for value in values}, 0
        for count, arrays in enumerate(batches, 1):  # noqa: B007 - the last count is the result
            for (value, tensor), array in zip(tensors.items(), arrays, strict=True):
                value.dtype = value.dtype or ir.DataType.from_numpy(array.dtype)
                self._store.append(tensor, array)
        self._stored |= tensors
        return count

    def _advance_to(self, target: ir.Value) -> None:
        nodes = sorted(nodes_behind([target], stop_at=self._stored), key=self._position.__getitem__)
        operands = dict.fromkeys(value for node in nodes for value in reads(node) if value is not None)
        inputs = [value for value in operands if value in self._stored or value in self._caches]
        # Only tensors can be stored, so a node that makes a sequence runs again in each segment that needs it.
        for node in filter(makes_tensors, nodes):
            for value in reads(node):
                self._awaited[value].discard(node)
        made = [value for node in nodes if makes_tensors(node) for value in node.outputs]
        # A Constant is not stored either, as the lowering must see its value.
        wanted = (
            v for v in made if v is target or (self._awaited.get(v) and not is_op(v.producer(), "Constant"))
        )
        outputs = [value for value in wanted if value not in self._stored]
        batch_bytes = sum(self._stored[x].largest_bytes for x in inputs if x in self._stored)
        run = self._runner.open(Segment(nodes, inputs, outputs), batch_bytes, self._store.copy)
        rows = zip(range(self._batches), *map(self._read, inputs), strict=True)
        self._keep(outputs, (run(row[1:]) for row in rows))
        for value in inputs:
            if value in self._stored and not self._awaited[value]:
                self._forget(value)

    def _forget(self, value: ir.Value) -> None:
        if (tensor := self._stored.pop(value)) not in self._borrowed:
            self._store.remove(tensor)

    @contextlib.contextmanager
    def branch(self, batches: int) -> Iterator[Self]:
        """Yield a sweep that goes on from here with the first batches. This one stays where it is."""
        other = copy.copy(self)
        other._stored, other._borrowed, other._batches = (
            dict(self._stored),
            set(self._stored.values()),
            batches,
        )
        other._awaited = {value: set(readers) for value, readers in self._awaited.items()}
        yield other
        for value in list(other._stored):
            other._forget(value)


def _image_ranks(graph: ir.Graph) -> dict[ir.Value, int]:
    """Return the rank of each computed tensor that a convolution reads."""
    pairs = ((input_of(node, 0), rank_of(input_of(node, 1))) for node in graph if is_op(node, "Conv"))
    return {x: rank for x, rank in pairs if rank and x.producer() is not None}


def fed_inputs(model: ir.Model, source: Source) -> list[ir.Value]:
    return [
        x for x in model.graph.inputs if x.name in source.samples.signature.names or not x.is_initializer()
    ]


@contextlib.contextmanager
def sweeping(
    model: ir.Model, source: Source, keeps_outputs: bool = False, channels_last: bool = False
) -> Iterator[Sweep]:
    memory = 0 if source.samples.signature.predicts_tokens else _MEMORY_BYTES
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Sweep(model, source, ActivationStore(Path(folder), memory), keeps_outputs, channels_last)
    except OSError as error:
        raise QuantizeError(
            f"cannot keep activations in '{tempfile.gettempdir()}' ({error.strerror or error}); "
            "point TMPDIR at a larger disk, or use fewer calibration samples"
        ) from error


def makes_tensors(node: ir.Node) -> bool:
    return all(value.type is None or isinstance(value.type, ir.TensorType) for value in node.outputs)
