"""Write an eval graph's quantizers as standard QuantizeLinear and DequantizeLinear nodes."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedOpsetsPass

from quantize.exporting.activations import ActivationWriter
from quantize.exporting.cpu_fallback import leave_floats_to_cpu
from quantize.exporting.fusion_barriers import (
    isolate_gru_weights,
    isolate_reductions,
    keep_float,
    keep_integer,
    products_at_risk,
    should_stay_float,
)
from quantize.exporting.integers import Pairs, opset_for
from quantize.exporting.row_scales import move_row_scales
from quantize.exporting.stems import pad_stems
from quantize.exporting.weights import float_uses_of_weights, write_bias, write_float_biases, write_weight
from quantize.exporting.widths import match_widths
from quantize.graph.bias import rounded_biases
from quantize.graph.dataflow import origin_of
from quantize.graph.qdq import QdqParameters
from quantize.graph.quantizer import Quantizer, quantizers_in
from quantize.graph.record import erase_record
from quantize.planning.plan import SHARES_GRID
from quantize.targets.target import Target
from rewrites.bodies import detach_bodies
from rewrites.builder import DOMAIN, Builder
from rewrites.editing import prune, replace_value
from rewrites.errors import QuantizeError, describe
from rewrites.layers import LINEAR_OPS
from rewrites.mapped import release_pages
from rewrites.passes.fold_constants import fold_constants
from rewrites.passes.narrow_floats import HALF_PAIRS_OPSET, NarrowFloatsPass
from rewrites.passes.opset import with_opset
from rewrites.passes.simplify import count_indices_from_start
from rewrites.passes.widen_floats import WAS_FLOAT16
from rewrites.values import constant_of, input_of, is_op, name_of, optional_input


def to_qdq(model: ir.Model, target: Target, fused_at_load: bool, in_float16: bool) -> ir.Model:
    """Export an eval graph, which must not be used afterwards. Unless `fused_at_load`, the caller fuses the pairs."""
    detach_bodies(model)
    opset = max(opset_for(quantizer, target) for quantizer in quantizers_in(model.graph))
    model = with_opset(model, max(opset, HALF_PAIRS_OPSET) if in_float16 else opset)
    graph = model.graph
    # Floors, and the weights of layers with live batch normalization, are computed from constants. The
    # rounding of an imported bias and the split into blocks are too, but the export needs them as nodes.
    biases = (each for each in rounded_biases(graph) if each.scale.is_initializer())
    unfolded = [each.bias for each in biases if each.bias.is_initializer()]
    unfolded += [quantizer.source for quantizer in quantizers_in(graph) if quantizer.blocks]
    fold_constants(model, set(map(name_of, unfolded)), keep_qdq=True)
    op, conventions = Builder(graph), target.conventions
    move_row_scales(op)
    # An imported model keeps its form, except that the runtime must not give its float layers saturating weights.
    is_ours = not any(quantizer.imported for quantizer in quantizers_in(graph))
    barriers = conventions.needs_fusion_barriers
    at_risk = products_at_risk(graph) if barriers and is_ours and fused_at_load else set()
    _write(Pairs(op, target), barriers and (is_ours or target.saturates))
    if barriers and is_ours and "AveragePool" not in target.integer_ops:
        for pool in [node for node in graph if is_op(node, "AveragePool")]:
            keep_float(op, pool)
    prune(graph)
    for product in [node for node in graph if node in at_risk]:
        keep_integer(op, product)
    if is_ours and conventions.runs_in_onnxruntime:
        pad_stems(op)
    if target.isolates_reductions:
        isolate_reductions(op)
    if target.runtime == "tensorrt":
        isolate_gru_weights(op)
    _spell_out_clamps_before_float8(op)
    prune(graph)
    graph.sort()
    if conventions.lacks_floats:
        _fit_to_integer_chip(model, target)
    if in_float16:
        NarrowFloatsPass()(model)
    _remove_our_traces(model)
    return model


def _write(pairs: Pairs, barriers: bool) -> None:
    op, activations = pairs.op, ActivationWriter(pairs)
    in_float = float_uses_of_weights(pairs)
    float_layers = {use.layer for uses in in_float.values() for use in uses if is_op(use.layer, *LINEAR_OPS)}
    if pairs.target.static:
        count_indices_from_start(op)
    if pairs.target.conventions.lacks_floats:
        write_float_biases(pairs)
    for bias in list(rounded_biases(op.graph)):
        write_bias(pairs, bias)
    for node in list(op.graph):
        if (quantizer := Quantizer(node)) in pairs.parameters:
            with op.scope(name_of(quantizer.source)):
                if constant_of(quantizer.source) is not None:
                    write_weight(pairs, quantizer, in_float[quantizer])
                    release_pages()
                else:
                    activations.write(quantizer)
        elif SHARES_GRID in node.metadata_props:
            activations.write_shared(node)
        elif barriers and (should_stay_float(node) or node in float_layers):
            keep_float(op, node)


def _fit_to_integer_chip(model: ir.Model, target: Target) -> None:
    _remove_copies(model.graph)
    op = Builder(model.graph)
    match_widths(op, target)
    prune(model.graph)
    model.graph.sort()
    leave_floats_to_cpu(Builder(model.graph), target)


def _remove_copies(graph: ir.Graph) -> None:
    """Bypass each Identity, and each pair that repeats the one before it."""
    for node in list(graph):
        x, y = optional_input(node, 0), node.outputs[0]
        if x is None or y.is_graph_output():
            continue
        if is_op(node, "Identity"):
            y.replace_all_uses_with(x)
        elif is_op(node, "QuantizeLinear") and (before := x.producer()) and is_op(before, "DequantizeLinear"):
            own, earlier = QdqParameters.of(node), QdqParameters.of(before)
            if own is not None and earlier is not None and own.key == earlier.key:
                y.replace_all_uses_with(input_of(before, 0))
    prune(graph)


def _spell_out_clamps_before_float8(op: Builder) -> None:
    """Write clamps before float8 as Max and Min. onnxruntime drops a Relu and refuses a Clip, also across a pool."""
    for node in list(op.graph):
        if is_op(node, "QuantizeLinear") and node.outputs[0].dtype == ir.DataType.FLOAT8E4M3FN:
            clamp = origin_of(input_of(node, 0))
            if clamp is not None and is_op(clamp, "Relu", "Clip"):
                with op.scope(clamp.name or ""):
                    low = 0.0 if is_op(clamp, "Relu") else optional_input(clamp, 1)
                    x, high = input_of(clamp, 0), optional_input(clamp, 2)
                    x = x if low is None else op.Max(x, low)
                    replace_value(op, clamp.outputs[0], x if high is None else op.Min(x, high))


def _remove_our_traces(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if node.domain == DOMAIN:
            raise QuantizeError(f"{describe(node)} has no QDQ form; use the quantizers of quantize.quant_ops")
        for key in [key for key in node.metadata_props if key.startswith(DOMAIN)]:
            del node.metadata_props[key]
    erase_record(model.graph)
    model.graph.metadata_props.pop(WAS_FLOAT16, None)
    model.opset_imports.pop(DOMAIN, None)
    RemoveUnusedOpsetsPass()(model)
