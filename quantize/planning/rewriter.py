"""From a float model to its training graph: normalize, plan, then put the plan's quantizers in."""

import logging
from dataclasses import asdict, dataclass

import onnx_ir as ir

from quantize.graph.files import LOWEST_OPSET
from quantize.graph.quantizer import (
    thread_state,
)
from quantize.graph.record import TRAINABLE_VARIABLES, Record, editing_record
from quantize.planning import live_batch_norm, rules, tensorflow
from quantize.planning.importing.importer import CAME_FLOAT, import_plan
from quantize.planning.insertion import insert_quantizers
from quantize.planning.integer_chips import adapt_to_integers
from quantize.planning.language import options_for_language
from quantize.planning.plan import OUT_OF_SCOPE, SKIPPED, Plan
from quantize.planning.selection import Selector
from quantize.planning.spec import ImportedRange
from quantize.targets.built_in import BUILT_IN
from quantize.targets.limits import check_model, fitted_options
from quantize.targets.options import RewriteOptions
from quantize.targets.registry import target_named
from rewrites.builder import Builder
from rewrites.collector import collector_paused
from rewrites.editing import prune
from rewrites.errors import QuantizeError
from rewrites.layers import LINEAR_OPS, parameters_of, weights_of
from rewrites.passes.fold_batch_norm import BatchNorm, fold_batch_norms
from rewrites.passes.integer_forms import FORMS_OPSET, opset_for_forms
from rewrites.passes.normalize import flatten, simplify
from rewrites.passes.tie_tables import TieTablesPass
from rewrites.values import is_op, name_of, rank_of

logger = logging.getLogger("onnx_qat")


@dataclass
class Planned:
    """A normalized model, with the plan for it and the batch normalizations whose statistics will train."""

    model: ir.Model
    plan: Plan
    live_norms: list[BatchNorm]


def make_plan(model: ir.Model, options: RewriteOptions, has_data: bool = True) -> Planned:
    """Normalize the model and decide what to quantize. The given model must not be used afterwards."""
    target, record = target_named(options.target), Record.of(model.graph)
    options = fitted_options(target, options)
    if record.target not in (None, options.target):
        raise QuantizeError(
            f"the graph was prepared for '{record.target}', not '{options.target}'; start from the float model"
        )
    live_norms, warnings = [], []
    if record.target is None:
        # For tf.contrib.quantize, an Identity node is an activation.
        conventions = target.conventions
        opset = FORMS_OPSET if conventions.lacks_floats else LOWEST_OPSET
        model = flatten(model, opset, conventions.follows_tensorflow, conventions.runs_in_onnxruntime)
        warnings = check_model(target, model.graph)
        if not record.stored_names() and (imported := import_plan(model, target, options)) is not None:
            imported.warnings += warnings
            return Planned(model, imported, [])
        simplify(model, record.stored_names())
        if conventions.lacks_floats and (opset := opset_for_forms(model.graph)) > model.opset_imports[""]:
            model = flatten(model, opset, keep_faster_fused=False)
        if not conventions.follows_tensorflow and not record.stored_names():
            TieTablesPass()(model)
        options = options_for_language(model.graph, target, options, has_data)
        live_norms = fold_batch_norms(Builder(model.graph), all_live=options.batch_norm == "live")
        if conventions.lacks_floats:
            adapt_to_integers(model, kept=[norm.node for norm in live_norms])
    selector = Selector(model.graph)
    settings = selector.settings(options)
    excluded = dict.fromkeys(selector.outside(options.scope), OUT_OF_SCOPE)
    excluded |= {node: SKIPPED for node, each in settings.items() if each.skip}
    if record.target is not None:
        # A second rewrite only sees the nodes that lay outside the scope of the first.
        pending = set(record.out_of_scope)
        excluded |= {node: "" for node in model.graph.all_nodes() if node.name not in pending}
    plan = Plan(model.graph, options, excluded, settings, warnings=warnings)
    if target.conventions.follows_tensorflow:
        tensorflow.place(plan)
    else:
        rules.place(plan, target)
    if options.freeze_bn_delay is not None and not live_norms:
        plan.warnings.append("freeze_bn_delay has no effect, as no batch normalization is live")
    plan.left_float |= {node: reason for node, reason in excluded.items() if reason and weights_of(node)}
    if target.conventions.lacks_floats:
        plan.left_float = {node: f"it runs on the CPU: {reason}" for node, reason in plan.left_float.items()}
    return Planned(model, plan, live_norms)


@collector_paused()
def rewrite(
    model: ir.Model, options: RewriteOptions, completes_imports: bool = False, has_data: bool = True
) -> ir.Model:
    """The training graph of a model. The given model must not be used afterwards.

    With `completes_imports`, the layers that an imported QDQ model left float are quantized too.
    """
    was_rewritten = Record.of(model.graph).target is not None
    planned = make_plan(model, options, has_data)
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
        insert_quantizers(op, record, plan)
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
        "the model keeps its scales and zero points, and its float layers (%d, such as '%s') get new ones; "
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
        x
        for x, each in plan.placements.items()
        if isinstance(each.spec.range, ImportedRange) and each.is_weight and (rank_of(x) or 0) > 1
    ]
    record.add_to(
        TRAINABLE_VARIABLES, *map(name_of, (*parameters_of(plan.graph), *imported, *plan.imported_biases))
    )
