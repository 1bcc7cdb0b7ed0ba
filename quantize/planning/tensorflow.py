"""The placement of tf.contrib.quantize. docs/tensorflow.md has it as a table."""

from dataclasses import dataclass

import onnx_ir as ir

from quantize.graph.dataflow import clamp_bounds, neighbours_of, readers_of_weight
from quantize.operators.grid import Grid
from quantize.planning.plan import Placement, Plan, Use, is_fake_quantizer, is_quantized_already
from quantize.planning.spec import Granularity, OwnRange, QuantizationSpec
from quantize.targets.options import DEFAULT_BITS
from rewrites.errors import quoted
from rewrites.layers import BIAS, Weight, weights_of
from rewrites.values import input_of, is_op, optional_input

_LAYERS = ("Conv", "Gemm", "MatMul")
# A quantizer still counts as feeding a node through these.
_TRANSPARENT = ("Reshape", "Flatten", "Identity", "MaxPool", "ReduceMax", "GlobalMaxPool")


@dataclass
class _Match:
    """A layer and what follows it: [bias], [bypass Add], [activation], [Add after the activation]."""

    layer: ir.Node
    bias: ir.Node | None = None
    bypass: ir.Node | None = None
    activation: ir.Node | None = None
    late_bypass: ir.Node | None = None


def place(plan: Plan) -> None:
    matched: set[ir.Node | None] = set()
    unmatched, residual = [], []
    for node in plan.graph.all_nodes():
        weight = _weight_of(node) if node.graph is plan.graph else None
        match = None if weight is None else _match(node)
        if weight is not None and match is not None:
            _place_layer(plan, match, weight)
            matched.update(vars(match).values())
            if match.bias is not None and match.bias is not node and not _has_constant(match.bias):
                residual.append(match.bias.name or "")
        elif weights_of(node) and node not in plan.excluded:
            plan.left_float[node] = "it matches none of tf.contrib.quantize's patterns"
            unmatched.append(node.name or "")
    if unmatched:
        plan.warnings.append(
            f"layers that match none of tf.contrib.quantize's patterns stay float: {quoted(unmatched)}"
        )
    if residual:
        plan.warnings.append(
            f"as in tf.contrib.quantize, an Add after a layer without a bias counts as its bias: {quoted(residual)}"
        )
    for node in plan.graph:
        if is_op(node, "Add", "Mul") and node not in matched and _follows_quantizer(plan, node):
            readers = node.outputs[0].consumers()
            if not (len(readers) == 1 and _is_relu(readers[0])):
                _place_activation(plan, node, f"{node.name}/activation_{node.op_type}_quant", symmetric=False)


def _weight_of(node: ir.Node) -> Weight | None:
    return next((w for w in weights_of(node) if w.layer_input == 1), None) if is_op(node, *_LAYERS) else None


def _is_relu(node: ir.Node) -> bool:
    return clamp_bounds(node) in ((0.0, float("inf")), (0.0, 6.0))


def _readers(node: ir.Node) -> list[ir.Node]:
    """The nodes that read the node's output, looking through existing quantizers."""
    direct = node.outputs[0].consumers()
    return [r for each in direct for r in (_readers(each) if is_fake_quantizer(each) else [each])]


def _activation_after(node: ir.Node) -> ir.Node | None:
    return next((reader for reader in _readers(node) if _is_relu(reader) or is_op(reader, "Identity")), None)


def _adds_after(node: ir.Node) -> list[ir.Node]:
    return [reader for reader in _readers(node) if is_op(reader, "Add")]


def _bias_of(layer: ir.Node) -> ir.Node | None:
    """The node whose output has the bias added: the layer itself, or else any Add after it."""
    return layer if optional_input(layer, BIAS) is not None else next(iter(_adds_after(layer)), None)


def _ends_layer(node: ir.Node | None) -> bool:
    """Whether the node is the bias of a layer."""
    if node is None:
        return False
    layers = (node, *(value.producer() for value in node.inputs if value is not None))
    return any(layer is not None and _weight_of(layer) and _bias_of(layer) is node for layer in layers)


def _bypass_after(bias: ir.Node) -> ir.Node | None:
    """The bypass Add after a bias, if any. An Add that joins two layers belongs to the one at its first input."""
    for add in _adds_after(bias):
        first = input_of(add, 0).producer()
        if _activation_after(add) and (first is bias or not _ends_layer(first)):
            return add
    return None


def _match(layer: ir.Node) -> _Match | None:
    match = _Match(layer, _bias_of(layer))
    match.bypass = None if match.bias is None else _bypass_after(match.bias)
    match.activation = _activation_after(match.bypass or match.bias or layer)
    if match.activation is not None:
        match.late_bypass = next(iter(_adds_after(match.activation)), None)
    is_separable = any(is_op(reader, *_LAYERS) for reader in _readers(layer))
    return match if match.bias or match.activation or is_separable else None


def _scope_of(node: ir.Node, levels_up: int = 0) -> str:
    """The node's scope with a trailing slash, or nothing."""
    return "".join(f"{part}/" for part in (node.name or "").split("/")[: -1 - levels_up])


def _place_layer(plan: Plan, match: _Match, weight: Weight) -> None:
    layer, symmetric = match.layer, plan.options.symmetric
    scope = _scope_of(layer)
    if layer not in plan.excluded:
        placement = plan.placements.get(weight.value) or _place_weight(plan, weight, f"{scope}weights_quant")
        assert placement.uses is not None
        placement.uses.append((weight.reader, weight.reader_input))
    name = f"{_scope_of(layer, levels_up=1) if match.bypass else scope}act_quant"
    _place_activation(plan, match.activation or match.bias or layer, name, symmetric, initial_min=0.0)
    if match.bias is not None and match.bypass is not None and match.bypass not in plan.excluded:
        uses = [(reader, index) for reader, index in match.bias.outputs[0].uses() if reader is match.bypass]
        _place_activation(plan, match.bias, f"{scope}conv_quant", symmetric, uses=uses)
    if (add := match.late_bypass) is not None and not any(map(_is_relu, _readers(add))):
        _place_activation(plan, add, f"{_scope_of(add)}post_activation_bypass_quant", symmetric)


def _place_weight(plan: Plan, weight: Weight, name: str) -> Placement:
    asked, options = plan.asked_of(readers_of_weight(weight.value)), plan.options
    symmetric = options.symmetric if asked.symmetric is None else asked.symmetric
    grid = Grid(
        asked.weight_bits or options.weight_bits or DEFAULT_BITS, narrow_range=True, symmetric=symmetric
    )
    spec = QuantizationSpec(grid, Granularity(weight.axis if asked.per_channel else None))
    return plan.add(Placement(name, weight.value, spec, [], is_weight=True))


def _has_constant(add: ir.Node) -> bool:
    return any(value is not None and value.is_initializer() for value in add.inputs)


def _place_activation(
    plan: Plan,
    producer: ir.Node,
    name: str,
    symmetric: bool,
    initial_min: float = -6.0,
    uses: list[Use] | None = None,
) -> None:
    y = producer.outputs[0]
    if producer in plan.excluded or y in plan.placements or is_quantized_already(y):
        return
    if y.dtype in (ir.DataType.FLOAT, None):
        asked = plan.asked_of(neighbours_of(y))
        bits = asked.activation_bits or plan.options.activation_bits or DEFAULT_BITS
        grid = Grid(bits, symmetric=symmetric if asked.symmetric is None else asked.symmetric)
        plan.add(Placement(name, y, QuantizationSpec(grid, range=OwnRange(low=initial_min)), uses))


def _follows_quantizer(plan: Plan, node: ir.Node) -> bool:
    for index in range(len(node.inputs)):
        reader, position = node, index
        while True:
            x = input_of(reader, position)
            placement, producer = plan.placements.get(x), x.producer()
            if is_fake_quantizer(producer):
                return True
            if placement is not None and (placement.uses is None or (reader, position) in placement.uses):
                return True
            if producer is None or not is_op(producer, *_TRANSPARENT):
                break
            reader, position = producer, 0
    return False
