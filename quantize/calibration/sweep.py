"""Runs a graph on all samples, one segment at a time, so that later layers can be modified in between.

Only the tensors that a later segment reads are kept, on disk. Going through a whole model this way costs one
forward pass.
"""

import contextlib
import copy
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np
import onnx_ir as ir

from quantize.calibration.source import Source
from quantize.data.conversion import stored_type
from rewrites.errors import QuantizeError
from rewrites.topology import nodes_behind, reads
from rewrites.values import Array, name_of


class Sweep:
    def __init__(self, model: ir.Model, source: Source, folder: Path, keeps_outputs: bool) -> None:
        self._model, self._backend = model, source.backend
        self._paths = (folder / f"{number}.npy" for number in itertools.count())
        self._position = {node: index for index, node in enumerate(model.graph)}
        self._stored: dict[ir.Value, Path] = {}
        # These files belong to the sweep that this one branched from.
        self._borrowed: set[Path] = set()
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
        self._batches = self._store(inputs, (batch.inputs for batch in source.batches()))

    def arrays(self, value: ir.Value) -> Iterator[Array]:
        """Yield the value for each batch. Call in graph order, and only for values that a node has yet to read."""
        if value not in self._stored:
            self._advance_to(value)
        return self._read(value)

    def _read(self, value: ir.Value) -> Iterator[Array]:
        if value in self._caches:
            batches = itertools.islice(self._source.batches(), self._batches)
            yield from (batch.inputs[name_of(value)] for batch in batches)
            return
        with self._stored[value].open("rb") as file:
            for _ in range(self._batches):
                array = np.load(file)
                yield array.view(stored_type(array.dtype))

    def _store(self, values: list[ir.Value], batches: Iterable[dict[str, Array]]) -> int:
        paths, count = {value: next(self._paths) for value in values}, 0
        with contextlib.ExitStack() as stack:
            files = {value: stack.enter_context(path.open("wb")) for value, path in paths.items()}
            for count, arrays in enumerate(batches, 1):  # noqa: B007 - the last count is the result
                for value, file in files.items():
                    array = arrays[name_of(value)]
                    value.dtype = value.dtype or ir.DataType.from_numpy(array.dtype)
                    np.save(file, array)
        self._stored |= paths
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
        outputs = [v for v in made if v not in self._stored and (v is target or self._awaited.get(v))]
        program = self._backend.open(segment_model(self._model, nodes, inputs, outputs))
        names, rows = (
            list(map(name_of, inputs)),
            zip(range(self._batches), *map(self._read, inputs), strict=True),
        )
        self._store(outputs, (program.run(dict(zip(names, row[1:], strict=True))) for row in rows))
        for value in inputs:
            if value in self._stored and not self._awaited[value]:
                self._forget(value)

    def _forget(self, value: ir.Value) -> None:
        if (path := self._stored.pop(value)) not in self._borrowed:
            path.unlink()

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


def fed_inputs(model: ir.Model, source: Source) -> list[ir.Value]:
    return [
        x for x in model.graph.inputs if x.name in source.samples.signature.names or not x.is_initializer()
    ]


def segment_model(
    model: ir.Model, nodes: list[ir.Node], inputs: list[ir.Value], outputs: list[ir.Value]
) -> ir.Model:
    """Return a copy of these nodes as a model, with the initializers that they read."""
    operands = dict.fromkeys(value for node in nodes for value in reads(node) if value is not None)
    weights = [value for value in operands if value.is_initializer() and value not in inputs]
    imports = dict(model.opset_imports)
    view = ir.GraphView(
        inputs, outputs, nodes=nodes, initializers=weights, opset_imports=imports, name="segment"
    )
    return ir.Model(view.clone(), ir_version=model.ir_version)


@contextlib.contextmanager
def sweeping(model: ir.Model, source: Source, keeps_outputs: bool = False) -> Iterator[Sweep]:
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Sweep(model, source, Path(folder), keeps_outputs)
    except OSError as error:
        raise QuantizeError(
            f"cannot keep activations in '{tempfile.gettempdir()}' ({error.strerror or error}); "
            "point TMPDIR at a larger disk, or use fewer calibration samples"
        ) from error


def makes_tensors(node: ir.Node) -> bool:
    return all(value.type is None or isinstance(value.type, ir.TensorType) for value in node.outputs)
