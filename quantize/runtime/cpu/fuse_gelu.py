"""Finds Gelu where an exporter spelled it out, as x * (1 + Erf(x / sqrt(2))) * 0.5 in any order."""

import math
from collections.abc import Collection

import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.editing import prune, replace_value
from rewrites.topology import only_reader
from rewrites.values import constant_of, input_of, is_op


class FuseGeluPass(ir.passes.InPlacePass):
    """Replace the five nodes by the kernel ExactGelu, whose gradient needs none of their outputs.

    The initializers named in `variables` do not count as constants.
    """

    def __init__(self, variables: Collection[str]) -> None:
        super().__init__()
        self._variables = variables

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        matches = [match for node in graph if is_op(node, "Erf") and (match := self._match(node))]
        op = Builder(graph, "gelu")
        # The matches are replaced last to first, as the output of one may be the input of the next.
        for x, y in reversed(matches):
            last, fused = y.producer(), op.custom("ExactGelu", x, like=[y])
            assert last is not None
            graph.insert_before(last, fused)
            replace_value(op, y, fused.outputs[0])
        prune(graph, keep=graph.initializers)
        return ir.passes.PassResult(model, bool(matches))

    def _match(self, erf: ir.Node) -> tuple[ir.Value, ir.Value] | None:
        """The input and the output of the Gelu that this Erf is part of."""
        scaling, addition = input_of(erf, 0).producer(), only_reader(erf.outputs[0])
        x = self._operand(scaling, "Div", math.sqrt(2)) or self._operand(scaling, "Mul", math.sqrt(0.5))
        if x is None or x.dtype != ir.DataType.FLOAT or not addition or not self._operand(addition, "Add", 1):
            return None
        first = only_reader(addition.outputs[0])
        if first is None or not is_op(first, "Mul"):
            return None
        if any(self._operand(factor.producer(), "Mul", 0.5) is x for factor in first.inputs if factor):
            return x, first.outputs[0]
        second = only_reader(first.outputs[0])
        if second is None or not is_op(second, "Mul"):
            return None
        for by_x, by_half in ((first, second), (second, first)):
            if x in by_x.inputs and self._operand(by_half, "Mul", 0.5):
                return x, second.outputs[0]
        return None

    def _operand(self, node: ir.Node | None, op_type: str, number: float) -> ir.Value | None:
        """x, if the node computes `x op number`."""
        if node is None or not is_op(node, op_type):
            return None
        a, b = input_of(node, 0), input_of(node, 1)
        for x, other in ((a, b),) if op_type == "Div" else ((a, b), (b, a)):
            constant = None if other.name in self._variables else constant_of(other)
            if constant is not None and constant.shape == () and math.isclose(constant, number, rel_tol=1e-6):
                return x
        return None
