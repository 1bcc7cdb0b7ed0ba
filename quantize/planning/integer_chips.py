"""For a chip without floats: the form that a float model gets, and what must stay off the chip or have 16 bits."""

from collections.abc import Collection

import onnx_ir as ir

from quantize.graph import dataflow
from quantize.graph.masks import bound_masks, unbounded_values
from quantize.targets import htp
from rewrites.builder import Builder
from rewrites.inference import infer_shapes
from rewrites.layers import LINEAR_OPS, weights_of
from rewrites.passes.integer_forms import IntegerFormsPass
from rewrites.values import input_of, is_float, is_op


def adapt_to_integers(model: ir.Model, kept: Collection[ir.Node]) -> None:
    """Edit a normalized model in place. The nodes in `kept` stay as they are."""
    IntegerFormsPass(frozenset(kept))(model)
    op = Builder(model.graph)
    bound_masks(op)
    _copy_second_operands(op)
    model.graph.sort()
    infer_shapes(model)


def _copy_second_operands(op: Builder) -> None:
    """A product rounds its second activation to fewer bits than the other readers do, so it needs its own tensor."""
    for node in [node for node in op.graph if is_op(node, *LINEAR_OPS) and not weights_of(node)]:
        operand = input_of(node, 1)
        if not dataflow.only_moves_values(operand.producer()) or len(operand.uses()) > 1:
            with op.scope(node.name or ""):
                node.replace_input_with(1, op.Identity(operand))


def refused_nodes(graph: ir.Graph) -> dict[ir.Node, str]:
    """The float nodes that must not be rounded, whatever their operators, each with the reason."""
    unbounded, near_poles, found = unbounded_values(graph), dataflow.near_poles(graph), {}
    for node in (node for node in graph if is_float(node.outputs[0])):
        if (reason := htp.refusal(node)) is not None:
            found[node] = reason
        elif is_op(node, *LINEAR_OPS):
            if not weights_of(node) and is_op(dataflow.origin_of(input_of(node, 1)), "Softmax"):
                found[node] = "its second operand would have 8 bits, which are too few for attention weights"
        elif not unbounded.isdisjoint(node.inputs):
            found[node] = "it reads a mask or another number that is too large for a grid"
        elif node.outputs[0] in near_poles and not dataflow.only_moves_values(node):
            found[node] = "a root, a logarithm or a division reads it, and rounding could make it 0"
    return found


def tensors_around_softmax(graph: ir.Graph) -> set[ir.Value]:
    """Masks need the range of 16 bits, and the weights of many tokens need their resolution."""
    return dataflow.softmax_scores(graph) | {node.outputs[0] for node in graph if is_op(node, "Softmax")}
