"""Variables that stay on a device, and come to the host only when they are read there."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from rewrites.program import Copy, Device, Program, SessionSettings, VariableStore, explained
from rewrites.values import Array


class DeviceStore(VariableStore):
    """The device has the two sets of buffers. The host has one, which is copied from and to as late as possible."""

    def __init__(
        self, device: Device, initial: Mapping[str, Array], blocks: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        self._device, self._members = device, blocks or {}
        # A variable that is `in_place` would get memory of its own, outside its block.
        super().__init__(initial, set(initial).difference(*self._members.values()), blocks)
        self._host = self.sides[0]
        del self.sides[1], self._blocks[1]
        with explained("the device has no room for the variables"):
            self._buffers = [{name: device.allocate(x) for name, x in self._host.items()} for _ in range(2)]
        # The variables whose latest values are only on the host, and those whose are only on the device.
        self._changed, self._stale = set(self._host), set[str]()

    def read(self, name: str) -> Array:
        if name in self._stale:
            self._device.download(self._buffers[self.side][name], self._host[name])
            self._stale.remove(name)
        return self._host[name]

    @property
    def current(self) -> Mapping[str, Array]:
        return _Downloads(self, self._host)

    def block(self, name: str) -> Array:
        for member in self._members[name]:
            self.read(member)
        # The caller may write into it.
        self._changed.update(self._members[name])
        return self._blocks[0][name]

    def set(self, name: str, array: Array) -> None:
        self._host[name][...] = array
        self._stale.discard(name)
        self._changed.add(name)

    def buffer(self, name: str, following: bool = False) -> ort.OrtValue:
        return self._buffers[self.side ^ following][name]

    def before_run(self) -> None:
        for name in self._changed:
            self._device.upload(self._host[name], self.buffer(name))
        self._changed.clear()

    def swap(self) -> None:
        super().swap()
        self._stale.update(self._host)


class _Downloads(Mapping[str, Array]):
    def __init__(self, store: DeviceStore, names: Mapping[str, Array]) -> None:
        self._store, self._names = store, names

    def __getitem__(self, name: str) -> Array:
        return self._store.read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class DeviceProgram(Program):
    """A program with variables on a device, some of which may be read by nodes on the CPU.

    onnxruntime copies such a variable to the host when it is bound, and a binding that is kept would hold on to
    that first value. So it is fed anew for each run.
    """

    def __init__(
        self,
        model: ir.Model,
        settings: SessionSettings,
        stores: Sequence[VariableStore] = (),
        updates: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(model, settings, stores, updates)
        assert self._session is not None
        places = zip(self._session.get_inputs(), self._session.get_input_memory_infos(), strict=True)
        on_host = {x.name for x, memory in places if memory.name == "Cpu"}
        self._fed_from = {
            name: store
            for store in stores
            for name in on_host.intersection(store.current)
            if store.buffer(name).device_name() != "cpu"
        }

    def run(self, feeds: Mapping[str, Array], copy: Copy = np.array) -> dict[str, Array]:
        with self.lock:
            with explained("the device cannot be read"):
                variables = {name: store.current[name] for name, store in self._fed_from.items()}
            return super().run({**feeds, **variables}, copy)
