"""Finds the node at which a vendor's runtime parts from onnxruntime, so that an error can name it."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from quantize.pipeline.runtimes.worker import Arrays
from rewrites.processes import new_session
from rewrites.program import SessionSettings

# Rounding errors grow from node to node, but not by this factor in one.
_LEAP, _LEAST_SHARE = 10, 1e-3


def first_faulty_node(path: Path, feed: Arrays, run: Callable[[Path], Arrays]) -> str | None:
    """The first node whose rounded result is far worse than all before. `run` computes a file in the runtime."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    makers: dict[str, str] = {}
    for node in (node for node in model.graph.node if not _is_pair(node)):
        # An activation function runs as part of its layer.
        name = makers.get(node.input[0], node.name) if node.op_type in ("Clip", "Relu") else node.name
        makers |= dict.fromkeys(node.output, name)
    results = {
        node.output[0]: makers[node.input[0]]
        for node in model.graph.node
        if node.op_type == "QuantizeLinear" and node.input[0] in makers
    }
    known = {y.name for y in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results if name not in known)
    # The copy must lie beside the external data.
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".onnx") as copy:
        onnx.save(model, copy.name, format="protobuf")
        got = run(Path(copy.name))
        wanted = new_session(copy.name, SessionSettings(optimize=False).options()).run(list(results), feed)
    worst = 0.0
    for (name, maker), levels in zip(results.items(), wanted, strict=True):
        if name not in got or got[name].shape != levels.shape:
            continue
        spread = np.var(levels) if levels.size else 0
        share = np.mean(np.square(got[name].astype(np.float64) - levels)) / spread if spread else 0
        if share > max(_LEAST_SHARE, _LEAP * worst):
            return maker
        worst = max(worst, share)
    return None


def _is_pair(node: onnx.NodeProto) -> bool:
    return node.op_type in ("QuantizeLinear", "DequantizeLinear")
