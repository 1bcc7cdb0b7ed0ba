"""Saves memory by recomputing the quantizers' outputs, and weights stored as integers, in the backward pass.

The backward pass reads both a quantizer's input and its output. The output follows from the input and the
range, so it need not be kept.
"""

import math
from collections.abc import Collection, Iterable

import onnx_ir as ir

from quantize.operators.grid import Grid
from quantize.operators.op_types import LAST_VALUE, QUANTIZER_GRAD, VARIABLE_QUANTIZERS
from quantize.operators.quantizers import MAX, MIN
from rewrites.builder import DOMAIN, Builder
from rewrites.topology import bodies_of, nodes_behind
from rewrites.values import attribute, input_of, is_op, producer_of, static_shape

# The second pass takes up to a tenth of a step, which less memory than this is not worth.
LEAST_SAVING_BYTES = 512 << 20
_WEIGHT_OPS = ("Mul", "Reshape", "Slice", "Transpose")


def quantize_again(op: Builder, forward: Collection[ir.Node], gradients: Iterable[ir.Value]) -> None:
    """Let the nodes that are not in `forward` read a second quantizer, which runs just before they do."""
    live = nodes_behind(gradients)
    backward = [node for node in op.graph if node in live and node not in forward]
    sources = {x.producer() for node in backward for x in node.inputs if x is not None and x.index() == 0}
    quantizers = [
        node
        for node in forward
        if node in sources and node.domain == DOMAIN and node.op_type in VARIABLE_QUANTIZERS
    ]
    if sum(4 * math.prod(static_shape(node.outputs[0]) or ()) for node in quantizers) < LEAST_SAVING_BYTES:
        return
    outputs = {node.outputs[0]: node for node in quantizers}
    again: dict[ir.Value, ir.Value] = {}
    latest = None
    for node in backward:
        for index, x in enumerate(node.inputs):
            if x in outputs and x not in again and latest is not None:
                again.update(_repeat(op, outputs[x], after=latest, before=node))
            if x in again:
                node.replace_input_with(index, again[x])
        # Another reader of its result would keep an activation from being fused into it.
        if node.domain == DOMAIN and node.op_type == QUANTIZER_GRAD:
            latest = node.inputs[0]


def _repeat(op: Builder, quantizer: ir.Node, after: ir.Value, before: ir.Node) -> dict[ir.Value, ir.Value]:
    """Insert a copy of the quantizer, and map the quantizer's output and range to the copy's.

    The quantizer's gradient then reads the copy's range, so no update of a weight can come before the copy.
    """
    low, high = quantizer.outputs[MIN], quantizer.outputs[MAX]
    # Only a dependency keeps onnxruntime from running the copy early.
    delay = op.custom("After", after, low, like=[low])
    copy = op.custom(
        LAST_VALUE,
        *(quantizer.inputs[0], delay.outputs[0], high),
        like=quantizer.outputs[: MAX + 1],
        is_training=0,
        per_channel=attribute(quantizer, "per_channel"),
        axis=attribute(quantizer, "axis"),
        **Grid.of(quantizer).attributes(),
    )
    op.graph.insert_before(before, [delay, copy])
    return dict(zip(quantizer.outputs, copy.outputs, strict=False))


def dequantize_again(op: Builder, forward: Collection[ir.Node], gradients: Iterable[ir.Value]) -> None:
    """Let the backward pass compute each weight anew from its stored integers, which are a quarter of its size."""
    live, weights = nodes_behind(gradients), set[ir.Value]()
    constants = set(op.graph.initializers.values())
    for node in list(op.graph):
        operands = [x for x in node.inputs if x is not None]
        if constants.issuperset(operands) and not bodies_of(node):
            constants.update(node.outputs)
            if is_op(node, "DequantizeLinear") or (is_op(node, *_WEIGHT_OPS) and operands[0] in weights):
                weights.add(node.outputs[0])
        elif node in live and node not in forward and not weights.isdisjoint(operands):
            after = next((x for x in operands if x not in constants and x.dtype == ir.DataType.FLOAT), None)
            for index, x in enumerate(node.inputs):
                if x is not None and x in weights and after is not None:
                    node.replace_input_with(index, _recomputed(op, x, after, node))


def _recomputed(op: Builder, weight: ir.Value, after: ir.Value, before: ir.Node) -> ir.Value:
    node = producer_of(weight)
    inputs = list(node.inputs)
    if is_op(node, "DequantizeLinear"):
        # Without a new dependency, onnxruntime would merge the copy with the original.
        delay = op.custom("After", after, inputs[1], like=[input_of(node, 1)])
        op.graph.insert_before(before, delay)
        inputs[1] = delay.outputs[0]
    else:
        inputs[0] = _recomputed(op, input_of(node, 0), after, before)
    copy = op.node(node.op_type, *inputs, **{name: each.value for name, each in node.attributes.items()})
    op.graph.insert_before(before, copy)
    return copy.outputs[0]
