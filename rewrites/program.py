"""Runs a graph on onnxruntime, with variables that stay in place from one run to the next."""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from rewrites.errors import QuantizeError, one_line
from rewrites.processes import after_fork, default_threads, new_session
from rewrites.skeleton import large_initializers, skeleton_of
from rewrites.values import Array, attribute, input_of, is_op, name_of

_FATAL_ONLY = 4
_CACHE_LINE = 64

Provider = str | tuple[str, dict[str, Any]]
# It copies an array out of onnxruntime's memory.
Copy = Callable[[Array], Array]
CPU_PROVIDERS = ("CPUExecutionProvider",)


class RunError(QuantizeError):
    """onnxruntime refused a model, or a node failed on its inputs."""


@contextlib.contextmanager
def explained(failure: str) -> Iterator[None]:
    """Report what onnxruntime raises, whose classes have no common base, as a `RunError`."""
    try:
        yield
    except Exception as error:
        raise RunError(f"{failure}: {one_line(error)}") from error


class Device(Protocol):
    """A device with memory of its own."""

    @property
    def provider(self) -> str: ...

    def attach(self, options: ort.SessionOptions) -> Sequence[Provider] | None:
        """Return the providers for a session, or else add them to its options."""

    def allocate(self, like: Array) -> ort.OrtValue: ...

    def upload(self, array: Array, buffer: ort.OrtValue) -> None: ...

    def download(self, buffer: ort.OrtValue, array: Array) -> None: ...


@dataclass(frozen=True)
class SessionSettings:
    """How onnxruntime is set up. `threads` of 0 means one per core that the process may use.

    `in_order` runs nodes in the order of the graph, which then decides how long each tensor lives.
    `wide_sums` keeps the integer kernels of x86 without VNNI from saturating, which slows them.
    `keeps_memory` holds on to a run's memory for the next one, which is faster.
    """

    library: Path | None = None
    threads: int = 0
    providers: Sequence[Provider] = CPU_PROVIDERS
    optimize: bool = True
    in_order: bool = False
    wide_sums: bool = False
    keeps_memory: bool = True
    # It takes the place of `providers`.
    device: Device | None = None

    def options(self) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = self.threads or default_threads()
        # A memory pattern allocates a second block beside the first run's memory, which doubles the peak.
        options.enable_mem_pattern = False
        options.enable_cpu_mem_arena = self.keeps_memory
        # Several sessions take turns on the same cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not self.optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self.in_order:
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
            # Otherwise a dead tensor keeps its memory for the next one of its shape, however far off.
            options.enable_mem_reuse = False
        if self.wide_sums:
            options.add_session_config_entry("session.x64quantprecision", "1")
            # That setting covers stored weights alone. Without fusion, a product of two activations stays float.
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        if self.library is not None:
            options.register_custom_ops_library(str(self.library))
        return options


class VariableStore:
    """Variables in two sets of buffers: a run reads one set and writes the other, then they swap.

    onnxruntime corrupts results silently if an output shares its buffer with an input. Variables that a kernel
    updates `in_place` are no outputs, and have one buffer. The float32 variables that are listed under one name
    in `blocks` lie side by side, with zeros in any gaps.
    """

    def __init__(
        self,
        initial: Mapping[str, Array],
        in_place: Collection[str] = (),
        blocks: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self.sides: list[dict[str, Array]] = [{}, {}]
        self._blocks: list[dict[str, Array]] = [{}, {}]
        for side, its_blocks in zip(self.sides, self._blocks, strict=True):
            joined: dict[str, Array] = {}
            for block, names in (blocks or {}).items():
                its_blocks[block], views = _side_by_side([initial[name] for name in names])
                joined.update(zip(names, views, strict=True))
            for name, array in initial.items():
                ready = self.sides[0].get(name) if name in in_place else joined.get(name)
                side[name] = _aligned_copy(array) if ready is None else ready
        self.side = 0

    def block(self, name: str) -> Array:
        """The current values of a block's variables, as one vector that shares their memory."""
        return self._blocks[self.side][name]

    @property
    def current(self) -> Mapping[str, Array]:
        return self.sides[self.side]

    def set(self, name: str, array: Array) -> None:
        for side in self.sides:
            side[name][...] = array

    def buffer(self, name: str, following: bool = False) -> ort.OrtValue:
        """What a run reads the variable from, or writes its `following` value to."""
        return to_ort(self.sides[self.side ^ following][name])

    def before_run(self) -> None:
        """Bring the buffers up to date."""

    def swap(self) -> None:
        self.side ^= 1


class Program:
    """A session whose initializers or inputs are fed from the variable stores that hold their names.

    `updates` maps variables of the first store to the outputs that hold their next values. A run that fails
    changes none of them. Runs from several threads take turns, and hold the `lock` meanwhile.
    """

    def __init__(
        self,
        model: ir.Model,
        settings: SessionSettings,
        stores: Sequence[VariableStore] = (),
        updates: Mapping[str, str] | None = None,
    ) -> None:
        self._stores, self._updates = stores, updates or {}
        variables = {name for store in stores for name in store.current}
        large = large_initializers(model.graph)
        # Fed like inputs, large weights are neither serialized nor copied.
        weights = {name: tensor.numpy() for name, tensor in large.items() if name not in variables}
        proto = _with_inputs(skeleton_of(model), variables)
        self._input_names = {info.name for info in proto.graph.input}
        written = set(self._updates.values())
        self._outputs = [
            name for name in dict.fromkeys(map(name_of, model.graph.outputs)) if name not in written
        ]
        options = settings.options()
        # Left on, this would fuse the Q/DQ pairs of a simulation into kernels that round differently.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        device = settings.device
        with explained("onnxruntime cannot load the model"):
            self._open = functools.partial(
                new_session,
                proto.SerializeToString(),
                options,
                list(settings.providers) if device is None else device.attach(options),
                disabled_optimizers=_harmful_optimizers(model),
                enable_fallback=device is None,
            )
            self._session: ort.InferenceSession | None = self._open()
            if device is not None and device.provider not in self._session.get_providers():
                raise RuntimeError(f"{device.provider} did not start")
            self._weights = {name: _placed(array, device) for name, array in weights.items()}
        self._quiet = ort.RunOptions()
        self._quiet.log_severity_level = _FATAL_ONLY
        # Without this entry, which is the default, onnxruntime raises and catches an exception in each run.
        self._quiet.add_run_config_entry("gpu_graph_id", "0")
        self._bindings: dict[tuple[int, ...], ort.IOBinding] = {}
        self.lock = threading.RLock()
        _programs.add(self)

    def run(self, feeds: Mapping[str, Array], copy: Copy = np.array) -> dict[str, Array]:
        """The outputs that update no variable, as `copy` makes them. Every call must feed the same names."""
        with self.lock, explained("onnxruntime cannot run the model"):
            if self._session is None:
                self._session, self._bindings = self._open(), {}
            for store in self._stores:
                store.before_run()
            sides = tuple(store.side for store in self._stores)
            if sides not in self._bindings:
                self._bindings[sides] = self._bind_state(self._session)
            binding = self._bindings[sides]
            held = {name: to_ort(array) for name, array in feeds.items() if name in self._input_names}
            for name, value in held.items():
                binding.bind_ortvalue_input(name, value)
            # Otherwise the last run's buffers would be reused, whatever their shapes.
            for name in self._outputs:
                binding.bind_output(name)
            self._session.run_with_iobinding(binding, self._quiet)
            results = binding.get_outputs_as_ortvaluevector()
            outputs = {name: to_numpy(ort.OrtValue(results[i]), copy) for i, name in enumerate(self._outputs)}
            if self._updates:
                self._stores[0].swap()
        return outputs

    def _bind_state(self, session: ort.InferenceSession) -> ort.IOBinding:
        binding = session.io_binding()
        for name in self._weights.keys() & self._input_names:
            binding.bind_ortvalue_input(name, self._weights[name])
        for store in self._stores:
            for name in self._input_names.intersection(store.current):
                binding.bind_ortvalue_input(name, store.buffer(name))
        for name in self._outputs:
            binding.bind_output(name)
        for variable, output in self._updates.items():
            binding.bind_ortvalue_output(output, self._stores[0].buffer(variable, following=True))
        return binding


def _placed(array: Array, device: Device | None) -> ort.OrtValue:
    if device is None or array.dtype != np.float32:
        return to_ort(array)
    device.upload(array, buffer := device.allocate(array))
    return buffer


def _leave_the_parents_sessions() -> None:
    """A forked child has neither the threads of these sessions nor any thread that held a lock."""
    for program in _programs:
        program._session, program.lock = None, threading.RLock()


_programs: weakref.WeakSet[Program] = weakref.WeakSet()
after_fork(_leave_the_parents_sessions)


def _harmful_optimizers(model: ir.Model) -> list[str]:
    if any(map(_suffers_from_moved_transposes, model.graph.all_nodes())):
        return ["TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider"]
    return []


def _suffers_from_moved_transposes(node: ir.Node) -> bool:
    if is_op(node, "Resize"):
        # These fail once a Transpose has passed them. A default session escapes that where it folds the
        # Resize first, which it cannot with weights that are fed.
        return attribute(node, "mode") == "cubic" or bool(attribute(node, "axes"))
    # Its result would be quantized once more, which keeps the Transpose from being fused into a product.
    return is_op(node, "Transpose") and is_op(input_of(node, 0).producer(), "DequantizeLinear")


def _aligned_copy(array: Array) -> Array:
    """A copy that starts on a cache line. A vector that straddles two takes twice as long to load or store."""
    array = np.asarray(array)
    if array.nbytes <= _CACHE_LINE or array.dtype.hasobject:
        return np.array(array, order="C")
    raw = np.empty(array.nbytes + _CACHE_LINE, np.uint8)
    copy = raw[-raw.ctypes.data % _CACHE_LINE :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _side_by_side(arrays: Sequence[Array]) -> tuple[Array, list[Array]]:
    """A vector with copies of the arrays, and a view of each. The large ones start on a cache line."""
    starts, end, line = [], 0, _CACHE_LINE // 4
    for array in arrays:
        starts.append(end + (-end % line if array.size > line else 0))
        end = starts[-1] + array.size
    vector = _aligned_copy(np.broadcast_to(np.float32(0), end))
    views = [vector[at : at + x.size].reshape(x.shape) for at, x in zip(starts, arrays, strict=True)]
    for view, array in zip(views, arrays, strict=True):
        view[...] = array
    return vector, views


def _with_inputs(proto: onnx.ModelProto, variables: set[str]) -> onnx.ModelProto:
    graph = proto.graph
    listed = {info.name for info in graph.input}
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        if tensor.name in variables:
            if tensor.name not in listed:
                graph.input.append(
                    onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                )
            del graph.initializer[index]
    return proto


def to_ort(array: Array) -> ort.OrtValue:
    """A view of the array where that is contiguous."""
    array = np.require(array, requirements="C")
    dtype = ir.DataType.from_numpy(array.dtype)
    if dtype == ir.DataType.BFLOAT16:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), int(dtype))
    return ort.OrtValue.ortvalue_from_numpy(array)


def to_numpy(value: ort.OrtValue, copy: Copy = np.array) -> Array:
    if value.element_type() != ir.DataType.BFLOAT16:
        return copy(value.numpy())
    array = np.empty(value.shape(), ir.DataType.BFLOAT16.numpy())
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
