"""Small rewrites that change no result, but make a graph's gradient cheaper."""

import math

import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.editing import prune, replace_value
from rewrites.values import attribute, constant_tensor, input_of, is_op, static_shape


class CheapenGradientsPass(ir.passes.InPlacePass):
    """Spell out plain attention, and drop each Where that always takes the same branch."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph, modified = model.graph, False
        op = Builder(graph, "plain")
        for node in list(graph):
            y = None
            if is_op(node, "Attention"):
                y = _attention(op, node)
            elif is_op(node, "Where"):
                y = _constant_branch(node)
            if y is not None:
                replace_value(op, node.outputs[0], y)
                modified = True
        if modified:
            prune(graph, keep=graph.initializers)
            graph.sort()
        return ir.passes.PassResult(model, modified)


def _attention(op: Builder, node: ir.Node) -> ir.Value | None:
    """Decompose a plain Attention, whose own gradient would recompute the scores and handle masks and caches."""
    shapes = [static_shape(x) or () for x in node.inputs if x is not None]
    if len(shapes) != 3 or len(node.outputs) != 1 or {len(shape) for shape in shapes} != {4}:
        return None
    counts = ("scale", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode")
    if any(each.value for name, each in node.attributes.items() if name not in counts):
        return None
    q, k, v = (input_of(node, index) for index in range(3))
    if len({shape[:2] for shape in shapes}) != 1 or {q.dtype, v.dtype} != {ir.DataType.FLOAT}:
        return None
    scaled = op.Mul(q, attribute(node, "scale") or 1 / math.sqrt(shapes[0][-1]))
    return op.MatMul(op.Softmax(op.MatMul(scaled, op.Transpose(k, perm=[0, 1, 3, 2])), axis=-1), v)


def _constant_branch(node: ir.Node) -> ir.Value | None:
    condition, shape = input_of(node, 0), static_shape(node.outputs[0])
    # An initializer may be a variable.
    tensor = None if condition.is_initializer() else constant_tensor(condition)
    if tensor is None or tensor.size != 1 or shape is None:
        return None
    chosen = input_of(node, 1 if tensor.numpy().item() else 2)
    return chosen if static_shape(chosen) == shape else None
