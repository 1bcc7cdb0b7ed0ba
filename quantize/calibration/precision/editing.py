"""Carries out a choice of precisions in a training graph."""

from collections.abc import Mapping

import onnx_ir as ir

from quantize.calibration.equalization import remove_equalizer
from quantize.calibration.layers import correctable_layers
from quantize.calibration.options import Form, Precision
from quantize.calibration.precision.rescaling import Rescaling, apply_rescaling
from quantize.calibration.precision.structure import Choice, Structure, activation_quantizers
from quantize.calibration.precision.widening import widen
from quantize.graph.bias import round_bias, rounded_biases
from quantize.graph.dataflow import only_moves_values, quantizer_behind, readers_of_weight
from quantize.graph.dynamic import add_dynamic_quantizer
from quantize.graph.quantizer import Quantizer, quantizers_in, thread_state, unthread_state
from quantize.graph.record import editing_record
from quantize.operators.grid import WIDE_BITS
from quantize.targets.options import DEFAULT_BITS
from quantize.targets.registry import target_of
from quantize.targets.saturation import SAFE_WEIGHT_BITS
from rewrites.builder import Builder
from rewrites.editing import hand_over_output, prune, replace_uses
from rewrites.layers import BIAS, LINEAR_OPS
from rewrites.values import input_of, is_op, optional_input


def apply_choice(
    model: ir.Model, structure: Structure, choice: Choice, rescalings: dict[str, Rescaling]
) -> None:
    """Edit the graph in place. A quantizer that gets 16 bits needs its range measured again."""
    graph, quantizers = model.graph, activation_quantizers(model.graph)
    if not choice.float_junctions:
        for name in choice.widened:
            widen(quantizers[name], target_of(graph).binary_fixed_ranges)
        return
    op = Builder(graph)
    correctable = {layer.node.name: layer for layer in correctable_layers(graph)}
    precisions = choice.precisions(structure)
    with editing_record(graph) as record:
        unthread_state(graph, record)
        _unround_biases(op, {name for name, each in precisions.items() if each in ("float", "dynamic")})
        use_all_bits({name for name, each in precisions.items() if each == "float"}, graph)
        written = {structure.layers[name].output for name in choice.integer_layers}
        for number in choice.float_junctions:
            junction = structure.junctions[number]
            for name in junction.quantizers:
                if name not in written:
                    readers = choice.integer_layers.intersection(junction.edges.get(name, ()))
                    _keep_only_for(op, quantizers[name], readers)
        for name, form in choice.forms.items():
            layers = [
                correctable[layer]
                for layer in choice.integer_layers
                if form == "rescaled" and name in structure.layers[layer].quantizers
            ]
            if form == "rescaled":
                apply_rescaling(op, record, quantizers[name], layers, rescalings[name])
            else:
                _change_form(op, quantizers[name], form)
        prune(graph, keep=record.originals.values())
        thread_state(graph, record)
        _remove_idle_equalizers(graph, precisions)
        prune(graph, keep=record.originals.values())


def remove_quantizers(graph: ir.Graph, quantizers: list[Quantizer]) -> None:
    """Let these activations stay float, and so the layers that read them."""
    op = Builder(graph)
    with editing_record(graph) as record:
        unthread_state(graph, record)
        layers = (node for node in graph if is_op(node, *LINEAR_OPS))
        _unround_biases(
            op, {each.name or "" for each in layers if quantizer_behind(input_of(each, 0)) in quantizers}
        )
        for quantizer in quantizers:
            _keep_only_for(op, quantizer, frozenset())
        prune(graph, keep=record.originals.values())
        thread_state(graph, record)


def _keep_only_for(op: Builder, quantizer: Quantizer, layers: frozenset[str]) -> None:
    """Let all readers but these layers, and the moves on the way to them, read the quantizer's input."""

    def leads_to_layer(node: ir.Node) -> bool:
        moves = only_moves_values(node) or is_op(node, "Relu")
        readers = (reader for y in node.outputs for reader in y.consumers()) if moves else ()
        return node.name in layers or any(map(leads_to_layer, readers))

    replace_uses([use for use in quantizer.y.uses() if not leads_to_layer(use.node)], quantizer.x)
    if quantizer.y.is_graph_output():
        hand_over_output(op, quantizer.y, quantizer.x)


def _change_form(op: Builder, quantizer: Quantizer, form: Form) -> None:
    if form == "16-bit":
        quantizer.set_width(WIDE_BITS)
    elif form == "dynamic":
        uses = tuple(quantizer.y.uses())
        name = f"{quantizer.x.name}/dynamic_quant"
        replace_uses(uses, add_dynamic_quantizer(op, quantizer.x, quantizer.grid, name))


def _unround_biases(op: Builder, layers: set[str]) -> None:
    """Give these layers float biases. A weight that they share gets the floor of the other layers' biases alone."""
    unrounded = {each.rounded: each.bias for each in rounded_biases(op.graph)}
    by_weight: dict[Quantizer | None, list[ir.Node]] = {}
    for node in op.graph:
        if optional_input(node, BIAS) in unrounded:
            by_weight.setdefault(quantizer_behind(input_of(node, 1)), []).append(node)
    for weight, nodes in by_weight.items():
        if weight is None or not any(node.name in layers for node in nodes):
            continue
        weight.remove_floor()
        for node in nodes:
            bias, x = unrounded[input_of(node, BIAS)], quantizer_behind(input_of(node, 0))
            if node.name not in layers and x is not None:
                with op.scope(f"{node.name}/bias"):
                    bias = round_bias(op, bias, x, weight)
            node.replace_input_with(BIAS, bias)


def use_all_bits(float_layers: set[str], graph: ir.Graph) -> None:
    """A weight that was held to 7 bits for an integer kernel gets 8 if no such kernel reads it."""
    for quantizer in quantizers_in(graph):
        if quantizer.is_weight and quantizer.width_is_free and quantizer.grid.num_bits == SAFE_WEIGHT_BITS:
            readers = [
                node for node in readers_of_weight(quantizer.result) if not is_op(node, "Transpose", "Gather")
            ]
            if readers and all(node.name in float_layers for node in readers):
                quantizer.set_width(DEFAULT_BITS)


def _remove_idle_equalizers(graph: ir.Graph, precisions: Mapping[str, Precision]) -> None:
    """A Mul that evened out an input's channels only costs time if all its layers compute in float."""
    layers = {
        layer.node: layer
        for layer in correctable_layers(graph)
        if precisions.get(layer.node.name or "") == "float"
    }
    for x in dict.fromkeys(input_of(node, 0) for node in layers):
        if all(node in layers for node in x.consumers()):
            remove_equalizer(x, [layers[node] for node in x.consumers()])
