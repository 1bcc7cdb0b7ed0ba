"""Which tensors a deployment target wants rounded, operator by operator.

Layers read integers. A tensor is rounded for all its readers only where an integer kernel writes it, so masks,
normalizations and shape arithmetic never meet a quantizer.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir

from quantize.graph import dataflow
from quantize.planning.plan import Plan, is_fake_quantizer
from quantize.planning.planner import Planner
from quantize.planning.spec import PER_TENSOR
from quantize.targets.options import DEFAULT_BITS
from quantize.targets.saturation import ANY_BYTES
from quantize.targets.target import Target
from rewrites.builder import DOMAIN
from rewrites.fused import has_definition
from rewrites.layers import (
    BIAS,
    LINEAR_OPS,
    NORMALIZATIONS,
    WEIGHTED_OPS,
    is_learned,
    stored_behind,
    weights_of,
)
from rewrites.topology import only_reader
from rewrites.values import input_of, is_float, is_op, required_inputs


def _layer(planner: Planner, node: ir.Node) -> None:
    weights = weights_of(node)
    if not weights:
        return _product_of_activations(planner, node)
    x = planner.activation(node, 1 - weights[0].layer_input)
    weight = planner.weight(node, weights[0], ANY_BYTES if x is None else x.spec.grid)
    if is_op(node, *planner.target.integer_biases) and weights[0].layer_input == 1:
        planner.bias(node, x, weight)
    is_transposed = weights[0].reader is not node
    needs_group = planner.conventions.integers_everywhere and not planner.conventions.lacks_floats
    if needs_group and is_transposed and weight.spec.granularity == PER_TENSOR:
        planner.plan.share(weights[0].reader, weight)
    _output_of_layer(planner, node)


def _output_of_layer(planner: Planner, node: ir.Node) -> None:
    needed = not planner.conventions.propagates_pairs or planner.wants_integers_from(node)
    if is_op(node, *planner.target.integer_outputs) and needed and node.outputs[0] not in planner.residuals:
        _output(planner, node)


def _output(planner: Planner, node: ir.Node) -> None:
    """Quantize the node's output, unless it feeds a Concat whose inputs the export rounds to one shared scale."""
    reader = only_reader(dataflow.after_clamps(node.outputs[0]))
    if reader is None or not _rounds_its_inputs(planner, reader):
        planner.output(node)


def _rounds_its_inputs(planner: Planner, node: ir.Node) -> bool:
    shares = planner.target.shares_concat_grids and is_op(node, "Concat")
    return shares and node not in planner.plan.excluded and planner.wants_integers_from(node)


def _product_of_activations(planner: Planner, node: ir.Node) -> None:
    left_float = planner.plan.left_float
    if is_fake_quantizer(dataflow.origin_of(input_of(node, 1))):
        planner.activation(node, 0)
    elif node in planner.attention and not planner.conventions.lacks_floats:
        left_float[node] = "attention weights are too small for an 8-bit grid"
    elif not is_op(node, "MatMul", "Gemm"):
        left_float[node] = "its weight is computed at run time"
    elif not all(input_of(node, index).dtype == ir.DataType.FLOAT for index in (0, 1)):
        left_float[node] = "its inputs are not known to be float32"
    elif planner.conventions.lacks_floats:
        planner.activation(node, 0)
        planner.narrow_operand(node)
    elif (
        not planner.conventions.multiplies_wide_activations
        and (planner.options.activation_bits or 0) > DEFAULT_BITS
    ):
        left_float[node] = "there is no kernel for a product of two 16-bit tensors"
    else:
        planner.activation(node, 0)
        planner.activation(node, 1)
    if node not in left_float:
        _output_of_layer(planner, node)


def _has_integer_inputs(planner: Planner, node: ir.Node) -> bool:
    inputs, conventions = dataflow.data_inputs(node), planner.conventions
    has_some = any(x in planner.quantized for x in inputs)
    if conventions.lacks_floats:
        return has_some and all(x.dtype == ir.DataType.FLOAT for x in inputs)
    takes_constants = conventions.integers_everywhere and has_some
    return all(x in planner.quantized or (takes_constants and is_learned(x)) for x in inputs)


def _integer_op(planner: Planner, node: ir.Node) -> None:
    if _rounds_its_inputs(planner, node):
        _output(planner, node)
    elif _has_integer_inputs(planner, node) and planner.wants_integers_from(node):
        sources = [planner.quantized[x] for x in dataflow.data_inputs(node) if x in planner.quantized]
        widest = max((each.spec.grid for each in sources), key=lambda grid: grid.num_bits)
        for index in dataflow.data_positions(node):
            if not is_learned(node.inputs[index]):
                planner.activation(node, index)
            elif index == BIAS and is_op(node, *NORMALIZATIONS) and not planner.conventions.lacks_floats:
                planner.bias(node, sources[0], planner.plan.placements[input_of(node, 1)])
            else:
                planner.constant(node, index, widest)
        _output(planner, node)


def _residual(planner: Planner, node: ir.Node) -> None:
    """Quantize only the Add's skip input, so that the layer, the Add and the activation after it fuse."""
    skip_input = 1 if node.inputs[0] in planner.residuals else 0
    planner.activation(node, skip_input)
    planner.plan.fused.add(node)
    if is_op(node, *planner.target.integer_ops) and planner.wants_integers_from(node):
        _output(planner, node)


def _move(planner: Planner, node: ir.Node) -> None:
    source = planner.quantized.get(input_of(node, 0))
    if source is not None and planner.wants_integers_from(node):
        planner.plan.share(node, source)
        planner.quantized.update((y, source) for y in node.outputs if y.dtype is None or is_float(y))


def _weights_only(planner: Planner, node: ir.Node) -> None:
    for weight in weights_of(node):
        planner.weight(node, weight, None)
    if planner.only_weights:
        return
    if node.graph is not planner.plan.graph:
        planner.plan.left_float[node] = "inside If, Loop or Scan only the weights are integers"
    elif not is_op(node, "Gather"):
        planner.plan.left_float[node] = "it has no integer kernel, so only its weights are integers"


def _has_computed_weight(planner: Planner, node: ir.Node) -> bool:
    return node not in planner.attention and bool(stored_behind(node))


def _computed_weight(planner: Planner, node: ir.Node) -> None:
    for weight in stored_behind(node):
        planner.weight(weight.reader, weight, None)
    planner.plan.left_float[node] = "its weight is computed at run time, from a tensor stored as integers"


def _encodes_positions(planner: Planner, node: ir.Node) -> bool:
    return node in planner.position_encodings


def _position_encoding(planner: Planner, node: ir.Node) -> None:
    planner.plan.left_float[node] = "it depends only on positions and lengths"


def _is_refused(planner: Planner, node: ir.Node) -> bool:
    return node in planner.refused


def _refused(planner: Planner, node: ir.Node) -> None:
    for weight in weights_of(node):
        planner.weight(node, weight, None)


def _float_weights(planner: Planner, node: ir.Node) -> None:
    planner.plan.left_float[node] = f"{planner.target.name} cannot load its weights as integers"


def _integer_lookup(planner: Planner, node: ir.Node) -> None:
    """Quantize a Gather's table. The rows share its scale if it is per tensor and the next operator can read it."""
    _weights_only(planner, node)
    table, bits = planner.plan.placements[input_of(node, 0)], planner.options.activation_bits or DEFAULT_BITS
    fits = table.spec.grid.num_bits == bits or planner.conventions.lacks_floats
    if table.spec.granularity == PER_TENSOR and fits:
        planner.plan.share(node, table)
        planner.quantized[node.outputs[0]] = table
    else:
        planner.output(node)


@dataclass(frozen=True)
class PlacementRule:
    """A rule that calls `place` on each node of these op types for which `applies` is true."""

    op_types: Collection[str]
    place: Callable[[Planner, ir.Node], None]
    applies: Callable[[Planner, ir.Node], bool] = lambda planner, node: True
    # A rule that rounds activations is skipped in bodies of If, Loop and Scan, and if only weights are quantized.
    rounds_activations: bool = True


def _has_weights(_: Planner, node: ir.Node) -> bool:
    return bool(weights_of(node))


def rules_for(target: Target) -> list[PlacementRule]:
    """The target's table. A node takes the first rule that applies, and stays float if none does."""
    conventions = target.conventions
    lookups = ["Gather"] if conventions.integers_everywhere else []
    # A Relu keeps its input's scale and zero point, as 0 is always exact. But no runtime moves a pair past one.
    rectifiers = [] if conventions.propagates_pairs else ["Relu"]
    return [
        PlacementRule(WEIGHTED_OPS, _position_encoding, _encodes_positions, rounds_activations=False),
        PlacementRule(target.float_weights, _float_weights, _has_weights, rounds_activations=False),
        PlacementRule(LINEAR_OPS, _computed_weight, _has_computed_weight, rounds_activations=False),
        PlacementRule((*WEIGHTED_OPS, *dataflow.MOVING_OPS, "Relu"), _refused, _is_refused),
        PlacementRule(target.layers, _layer),
        PlacementRule(lookups, _integer_lookup, _has_weights),
        PlacementRule(WEIGHTED_OPS, _weights_only, _has_weights, rounds_activations=False),
        PlacementRule(
            ["Add"], _residual, lambda planner, node: not planner.residuals.isdisjoint(node.inputs)
        ),
        PlacementRule(dataflow.MOVING_OPS, _move, lambda _, node: dataflow.only_moves_values(node)),
        PlacementRule(rectifiers, _move),
        PlacementRule(target.integer_ops, _integer_op, Planner.can_stay_integer),
    ]


def place(plan: Plan, target: Target) -> None:
    planner, rules = Planner(plan, target), rules_for(target)
    for_weights = [rule for rule in rules if not rule.rounds_activations]
    for node in (node for node in plan.graph.all_nodes() if node not in plan.excluded):
        rounds_activations = node.graph is plan.graph and not planner.only_weights
        for rule in rules if rounds_activations else for_weights:
            if is_op(node, *rule.op_types) and rule.applies(planner, node):
                rule.place(planner, node)
                break
    if planner.only_weights:
        return
    for node in plan.graph:
        if node not in plan.excluded and (reason := _reason_for_float(planner, node)):
            plan.left_float.setdefault(node, reason)
    if target.conventions.lacks_floats:
        # What depends on shapes alone is computed once, when the file is loaded.
        content = dataflow.computed_from(plan.graph, required_inputs(plan.graph))
        plan.left_float = {node: why for node, why in plan.left_float.items() if node.outputs[0] in content}


def _reason_for_float(planner: Planner, node: ir.Node) -> str | None:
    """Why a node that no rule took computes in float. None if it does not, or computes nothing."""
    if node.domain == "com.microsoft.nchwc":
        return (
            "onnxruntime laid it out for one processor; quantize the original, or save at ORT_ENABLE_EXTENDED"
        )
    if node.domain not in ("", DOMAIN):
        return "it has no integer kernel" if has_definition(node) else "onnx-qat has no rule for its domain"
    y = dataflow.after_clamps(node.outputs[0])
    if node in planner.refused and not (dataflow.clamp_bounds(node) and y in planner.plan.placements):
        return planner.refused[node]
    if planner.conventions.lacks_floats and not is_float(y) and any(x and is_float(x) for x in node.inputs):
        return "it has no integer kernel"
    if node.domain or not is_float(y) or dataflow.only_moves_values(node) or is_op(node, *LINEAR_OPS):
        return None
    reader = only_reader(y)
    if (
        node in planner.plan.sharing
        or node in planner.plan.fused
        or (reader and _rounds_its_inputs(planner, reader))
    ):
        return None
    rounded = y in planner.plan.placements
    if dataflow.clamp_bounds(node):
        return None if rounded else "no layer reads its result"
    if not planner.can_stay_integer(node):
        return "it has no integer kernel"
    if not _has_integer_inputs(planner, node) and not _rounds_its_inputs(planner, node):
        return "an input of it is float"
    return None if rounded else "no layer reads its result"
