import numpy as np

from rewrites.device_store import DeviceStore
from tests.quantize.runtime.gpu.host_memory import HostMemory


def test_a_block_shows_what_a_run_wrote_and_the_next_run_sees_what_is_written_into_it():
    initial = {"a": np.zeros(2, "f"), "other": np.zeros(1, "f"), "b": np.zeros((), "f")}
    store = DeviceStore(HostMemory(), initial, {"both": ["a", "b"]})
    store.before_run()
    for name, value in {"a": [1, 2], "other": [9], "b": 3}.items():
        store.buffer(name, following=True).update_inplace(np.array(value, "f"))
    store.swap()
    assert store.block("both").tolist() == [1, 2, 3]

    store.block("both")[...] *= 10
    store.before_run()
    assert [store.buffer(name).numpy().tolist() for name in initial] == [[10, 20], [9], 30]
