"""Batch normalization that is folded for the quantizers, yet trains on the statistics of each batch.

The layer always runs with the exported weight, W * gamma / sigma, from the moving variance. While the
statistics are live, its output c is corrected to what the batch's own mean and sigma would have given:

    (c - beta) * sigma / batch_sigma + gamma * (mean - batch_mean) / batch_sigma + beta
"""

import onnx_ir as ir

from quantize.graph.modes import add_update, before_step, in_training_only
from quantize.graph.record import TRAINABLE_VARIABLES, Record
from rewrites.builder import Builder
from rewrites.editing import hand_over_output
from rewrites.errors import QuantizeError
from rewrites.layers import BIAS, MatrixLayout
from rewrites.passes.fold_batch_norm import BatchNorm
from rewrites.values import array_of, input_of, name_of, rank_of


def folded_parameters(norm: BatchNorm) -> list[ir.Value]:
    """The initializers that folding made. Call before quantizers are inserted between them and the layer."""
    return [] if norm.weight is None else [input_of(norm.node, 1), input_of(norm.node, BIAS)]


def make_live(
    op: Builder, record: Record, norm: BatchNorm, folded: list[ir.Value], freeze_delay: int | None
) -> None:
    """Compute the `folded` initializers from the parameters again, and add the correction."""
    with op.scope(norm.name):
        mean, variance = (_own_statistic(op, record, norm, value) for value in (norm.mean, norm.variance))
        sigma = op.Sqrt(op.Add(variance, norm.epsilon))
        if norm.weight is None:
            raw = input_of(norm.node, 0)
        else:
            _fold_in_graph(op, norm, norm.weight, folded, op.Div(norm.gamma, sigma), mean)
            operands = (norm.node.inputs[0], norm.weight, norm.bias)
            attributes = {name: each.value for name, each in norm.node.attributes.items()}
            raw = op.node(norm.node.op_type, *operands, **attributes).outputs[0]
        rank = rank_of(raw if norm.weight is None else norm.weight)
        if rank is None:
            raise QuantizeError(f"the input of '{norm.name}' has an unknown rank; use batch_norm='fold'")
        live = op.constant(True) if freeze_delay is None else before_step(op, record, freeze_delay)
        batch_mean, batch_variance, unbiased_variance = _statistics(op, raw, rank)
        for moving, observed in ((mean, batch_mean), (variance, unbiased_variance)):
            following = op.Sub(moving, op.Mul(op.Sub(moving, observed), 1.0 - norm.momentum))
            add_update(op, record, moving, op.Where(live, following, moving))

        batch_sigma = op.Sqrt(op.Add(batch_variance, norm.epsilon))
        factor = op.Div(sigma, batch_sigma)
        shift = op.Div(op.Mul(norm.gamma, op.Sub(mean, batch_mean)), batch_sigma)
        shift = op.Add(shift, op.Mul(norm.beta, op.Sub(1.0, factor)))
        _correct_output(op, norm.node.outputs[0], live, *(op.along_axis(v, 1, rank) for v in (factor, shift)))
    parameters = (norm.weight, norm.bias, norm.gamma, norm.beta)
    record.add_to(TRAINABLE_VARIABLES, *(name_of(value) for value in parameters if value is not None))


def _own_statistic(op: Builder, record: Record, norm: BatchNorm, value: ir.Value) -> ir.Value:
    """The statistic, copied if it is shared: exporters merge equal tensors, but each normalization updates its own."""
    shared = value.name in record.updates or value in (norm.gamma, norm.beta)
    if not shared and all(reader is norm.node for reader in value.consumers()):
        return value
    own = op.initializer(f"{norm.name}/{value.name}", array_of(value))
    for index in (3, 4):
        if norm.weight is None and norm.node.inputs[index] is value:
            norm.node.replace_input_with(index, own)
    return own


def _fold_in_graph(
    op: Builder, norm: BatchNorm, weight: ir.Value, folded: list[ir.Value], factor: ir.Value, mean: ir.Value
) -> None:
    layout = MatrixLayout.of(norm.node, array_of(weight).shape)
    scaled = op.Mul(op.Reshape(weight, layout.grouped), op.Reshape(factor, layout.per_output))
    scaled = op.Reshape(scaled, layout.weight_shape)
    centred = op.Neg(mean) if norm.bias is None else op.Sub(norm.bias, mean)
    for constant, computed in zip(folded, (scaled, op.Add(op.Mul(centred, factor), norm.beta)), strict=True):
        constant.replace_all_uses_with(computed)
        computed.name = op.graph.initializers.pop(name_of(constant)).name


def _statistics(op: Builder, x: ir.Value, rank: int) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Per channel: the mean, the variance and the unbiased variance."""
    axes = [0, *range(2, rank)]
    mean = op.reduce("ReduceMean", x, axes)
    deviation = op.Sub(x, op.along_axis(mean, 1, rank))
    variance = op.reduce("ReduceMean", op.Mul(deviation, deviation), axes)
    count = op.cast(op.Div(op.Size(x), op.Size(mean)), like=variance)
    return mean, variance, op.Mul(variance, op.Div(count, op.Max(op.Sub(count, 1.0), 1.0)))


def _correct_output(op: Builder, c: ir.Value, live: ir.Value, factor: ir.Value, shift: ir.Value) -> None:
    readers = tuple(c.uses())
    corrected = in_training_only(op, live, op.Add(op.Mul(c, factor), shift), c)
    for reader, index in readers:
        reader.replace_input_with(index, corrected)
    if c.is_graph_output():
        hand_over_output(op, c, corrected)
    else:
        # The name stays with the value that the model's next layer reads.
        c.name, corrected.name = op.names.fresh(f"{c.name}/uncorrected"), c.name
