"""Keeps images with their channels last, which is how the native convolutions and pools take them.

A rewritten node computes its output in channels-last layout (NHWC), and a Transpose turns that back. The next
node looks through the Transpose, so that in the end only the Transposes at the borders of a network remain.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from rewrites.builder import DOMAIN, Builder
from rewrites.editing import prune, replace_value
from rewrites.values import attribute, copy_type, input_of, is_op, rank_of

RANKS = (3, 4)
_MARK = "onnx_qat.from_channels_last"


def last_order(rank: int) -> list[int]:
    """The permutation from channels-first to channels-last layout."""
    return [0, *range(2, rank), 1]


def first_order(rank: int) -> list[int]:
    """The permutation from channels-last to channels-first layout."""
    return [0, rank - 1, *range(1, rank - 1)]


def nhwc_of(value: ir.Value | None) -> ir.Value | None:
    """The channels-last tensor that this value was transposed from, if there is one."""
    node = None if value is None else value.producer()
    return node.inputs[0] if node is not None and _MARK in node.metadata_props else None


def to_last(op: Builder, x: ir.Value, rank: int) -> ir.Value:
    """x with its channels last. All readers share one Transpose."""
    if (nhwc := nhwc_of(x)) is not None:
        return nhwc
    order = last_order(rank)
    for reader in x.consumers():
        if is_op(reader, "Transpose") and reader.meta.get(_MARK) is op:
            return reader.outputs[0]
    node = op.node("Transpose", x, perm=order)
    node.meta[_MARK] = op
    return node.outputs[0]


def to_first(op: Builder, nhwc: ir.Value, like: ir.Value, rank: int) -> ir.Value:
    """Transpose `nhwc` back to replace the value `like`. This also sets the type and the shape of `nhwc`."""
    dims = like.shape.dims if like.shape is not None and len(like.shape) == rank else (None,) * rank
    nhwc.type = like.type or nhwc.type
    nhwc.shape = ir.Shape([dims[axis] for axis in last_order(rank)])
    node = op.node("Transpose", nhwc, perm=first_order(rank))
    node.metadata_props[_MARK] = "1"
    return node.outputs[0]


def nhwc_rank(*values: ir.Value | None) -> int | None:
    """The rank of the first of these values that has a channels-last form."""
    return next((rank_of(nhwc) for nhwc in map(nhwc_of, values) if nhwc is not None), None)


def native(op: Builder, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
    """Add a node for one of our kernels, and return its float output."""
    return op.custom(op_type, *inputs, like=[ir.val("", ir.DataType.FLOAT)], **attributes).outputs[0]


# A rule returns a replacement for each output of the node, or None to leave the node as it is.
Rule = Callable[[Builder, ir.Node], Sequence[ir.Value] | None]
Rules = dict[tuple[str, str], Rule]


class ChannelsLastPass(ir.passes.InPlacePass):
    """Offer each node, in order, to the rule of its operator. Nested bodies stay as they are."""

    def __init__(self, rules: Rules) -> None:
        super().__init__()
        self._rules = rules

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph, modified = model.graph, False
        op = Builder(graph)
        for node in list(graph):
            rule = self._rules.get((node.domain, node.op_type))
            # An error quotes the name of the node that failed.
            with op.scope(node.name or node.op_type):
                results = None if rule is None or _MARK in node.metadata_props else rule(op, node)
                for old, new in zip(node.outputs, results or (), strict=False):
                    copy_type(new, old)
                    replace_value(op, old, new)
            # New nodes go to the end. Moving the old ones there in turn keeps the order.
            graph.append(node)
            modified |= results is not None
        prune(graph, keep=graph.initializers)
        return ir.passes.PassResult(model, modified)


def elementwise_kernel(*images: int) -> Rule:
    """The rule for one of our operators whose first output is elementwise in the inputs at these positions."""

    def rule(op: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
        rank = nhwc_rank(*(node.inputs[index] for index in images))
        if rank is None or attribute(node, "per_channel"):
            return None
        inputs = list(node.inputs)
        for index in images:
            inputs[index] = to_last(op, input_of(node, index), rank)
        y, *others = copy_node(op, node, inputs).outputs
        return [to_first(op, y, node.outputs[0], rank), *others]

    return rule


def copy_node(op: Builder, node: ir.Node, inputs: Sequence[ir.Value | None], **changed: Any) -> ir.Node:
    """The same operator on other inputs."""
    attributes = {name: each.value for name, each in node.attributes.items()} | changed
    if node.domain == DOMAIN:
        return op.custom(node.op_type, *inputs, like=node.outputs, **attributes)
    return op.node(node.op_type, *inputs, outputs=len(node.outputs), **attributes)
