"""What a run's result depends on, in a form that can be stored and compared."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any

import numpy as np
import onnx_ir as ir

from quantize.data import Batch, Samples
from quantize.pipeline.checkpoints.container import bytes_of
from rewrites.builder import DOMAIN
from rewrites.values import Array

# A fingerprint holds digests under the keys in DIGESTED, and each non-default setting under its own name.
Fingerprint = dict[str, Any]
DIGESTED = ("model", "data", "validation data", "teacher", "loss graph")

_DIGITS = 32
_BATCH_SIZE = 64


def model_digest(model: ir.Model) -> str:
    """Hash the nodes and the weights, however they are stored and wherever the file lies."""
    digest = hashlib.sha256(_text(model.opset_imports.get(""), sorted(model.graph.metadata_props.items())))
    functions = [function.graph for function in model.functions.values() if function.domain != DOMAIN]
    for graph in (model.graph, *functions):
        for piece in _graph_pieces(graph):
            digest.update(piece)
    return digest.hexdigest()[:_DIGITS]


def _graph_pieces(graph: ir.Graph) -> Iterator[bytes | memoryview]:
    for value in (*graph.inputs, *graph.outputs):
        sizes = [size if isinstance(size, int) else size.value for size in value.shape or ()]
        yield _text(value.name, value.dtype, sizes)
    for name, value in sorted(graph.initializers.items()):
        if value.const_value is not None:
            yield from _array_pieces(name, value.const_value.numpy())
    for node in graph:
        yield _text(node.domain, node.op_type, [v.name if v else "" for v in (*node.inputs, *node.outputs)])
        for name, each in sorted(node.attributes.items()):
            if each.is_ref():
                yield _text(name, each.ref_attr_name)
            elif each.type == ir.AttributeType.GRAPH:
                yield from _graph_pieces(each.as_graph())
            elif each.type == ir.AttributeType.TENSOR:
                yield from _array_pieces(name, each.as_tensor().numpy())
            else:
                yield ir.serde.serialize_attribute(each).SerializeToString()


def _array_pieces(name: str, array: Array) -> Iterator[bytes | memoryview]:
    yield _text(name, array.dtype.name, array.shape)
    yield repr(array.tolist()).encode() if array.dtype.hasobject else bytes_of(array)


def _text(*parts: object) -> bytes:
    return json.dumps(parts).encode()


def data_digest(samples: Samples, most_bytes: int, loss: str | None) -> str:
    """Hash all samples, or evenly spaced ones if they exceed `most_bytes`, as decoding images is slow."""
    # Guessed labels change a run only if its loss asks for them.
    with_labels = samples.guessed_key is None or loss in ("both", "cross-entropy")
    size = sum(array.nbytes for array in _arrays(next(samples.batches([0], 1)), with_labels).values())
    stride = max(math.ceil(len(samples) * size / most_bytes), 1)
    digest = hashlib.sha256(_text(len(samples)))
    for batch in samples.batches(range(0, len(samples), stride), _BATCH_SIZE):
        for name, array in _arrays(batch, with_labels).items():
            for piece in _array_pieces(name, array):
                digest.update(piece)
    return digest.hexdigest()[:_DIGITS]


def _arrays(batch: Batch, with_labels: bool) -> dict[str, Array]:
    return batch.inputs if batch.labels is None or not with_labels else batch.inputs | {"": batch.labels}


def settings_of(options: Any) -> Fingerprint:
    """Return the fields of a dataclass that count in comparisons.

    Defaults are left out, so that a setting from a later release does not invalidate earlier checkpoints.
    """
    fields = [field for field in dataclasses.fields(options) if field.compare]
    given = {field.name: _plain(getattr(options, field.name)) for field in fields}
    return {field.name: given[field.name] for field in fields if given[field.name] != _plain(field.default)}


def _plain(value: object) -> object:
    """Return the value as it would come back from JSON."""
    if value is None or value is dataclasses.MISSING or isinstance(value, str | bool):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if dataclasses.is_dataclass(value):
        return settings_of(value)
    return list(map(_plain, value)) if isinstance(value, list | tuple | np.ndarray) else str(value)


def difference(there: Fingerprint, here: Fingerprint) -> str | None:
    """Describe how `there` differs from `here`, to follow "it was made with". None if they are equal."""
    for key in (*DIGESTED, *sorted(there.keys() | here.keys())):
        if there.get(key) == here.get(key):
            continue
        if key in DIGESTED:
            other = "other" if key.endswith("data") else "another"
            return f"{other if key in there else 'no'} {key}"
        was, now = (json.dumps(each[key]) if key in each else "the default" for each in (there, here))
        return f"other settings ({key}: {was}, where this run has {now})"
    return None
