"""A stand-in for a GPU."""

from dataclasses import dataclass

import numpy as np

from rewrites.program import to_ort


@dataclass(frozen=True)
class HostMemory:
    """A device whose buffers are apart from the store's arrays, and whose kernels are the CPU's standard ones."""

    provider = "CPUExecutionProvider"

    def attach(self, options):
        return [self.provider]

    def allocate(self, like):
        return to_ort(np.zeros_like(like))

    def upload(self, array, buffer):
        buffer.update_inplace(array)

    def download(self, buffer, array):
        array[...] = buffer.numpy()
