"""Gradient rules that emit one kernel in place of a chain of standard operators.

Their nodes have neither a body nor a gradient, so they are for a graph that runs at once and is never saved.
"""

import onnx_ir as ir

from quantize.runtime.cpu.channels_last import RANKS, last_order, native, to_first
from quantize.runtime.cpu.native_layers import max_pool_window
from rewrites.autodiff.engine import RULES, GradientBuilder, Gradients, Rule
from rewrites.autodiff.operands import operands
from rewrites.builder import DOMAIN
from rewrites.values import attribute, input_of, optional_input, rank_of, static_shape


def _standard(op: GradientBuilder, node: ir.Node, *dys: ir.Value | None) -> Gradients:
    return RULES[node.domain, node.op_type](op, node, *dys)


def _along_last_axis(node: ir.Node) -> bool:
    x = input_of(node, 0)
    return x.dtype == ir.DataType.FLOAT and attribute(node, "axis", -1) in (-1, (rank_of(x) or 0) - 1)


def max_pool(op: GradientBuilder, node: ir.Node, dy: ir.Value, *others: ir.Value | None) -> Gradients:
    """Use the channels-last kernel, between Transposes that lowering removes later."""
    if (window := max_pool_window(node)) is None:
        return _standard(op, node, dy, *others)
    x, rank = input_of(node, 0), window.rank + 2
    images = (op.Transpose(each, perm=last_order(rank)) for each in (x, dy))
    return [to_first(op, native(op, "ChannelsLastMaxPoolGrad", *images, **window.attributes()), x, rank)]


def batch_normalization(op: GradientBuilder, node: ir.Node, *dys: ir.Value | None) -> Gradients:
    """Differentiate it as per-channel arithmetic, for which lowering has kernels."""
    x, gamma, beta, mean, variance = inputs = operands(node)
    rank, is_float = rank_of(x), all(each.dtype == ir.DataType.FLOAT for each in inputs)
    if rank is None or rank not in RANKS or not is_float or len(dys) > 1 or attribute(node, "training_mode"):
        return _standard(op, node, *dys)

    def decompose() -> list[ir.Value]:
        scale = op.Div(gamma, op.Sqrt(op.Add(variance, attribute(node, "epsilon", 1e-5))))
        centred = op.Sub(x, op.along_axis(mean, 1, rank))
        return [op.Add(op.Mul(centred, op.along_axis(scale, 1, rank)), op.along_axis(beta, 1, rank))]

    return op.differentiate_as(node, decompose, dys)


def layer_normalization(op: GradientBuilder, node: ir.Node, *dys: ir.Value | None) -> Gradients:
    x, scale, bias = input_of(node, 0), input_of(node, 1), optional_input(node, 2)
    row = static_shape(scale)
    fits = row is not None and len(row) == 1 and row[0] > 1 and static_shape(bias or scale) == row
    if not fits or not _along_last_axis(node) or any(dy is not None for dy in dys[1:]):
        return _standard(op, node, *dys)
    epsilon = attribute(node, "epsilon", 1e-5)
    return op.custom("LayerNormGrad", dys[0], x, scale, like=[x, scale, scale], epsilon=epsilon).outputs


def softmax(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    if not _along_last_axis(node):
        return _standard(op, node, dy)
    return op.custom("SoftmaxGrad", dy, node.outputs[0], like=node.outputs).outputs


def gelu(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    x = input_of(node, 0)
    if x.dtype != ir.DataType.FLOAT or attribute(node, "approximate") == "tanh":
        return _standard(op, node, dy)
    return op.custom("ExactGeluGrad", dy, x, like=[x]).outputs


def gather(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """Use GatherGrad, as the standard rule starts from a table of zeros that onnxruntime keeps as a constant."""
    table, indices = operands(node)
    if table.dtype != ir.DataType.FLOAT or rank_of(table) != 2 or attribute(node, "axis", 0) != 0:
        return _standard(op, node, dy)
    rows = op.Cast(indices, to=ir.DataType.INT64)
    return op.custom("GatherGrad", dy, rows, op.shape(table), like=[table]).outputs


FUSED_RULES: dict[tuple[str, str], Rule] = {
    ("", "BatchNormalization"): batch_normalization,
    ("", "Gather"): gather,
    ("", "Gelu"): gelu,
    (DOMAIN, "ExactGelu"): gelu,
    ("", "LayerNormalization"): layer_normalization,
    ("", "MaxPool"): max_pool,
    ("", "Softmax"): softmax,
}
