"""The samples that a graph was calibrated on, so that later training validates on others.

Their checksums travel in the graph's `metadata_props`. They hold whatever file or order the samples come in.
"""

import zlib
from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir

from quantize.data import Samples
from quantize.graph.record import FITTED_SAMPLES_KEY


def _checksum(samples: Samples, index: int) -> str:
    checksum = 0
    for array in next(samples.batches([index], 1)).inputs.values():
        checksum = zlib.crc32(np.ascontiguousarray(array).tobytes(), checksum)
    return f"{checksum:08x}"


def remember_fitted(graph: ir.Graph, samples: Samples, indices: Iterable[int]) -> None:
    checksums = {_checksum(samples, index) for index in indices}
    earlier = graph.metadata_props.get(FITTED_SAMPLES_KEY, "").split()
    graph.metadata_props[FITTED_SAMPLES_KEY] = " ".join(sorted(checksums.union(earlier)))


def recall_fitted(graph: ir.Graph, samples: Samples) -> Callable[[int], bool]:
    """Return a test of whether the graph was calibrated on the sample with an index."""
    checksums = set(graph.metadata_props.get(FITTED_SAMPLES_KEY, "").split())
    return lambda index: bool(checksums) and _checksum(samples, index) in checksums
