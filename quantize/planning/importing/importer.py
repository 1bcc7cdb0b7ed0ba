"""Replaces each Q/DQ pair of a model by a planned, frozen quantizer with the same scale and zero point."""

import logging
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantize.graph.dataflow import KNOWN_RANGES, clamp_bounds, readers_of_weight
from quantize.graph.qdq import is_qdq_op
from quantize.planning.importing.qdq_regions import QdqRegion, qdq_regions_in
from quantize.planning.importing.scaled_weights import spell_as_dequantize
from quantize.planning.plan import Placement, Plan
from quantize.planning.spec import Granularity, ImportedBiasSpec, ImportedRange, QuantizationSpec
from quantize.targets.options import RewriteOptions
from quantize.targets.target import Target
from rewrites.builder import Builder
from rewrites.editing import prune, replace_value
from rewrites.inference import infer_shapes
from rewrites.layers import LINEAR_OPS, weights_of
from rewrites.passes.fold_constants import fold_constants
from rewrites.values import Array, array_of, input_of, is_op

logger = logging.getLogger("onnx_qat")

CAME_FLOAT = "it is float in the model as it came"


def import_plan(model: ir.Model, target: Target, options: RewriteOptions) -> Plan | None:
    """Plan a flattened QDQ model, which is modified in place.

    Returns None if the model has no parameters to import, or if the options or the target need other ones.
    """
    graph = model.graph
    spell_as_dequantize(graph)
    if not any(is_qdq_op(node, "DequantizeLinear") for node in graph):
        return None
    fold_constants(model, keep_qdq=True)
    infer_shapes(model)
    regions = list(qdq_regions_in(graph))
    if options.activation_bits is None:
        regions = [replace(region, is_widened=_is_too_narrow(region, target)) for region in regions]
    rounded = [region for region in regions if not region.is_bias]
    if not rounded:
        return None
    if (reason := _reason_to_start_anew(rounded, target, options)) is not None:
        logger.warning("the model's own scales are not kept, as %s", reason)
        return None
    importer = _Importer(Plan(graph, options, {}, {}))
    for region in regions:
        importer.take_out(region)
    prune(graph)
    graph.sort()
    infer_shapes(model)
    plan = importer.plan
    if not target.integer_biases:
        plan.imported_biases.clear()
    for node in graph.all_nodes():
        if any(weight.value not in plan.placements for weight in weights_of(node)):
            plan.left_float[node] = CAME_FLOAT
        elif is_qdq_op(node, "DequantizeLinear") or node.op_type.startswith("QLinear"):
            plan.left_float[node] = (
                "its integers cannot be simulated, so it stays as it is and passes no gradient"
            )
    return plan


def _is_too_narrow(region: QdqRegion, target: Target) -> bool:
    """Whether the target lacks the width that an activation's Clip leaves. It can still run the Clip."""
    keeps_clip = not region.source.is_initializer() and region.stored.axis is None
    return (
        keeps_clip and region.first_clamp is not None and region.grid.num_bits not in target.activation_bits
    )


def _reason_to_start_anew(regions: list[QdqRegion], target: Target, options: RewriteOptions) -> str | None:
    if target.conventions.follows_tensorflow or options.rules or options.skip or options.scope:
        return "the options place the quantizers anew"
    activations = [each for each in regions if not each.source.is_initializer()]
    weights = [each for each in regions if each.source.is_initializer() and array_of(each.source).ndim > 1]
    for asked, found in ((options.weight_bits, weights), (options.activation_bits, activations)):
        # The model's inputs keep 8 bits, and 8-bit weights may have been limited to 7 to avoid saturation.
        widths = {each.grid.num_bits for each in found}
        if asked is None:
            continue
        narrowest = (7, 8) if asked == 8 else (asked,)
        if not widths or min(widths) not in narrowest or max(widths) > max(asked, 8):
            return f"{asked} bits were asked for"
    block_sizes = {each.stored.block_size for each in weights}
    if options.block_size is not None and options.block_size not in block_sizes:
        return f"blocks of {options.block_size} were asked for"
    if options.float8 and not all(each.grid.is_float8 for each in regions):
        return "float8 was asked for"
    if options.symmetric and not all(each.grid.signed for each in activations):
        return "they are not symmetric"
    if not all(_can_run(target, each) for each in regions):
        return f"{target.name} cannot run them"
    return None


def _can_run(target: Target, region: QdqRegion) -> bool:
    stored, grid, is_activation = region.stored, region.grid, not region.source.is_initializer()
    if is_activation and not (
        grid.num_bits in target.activation_bits
        and not (target.activations == "unsigned" and stored.dtype.is_signed())
    ):
        return False
    if target.conventions.runs_any_parameters:
        return True
    if (target.activations == "signed" and not grid.signed) or (grid.is_float8 and not target.float8):
        return False
    if is_activation:
        return stored.axis is None and (not target.binary_fixed_ranges or _has_binary_scale(region))
    readers = [node for end in region.ends for node in readers_of_weight(end.outputs[0])]
    if stored.block_size is not None:
        return stored.block_size in target.block_sizes and grid.num_bits in target.block_bits
    per_tensor_only = any(is_op(node, *target.unsigned_weights) for node in readers)
    fits = grid.num_bits <= max(target.weight_bits) or not any(is_op(node, *LINEAR_OPS) for node in readers)
    loads = not any(is_op(node, *target.float_weights) for node in readers)
    return fits and loads and not (per_tensor_only and stored.axis is not None)


def _has_binary_scale(region: QdqRegion) -> bool:
    """Whether the region has the fixed power-of-two scale that a 16-bit Sigmoid or Tanh needs. Others always pass."""
    writer, stored = region.source.producer(), region.stored
    if region.grid.num_bits < 16 or writer is None or not is_op(writer, "Sigmoid", "Tanh"):
        return True
    low, high = KNOWN_RANGES[writer.op_type]
    scale = (high - low) / (1 << 16)
    return bool(stored.scale == scale and stored.zero_point == stored.levels[0] - low / scale)


class _Importer:
    def __init__(self, plan: Plan) -> None:
        self.plan, self._op = plan, Builder(plan.graph)
        # A weight that several nodes read with the same scale and zero point stays one tensor.
        self._weights: dict[tuple[object, ...], ir.Value] = {}

    def take_out(self, region: QdqRegion) -> None:
        op, start, first_clamp = self._op, region.start, region.first_clamp
        x = self._constant(region) if region.source.is_initializer() else self._activation(region)
        if region.is_stored:
            start.replace_input_with(0, x)
        else:
            replace_value(op, (first_clamp or start).outputs[0], x)
        for node in region.inner:
            if node is not first_clamp:
                self._move_floats(node, region, self.plan.placements[x])
        for end in region.ends:
            replace_value(op, end.outputs[0], input_of(end, 0))

    def _constant(self, region: QdqRegion) -> ir.Value:
        source, stored = region.source, region.stored
        key = (source, region.used_levels, *stored.key)
        if key not in self._weights:
            numbers = stored.dequantized(array_of(source)) if region.is_stored else array_of(source)
            if region.first_clamp is not None:
                # Such floats are left over from training. Only their levels are the model, and fit to teach it.
                scale, zero_point = stored.against(numbers.shape)
                numbers = stored.dequantized(
                    np.clip(np.rint(numbers / scale) + zero_point, *region.used_levels)
                )
            x = self._weights[key] = self._op.initializer(f"{source.name}/float32", numbers)
            if region.is_bias:
                self.plan.imported_biases[x] = ImportedBiasSpec(stored.scale)
            else:
                self._place(f"{source.name}/weights_quant", x, region)
        return self._weights[key]

    def _activation(self, region: QdqRegion) -> ir.Value:
        """Plan an activation's quantizer. A Clip keeps its clamp in the float model, as it may stand for a Relu."""
        op, source = self._op, region.source
        with op.scope(f"{source.name}/imported"):
            if region.stored.axis is None:
                x = op.Clip(source, *self._bounds(region, region.used_levels, f"{source.name}/imported"))
            else:
                x = op.Identity(source)
        self._place(f"{source.name}/act_quant", x, region)
        return x

    def _bounds(self, region: QdqRegion, levels: tuple[float, float], name: str) -> list[ir.Value]:
        ends: Array = region.stored.dequantized(np.clip(levels, *region.stored.levels))
        return [
            self._op.initializer(f"{name}/{label}", end)
            for label, end in zip(("min", "max"), ends, strict=True)
        ]

    def _place(self, name: str, x: ir.Value, region: QdqRegion) -> None:
        stored, grid = region.stored, region.grid
        granularity = Granularity(stored.axis)
        if stored.block_size is not None and stored.axis is not None:
            # The file names the axis of the blocks, and we name that of the channels.
            granularity = Granularity(1 - stored.axis, stored.block_size)
        spec = QuantizationSpec(grid, granularity, ImportedRange(*stored.range_on(grid)))
        self.plan.add(Placement(name, x, spec, None, x.is_initializer(), note="imported"))

    def _move_floats(self, node: ir.Node, region: QdqRegion, placement: Placement) -> None:
        levels = clamp_bounds(node)
        if (
            levels is not None
            and levels[0] == region.stored.zero_point
            and levels[1] >= region.used_levels[1]
        ):
            # Values are known to stay on their grid across a Relu, so its readers keep their integer kernels.
            node.op_type = "Relu"
            node.resize_inputs(1)
        elif levels is not None:
            node.resize_inputs(3)
            for index, bound in enumerate(self._bounds(region, levels, node.name or ""), 1):
                node.replace_input_with(index, bound)
        elif is_op(node, "Pad") and len(node.inputs) > 2:
            node.replace_input_with(2, None)
        for y in node.outputs:
            if y.dtype != ir.DataType.INT64:
                y.type = ir.TensorType(ir.DataType.FLOAT)
        self.plan.share(node, placement)
