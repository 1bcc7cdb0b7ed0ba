"""Stores a table of embeddings once, where an exporter wrote it again for the output layer."""

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.editing import prune
from rewrites.layers import is_parameter, weights_of
from rewrites.values import Array, array_of, input_of, is_op

_ROWS_AT_ONCE = 1024


class TieTablesPass(ir.passes.InPlacePass):
    """A product whose weight equals a table, or its transpose, reads that table instead."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        nodes, op, modified = list(model.graph.all_nodes()), Builder(model.graph), False
        tables = [input_of(node, 0) for node in nodes if is_op(node, "Gather") and weights_of(node)]
        for node in (
            node for node in nodes if is_op(node, "Gemm", "MatMul") and is_parameter(node.inputs[1])
        ):
            weight = input_of(node, 1)
            for table in tables if weight not in tables else ():
                if _are_equal(array_of(table), array_of(weight)):
                    node.replace_input_with(1, table)
                elif _are_equal(array_of(table), array_of(weight).T):
                    with op.beside(node) as inner:
                        node.replace_input_with(1, inner.Transpose(table, perm=[1, 0]))
                modified |= node.inputs[1] is not weight
        if modified:
            prune(model.graph)
            model.graph.sort()
        return ir.passes.PassResult(model, modified)


def _are_equal(one: Array, other: Array) -> bool:
    parts = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(one), _ROWS_AT_ONCE))
    return one.shape == other.shape and all(np.array_equal(one[part], other[part]) for part in parts)
