"""Carries out a plan: each spec becomes a quantizer, the rounding of a bias, or a mark on a node."""

from dataclasses import replace

import onnx_ir as ir

from quantize.graph.bias import round_bias, round_to_scale
from quantize.graph.blocks import join_blocks, split_into_blocks
from quantize.graph.modes import before_step, in_training_only
from quantize.graph.quantizer import Quantizer, RangePolicy, add_fixed_quantizer, add_quantizer, fresh_prefix
from quantize.graph.record import MOVING_AVERAGE_VARIABLES, Record
from quantize.operators.op_types import LAST_VALUE, MOVING_AVG
from quantize.planning.plan import SHARES_GRID, Placement, Plan
from quantize.planning.spec import FixedRange, ImportedRange, OwnRange
from rewrites.builder import Builder
from rewrites.editing import hand_over_output, replace_uses
from rewrites.layers import BIAS
from rewrites.values import input_of, name_of


def insert_quantizers(op: Builder, record: Record, plan: Plan) -> None:
    """Call `thread_state` afterwards."""
    delay = plan.options.quant_delay
    waiting = before_step(op, record, delay) if delay else None

    def delayed(exact: ir.Value, rounded: ir.Value) -> ir.Value:
        return rounded if waiting is None else in_training_only(op, waiting, exact, rounded)

    quantizers = {}
    for x, placement in plan.placements.items():
        uses = list(x.uses()) if placement.uses is None else placement.uses
        with op.scope(placement.name):
            quantizers[x] = _add_with_blocks(op, record, placement)
            y = delayed(x, quantizers[x].result)
        replace_uses(uses, y)
        if placement.uses is None and x.is_graph_output():
            hand_over_output(op, x, y)
    for layer, derived in plan.biases.items():
        bias = input_of(layer, BIAS)
        with op.scope(f"{layer.name}/bias"):
            rounded = round_bias(
                op, bias, quantizers[derived.input], quantizers[derived.weight], derived.may_widen
            )
            layer.replace_input_with(BIAS, delayed(bias, rounded))
    for bias, imported in plan.imported_biases.items():
        uses = list(bias.uses())
        with op.scope(name_of(bias)):
            rounded = round_to_scale(op, bias, op.initializer(f"{bias.name}/scale", imported.scale))
            replace_uses(uses, delayed(bias, rounded))
    for node in plan.sharing:
        node.metadata_props[SHARES_GRID] = "1"


def _add_with_blocks(op: Builder, record: Record, placement: Placement) -> Quantizer:
    x, axis, size = placement.tensor, placement.spec.granularity.axis, placement.spec.granularity.block_size
    if axis is None or size is None:
        return _add(op, record, placement, x, axis)
    quantizer = _add(op, record, placement, split_into_blocks(op, x, axis, size), axis=0)
    join_blocks(op, quantizer.node, x, axis, size)
    return quantizer


def _add(op: Builder, record: Record, placement: Placement, x: ir.Value, axis: int | None) -> Quantizer:
    spec = placement.spec
    # Shape inference stops at operators that it does not know, but a layer with float weights reads floats.
    x.dtype = ir.DataType.FLOAT
    policy = RangePolicy(
        LAST_VALUE if placement.is_weight else MOVING_AVG, collection=MOVING_AVERAGE_VARIABLES
    )

    def with_variables(policy: RangePolicy) -> Quantizer:
        return add_quantizer(op, record, x, spec.grid, axis, policy, fresh_prefix(op, placement.name))

    match spec.range:
        case FixedRange(low, high):
            quantizer = add_fixed_quantizer(op, x, spec.grid, low, high, placement.name)
        case OwnRange(low, high):
            quantizer = with_variables(replace(policy, init_min=low, init_max=high))
        case ImportedRange(lows, highs, imported):
            quantizer = with_variables(replace(policy, is_training=False))
            quantizer.set_range(lows, highs)
            quantizer.mark_as_imported(imported)
    if placement.is_weight:
        quantizer.mark_as_weight()
    if spec.width_is_free:
        quantizer.free_width()
    return quantizer
