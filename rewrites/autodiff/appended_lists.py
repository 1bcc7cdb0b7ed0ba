"""Turns a list that a Loop appends to and then joins, as PyTorch writes its outputs, into a scan output."""

import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.editing import replace_node
from rewrites.topology import only_reader
from rewrites.values import attribute, copy_type, input_of, is_op, optional_input, producer_of, rank_of


def stack_appended_lists(graph: ir.Graph) -> None:
    """Sequences have no gradients, and the tensor that takes their place has. It needs inferred shapes."""
    op = Builder(graph, "stacked")
    for join in [node for node in graph if is_op(node, "ConcatFromSequence")]:
        item = _appended_item(join)
        if item is not None and (rank := _rank_of_stack(join, item)) is not None:
            replace_node(op, join, [_joined(op, join, _stack_instead(op, input_of(join, 0), item), rank)])
            graph.sort()


def _appended_item(join: ir.Node) -> ir.Value | None:
    """What each step appends, if the list starts empty and nothing else reads it."""
    result = input_of(join, 0)
    loop, index = result.producer(), result.index() or 0
    if loop is None or not is_op(loop, "Loop") or only_reader(result) is not join:
        return None
    body = attribute(loop, "body")
    insert = only_reader(body.inputs[index + 2])
    if insert is None or not is_op(insert, "SequenceInsert") or optional_input(insert, 2) is not None:
        return None
    is_next = insert.outputs[0] is body.outputs[index + 1] and not insert.outputs[0].uses()
    return (
        input_of(insert, 1)
        if is_next and is_op(input_of(loop, index + 2).producer(), "SequenceEmpty")
        else None
    )


def _rank_of_stack(join: ir.Node, item: ir.Value) -> int | None:
    """None unless the items are known to have one shape."""
    if attribute(join, "new_axis"):
        return rank_of(join.outputs[0]) if item.shape is None else len(item.shape) + 1
    if item.shape is None or not isinstance(item.shape[attribute(join, "axis")], int):
        return None
    return len(item.shape) + 1


def _stack_instead(op: Builder, result: ir.Value, item: ir.Value) -> ir.Value:
    """Replace the Loop by one that stacks the item in place of the list."""
    loop, index = producer_of(result), result.index() or 0
    body = attribute(loop, "body")
    insert = producer_of(body.outputs.pop(index + 1))
    body.remove(insert, safe=True)
    body.inputs.pop(index + 2)
    inner = op.body("unused")
    inner.graph = body
    inner.output("item", item)
    inputs = [value for place, value in enumerate(loop.inputs) if place != index + 2]
    *others, stack = op.node("Loop", *inputs, outputs=len(loop.outputs), body=body).outputs
    for new, old in zip(others, (y for y in loop.outputs if y is not result), strict=True):
        copy_type(new, old)
    stack.type = item.type or ir.TensorType(result.dtype or ir.DataType.FLOAT)
    stack.shape = None if item.shape is None else ir.Shape([None, *item.shape])
    replace_node(op, loop, [*others[:index], stack, *others[index:]])
    return stack


def _joined(op: Builder, join: ir.Node, stack: ir.Value, rank: int) -> ir.Value:
    new_axis = attribute(join, "new_axis")
    axis = attribute(join, "axis") % (rank if new_axis else rank - 1)
    joined = op.Transpose(stack, perm=[*range(1, axis + 1), 0, *range(axis + 1, rank)])
    if not new_axis:
        sizes = op.Shape(joined, end=axis), op.constant([-1]), op.Shape(joined, start=axis + 2)
        joined = op.Reshape(joined, op.Concat(*sizes, axis=0))
    copy_type(joined, join.outputs[0])
    return joined
