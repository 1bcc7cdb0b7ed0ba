"""Runs a graph and carries its variables from one run to the next."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import NoReturn

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from quantize.graph.files import load, open_model
from quantize.graph.record import GLOBAL_VARIABLES, Record
from quantize.runtime.backend import Backend
from quantize.runtime.cpu.backend import CpuBackend
from quantize.runtime.state import State
from rewrites.errors import QuantizeError, suggest
from rewrites.loading import ModelSource
from rewrites.program import CPU_PROVIDERS, Program, Provider, VariableStore
from rewrites.values import Array, array_of, assign, name_of, required_inputs


class _Variables(MutableMapping[str, Array]):
    def __init__(self, store: VariableStore, program: Program) -> None:
        self._store, self._program = store, program

    def __getitem__(self, name: str) -> Array:
        with self._program.lock:
            return self._store.current[name].copy()

    def __setitem__(self, name: str, value: npt.ArrayLike) -> None:
        if name not in self._store.current:
            raise QuantizeError(f"there is no variable '{name}'; {suggest(name, self)}")
        array, shape = np.asarray(value), self._store.current[name].shape
        if array.shape not in (shape, ()):
            raise QuantizeError(f"the variable '{name}' has the shape {list(shape)}, not {list(array.shape)}")
        with self._program.lock:
            self._store.set(name, array)

    def __delitem__(self, name: str) -> NoReturn:
        raise TypeError("variables cannot be removed")

    def __iter__(self) -> Iterator[str]:
        return iter(self._store.current)

    def __len__(self) -> int:
        return len(self._store.current)

    def __repr__(self) -> str:
        return repr(self._store.current)


class Session:
    """An onnxruntime session on a copy of the model, whose state carries over from run to run.

    Threads may share it: their runs take turns.

    Args:
        model: A path, an `onnx.ModelProto` or an `onnx_ir.Model`.
        native: Whether our operators run as compiled kernels, or else as their function bodies.
        providers: onnxruntime's execution providers. The default is the CPU.
        threads: How many threads one operator may use; 0 is one per core.

    Attributes:
        variables: The current state by name. Reading gives a copy; assigning sets a variable.
    """

    def __init__(
        self,
        model: ModelSource,
        native: bool = True,
        providers: Sequence[Provider] | None = None,
        *,
        threads: int = 0,
    ) -> None:
        self._model = open_model(model)
        graph = self._model.graph
        record = Record.of(graph)
        names = record.collection(GLOBAL_VARIABLES)
        initial = {name: array_of(graph.initializers[name]) for name in names if name in graph.initializers}
        backend = (CpuBackend if native else Backend)(threads, providers or CPU_PROVIDERS)
        store = backend.allocate(State(initial))
        self._program = backend.open(self._model, [store], record.updates)
        self._inputs = {name_of(value): value for value in graph.inputs if value.name not in store.current}
        self._required = [name_of(value) for value in required_inputs(graph)]
        self.variables: MutableMapping[str, Array] = _Variables(store, self._program)

    def run(self, feeds: Mapping[str, npt.ArrayLike]) -> dict[str, Array]:
        """The model's outputs by name. A run that fails leaves the variables as they were."""
        for name in feeds:
            if name not in self._inputs:
                raise QuantizeError(f"the model has no input '{name}'; {suggest(name, self._required)}")
        for name in self._required:
            if name not in feeds:
                raise QuantizeError(f"the input '{name}' is missing; feed all of {self._required}")
        return self._program.run(
            {
                name: _as_input(feeds[name], value) if name in feeds else array_of(value)
                for name, value in self._inputs.items()
            }
        )

    def to_model(self) -> ir.Model:
        """A copy of the model that holds the current variables."""
        model = load(self._model)
        with self._program.lock:
            state = dict(self.variables)
        for name, array in state.items():
            assign(model.graph.initializers[name], array)
        return model


def _as_input(given: npt.ArrayLike, value: ir.Value) -> Array:
    array = np.asarray(given)
    if value.dtype is None or array.dtype == value.dtype.numpy():
        return array
    if not np.can_cast(array.dtype, value.dtype.numpy(), "same_kind"):
        raise QuantizeError(f"the input '{value.name}' takes {value.dtype.numpy()}, not {array.dtype}")
    return array.astype(value.dtype.numpy())
