"""From a float model to its training graph: normalize, plan, then put the plan's quantizers in."""

import logging
from dataclasses import asdict, dataclass, replace

import onnx_ir as ir

from quantize.graph.bias import round_bias, round_to_scale
from quantize.graph.blocks import join_blocks, split_into_blocks
from quantize.graph.files import LOWEST_OPSET
from quantize.graph.modes import before_step, in_training_only
from quantize.graph.quantizer import (
    Quantizer,
    RangePolicy,
    add_fixed_quantizer,
    add_quantizer,
    fresh_prefix,
    thread_state,
)
from quantize.graph.record import MOVING_AVERAGE_VARIABLES, TRAINABLE_VARIABLES, Record, editing_record
from quantize.operators.op_types import LAST_VALUE, MOVING_AVG
from quantize.planning import live_batch_norm, rules, tensorflow
from quantize.planning.importing.importer import CAME_FLOAT, import_plan
from quantize.planning.plan import OUT_OF_SCOPE, SHARES_GRID, SKIPPED, Placement, Plan
from quantize.planning.selection import Selector
from quantize.targets.built_in import BUILT_IN, TENSORFLOW
from quantize.targets.limits import check_model, fitted_options
from quantize.targets.options import RewriteOptions
from quantize.targets.registry import target_named
from rewrites.builder import Builder
from rewrites.collector import collector_paused
from rewrites.editing import hand_over_output, prune, replace_uses
from rewrites.errors import QuantizeError
from rewrites.layers import BIAS, LINEAR_OPS, parameters_of, weights_of
from rewrites.passes.fold_batch_norm import BatchNorm, fold_batch_norms
from rewrites.passes.normalize import flatten, simplify
from rewrites.values import input_of, is_op, name_of, rank_of

logger = logging.getLogger("onnx_qat")


@dataclass
class Planned:
    """A normalized model, with the plan for it and the batch normalizations whose statistics will train."""

    model: ir.Model
    plan: Plan
    live_norms: list[BatchNorm]


def make_plan(model: ir.Model, options: RewriteOptions) -> Planned:
    """Normalize the model, which is spent, and decide what to quantize."""
    target, record = target_named(options.target), Record.of(model.graph)
    options = fitted_options(target, options)
    if record.target not in (None, options.target):
        raise QuantizeError(
            f"the graph was prepared for '{record.target}', not '{options.target}'; start from the float model"
        )
    live_norms, warnings = [], []
    if record.target is None:
        # For tf.contrib.quantize, an Identity node is an activation.
        model = flatten(model, LOWEST_OPSET, keep_identities=target is TENSORFLOW)
        warnings = check_model(target, model.graph)
        if not record.stored_names() and (imported := import_plan(model, target, options)) is not None:
            imported.warnings += warnings
            return Planned(model, imported, [])
        simplify(model, record.stored_names())
        live_norms = fold_batch_norms(Builder(model.graph), all_live=options.batch_norm == "live")
    selector = Selector(model.graph)
    settings = selector.settings(options)
    excluded = dict.fromkeys(selector.outside(options.scope), OUT_OF_SCOPE)
    excluded |= {node: SKIPPED for node, each in settings.items() if each.skip}
    if record.target is not None:
        # A second rewrite only sees the nodes that lay outside the scope of the first.
        pending = set(record.out_of_scope)
        excluded |= {node: "" for node in model.graph.all_nodes() if node.name not in pending}
    plan = Plan(model.graph, options, excluded, settings, warnings=warnings)
    if target is TENSORFLOW:
        tensorflow.place(plan)
    else:
        rules.place(plan, target)
    if options.freeze_bn_delay is not None and not live_norms:
        plan.warnings.append("freeze_bn_delay has no effect, as no batch normalization is live")
    plan.left_float |= {node: reason for node, reason in excluded.items() if reason and weights_of(node)}
    return Planned(model, plan, live_norms)


@collector_paused()
def rewrite(model: ir.Model, options: RewriteOptions, completes_imports: bool = False) -> ir.Model:
    """The training graph of a model, which is spent. It `completes_imports` by quantizing their float layers."""
    was_rewritten = Record.of(model.graph).target is not None
    planned = make_plan(model, options)
    plan, graph = planned.plan, planned.model.graph
    for warning in plan.warnings:
        logger.warning("%s", warning)
    if was_rewritten and not plan.placements:
        logger.warning("the graph has its quantizers already, and keeps their settings")
        return planned.model
    op = Builder(graph)
    with editing_record(graph) as record:
        _remember(record, plan)
        folded = [live_batch_norm.folded_parameters(norm) for norm in planned.live_norms]
        _insert_quantizers(op, record, plan)
        for norm, initializers in zip(planned.live_norms, folded, strict=True):
            live_batch_norm.make_live(op, record, norm, initializers, options.freeze_bn_delay)
        thread_state(graph, record)
        prune(graph)
    layers = [node for node, why in plan.left_float.items() if why == CAME_FLOAT and is_op(node, *LINEAR_OPS)]
    if completes_imports and layers:
        return _complete(planned.model, layers, options)
    return planned.model


def _complete(model: ir.Model, layers: list[ir.Node], options: RewriteOptions) -> ir.Model:
    logger.warning(
        "the model keeps its grids, and its float layers (%d, such as '%s') get new ones; "
        "to leave them float, give a teacher, or prepare and export it as stages",
        len(layers),
        layers[0].name,
    )
    with editing_record(model.graph) as record:
        record.out_of_scope = [node.name or "" for node in layers]
    return rewrite(model, options)


def _remember(record: Record, plan: Plan) -> None:
    for node in plan.graph.all_nodes():
        if node.name in record.out_of_scope and node not in plan.excluded:
            record.left_float.pop(node.name, None)
    record.target = plan.options.target
    record.profile = None if record.target in BUILT_IN else asdict(target_named(record.target))
    record.left_float |= {node.name or "": reason for node, reason in plan.left_float.items()}
    record.out_of_scope = [node.name or "" for node, why in plan.excluded.items() if why == OUT_OF_SCOPE]
    # Another tool may have left a Reshape between a weight and its layer.
    imported = [
        x for x, each in plan.placements.items() if each.imported and each.is_weight and (rank_of(x) or 0) > 1
    ]
    record.add_to(
        TRAINABLE_VARIABLES, *map(name_of, (*parameters_of(plan.graph), *imported, *plan.bias_scales))
    )


def _insert_quantizers(op: Builder, record: Record, plan: Plan) -> None:
    delay = plan.options.quant_delay
    waiting = before_step(op, record, delay) if delay else None

    def delayed(exact: ir.Value, rounded: ir.Value) -> ir.Value:
        return rounded if waiting is None else in_training_only(op, waiting, exact, rounded)

    quantizers = {}
    for placement in plan.placements.values():
        x = placement.tensor
        uses = list(x.uses()) if placement.uses is None else placement.uses
        with op.scope(placement.name):
            quantizers[placement], rounded = _round(op, record, placement)
            y = delayed(x, rounded)
        replace_uses(uses, y)
        if placement.uses is None and x.is_graph_output():
            hand_over_output(op, x, y)
    for derived in plan.biases:
        bias = input_of(derived.layer, BIAS)
        with op.scope(f"{derived.layer.name}/bias"):
            rounded = round_bias(op, bias, quantizers[derived.input], quantizers[derived.weight])
            derived.layer.replace_input_with(BIAS, delayed(bias, rounded))
    for bias, scale in plan.bias_scales.items():
        uses = list(bias.uses())
        with op.scope(name_of(bias)):
            replace_uses(
                uses, delayed(bias, round_to_scale(op, bias, op.initializer(f"{bias.name}/scale", scale)))
            )
    for node in plan.sharing:
        node.metadata_props[SHARES_GRID] = "1"


def _round(op: Builder, record: Record, placement: Placement) -> tuple[Quantizer, ir.Value]:
    """The placement's quantizer, and its rounded tensor."""
    x, axis = placement.tensor, placement.axis
    if placement.block_size is None or axis is None:
        quantizer = _add(op, record, placement)
        return quantizer, quantizer.y
    rows = split_into_blocks(op, x, axis, placement.block_size)
    quantizer = _add(op, record, replace(placement, tensor=rows, axis=0))
    return quantizer, join_blocks(op, quantizer, x, axis)


def _add(op: Builder, record: Record, placement: Placement) -> Quantizer:
    x, grid = placement.tensor, placement.grid
    # Shape inference stops at operators that it does not know, but a layer with float weights reads floats.
    x.dtype = ir.DataType.FLOAT
    if placement.fixed_range is not None:
        quantizer = add_fixed_quantizer(op, x, grid, *placement.fixed_range, placement.name)
    else:
        op_type = LAST_VALUE if placement.is_weight else MOVING_AVG
        policy = RangePolicy(
            op_type,
            *placement.initial_range,
            is_training=not placement.imported,
            collection=MOVING_AVERAGE_VARIABLES,
        )
        quantizer = add_quantizer(
            op, record, x, grid, placement.axis, policy, fresh_prefix(op, placement.name)
        )
    if placement.imported is not None:
        low, high, imported = placement.imported
        quantizer.set_range(low, high)
        quantizer.mark_as_imported(imported)
    if placement.is_weight:
        quantizer.mark_as_weight()
    if placement.width_is_free:
        quantizer.free_width()
    return quantizer
