"""Gives our kernel to a Gelu that an exporter spelled out with Erf."""

from collections.abc import Collection

import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.editing import prune, replace_value
from rewrites.patterns import match_gelu
from rewrites.values import is_op


class FuseGeluPass(ir.passes.InPlacePass):
    """Replace the five nodes by the kernel ExactGelu, whose gradient needs none of their outputs.

    The initializers named in `variables` do not count as constants.
    """

    def __init__(self, variables: Collection[str]) -> None:
        super().__init__()
        self._variables = variables

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        matches = [m for node in graph if is_op(node, "Erf") and (m := match_gelu(node, self._variables))]
        op = Builder(graph, "gelu")
        # The matches are replaced last to first, as the output of one may be the input of the next.
        for match in reversed(matches):
            x, y = match.x, match.y
            last, fused = y.producer(), op.custom("ExactGelu", x, like=[y])
            assert last is not None
            graph.insert_before(last, fused)
            replace_value(op, y, fused.outputs[0])
        prune(graph, keep=graph.initializers)
        return ir.passes.PassResult(model, bool(matches))
