"""Reads each size of a model's tensors once.

PyTorch's exporter asks for the batch size and the length again in every layer, and builds the same shapes from
them. For a single token that takes a tenth of the time. Once the sizes are shared, a runtime merges the rest.
"""

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.editing import prune, replace_uses
from rewrites.inference import infer_shapes
from rewrites.values import constant_of, input_of, is_op


class ShareSizesPass(ir.passes.InPlacePass):
    """Sizes are equal if shape inference gives them one name, unless that name is `ambiguous`."""

    def __init__(self, ambiguous: Container[str | None] = ()) -> None:
        super().__init__()
        self._ambiguous = ambiguous

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        infer_shapes(model)
        op, modified = Builder(model.graph), False
        known: dict[tuple[ir.Graph | None, int | str], ir.Value] = {}
        for node in list(model.graph.all_nodes()):
            size, y = _size_read_by(node), node.outputs[0]
            if size is None or size in self._ambiguous:
                continue
            if isinstance(size, int) and (node.graph, size) not in known:
                known[node.graph, size] = op.initializer(f"size_{size}", np.int64(size))
            if (first := known.setdefault((node.graph, size), y)) is not y:
                replace_uses(tuple(y.uses()), first)
                modified = True
        for graph in (*model.graph.subgraphs(), model.graph):
            prune(graph)
        return ir.passes.PassResult(model, modified)


def _size_read_by(node: ir.Node) -> int | str | None:
    """For a Gather of one element of a Shape, return that size or its name."""
    shape = input_of(node, 0).producer() if is_op(node, "Gather") else None
    if shape is None or not is_op(shape, "Shape") or any(each.value for each in shape.attributes.values()):
        return None
    index, sizes = constant_of(node.inputs[1]), input_of(shape, 0).shape
    if index is None or index.ndim or sizes is None or not -len(sizes) <= int(index) < len(sizes):
        return None
    size = sizes[int(index)]
    return size if isinstance(size, int) else size.value
