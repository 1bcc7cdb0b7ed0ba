"""Bring whatever an exporter wrote into one form: flat, float32, with every constant an initializer."""

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes import common

from rewrites.bodies import attach_bodies, detach_bodies
from rewrites.builder import Builder
from rewrites.editing import prune
from rewrites.enclosures import OpenEnclosuresPass
from rewrites.inference import forget_shapes, infer_shapes, infer_shapes_afresh
from rewrites.passes.constant_inputs import drop_constant_inputs
from rewrites.passes.expand_fused import expand_fused, opset_to_expand
from rewrites.passes.fold_constants import fold_constants
from rewrites.passes.nibbles import UnpackNibblesPass
from rewrites.passes.opset import cap_opset, opset_for_shapes, with_opset
from rewrites.passes.simplify import (
    give_layers_plain_biases,
    lower_early_group_norms,
    remove_no_ops,
    replace_qdq_by_clip,
    resize_all_axes,
    simplify_average_pools,
)
from rewrites.passes.widen_floats import widen_floats

# onnxruntime 1.32 loads models of opset 28, but has no QuantizeLinear for it.
_HIGHEST_OPSET = 27


def flatten(
    model: ir.Model, lowest_opset: int, keep_identities: bool = False, keep_faster_fused: bool = True
) -> ir.Model:
    """The model as one float32 graph with names, types and shapes. The given model must not be used afterwards."""
    detach_bodies(model)
    common.InlinePass()(model)
    model.functions.clear()
    OpenEnclosuresPass()(model)
    UnpackNibblesPass()(model)
    # onnxruntime takes a graph without a name, but ONNX's checker does not.
    model.graph.name = model.graph.name or "graph"
    drop_constant_inputs(model)
    forget_shapes(model)
    lower_early_group_norms(model)
    model = with_opset(model, max(lowest_opset, opset_to_expand(model.graph), opset_for_shapes(model.graph)))
    cap_opset(model, _HIGHEST_OPSET)
    _lift_constants(model)

    attach_bodies(model)
    infer_shapes_afresh(model)
    widen_floats(model)
    if expand_fused(model, keep_faster_fused):
        _lift_constants(model)
        infer_shapes(model)
    remove_no_ops(model.graph, keep_identities)
    simplify_average_pools(model.graph)
    return model


def _lift_constants(model: ir.Model) -> None:
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.LiftSubgraphInitializersToMainGraphPass()(model)
    common.NameFixPass()(model)


def simplify(model: ir.Model, variables: Collection[str] = ()) -> None:
    """Make the weights of a flat model plain floats. `variables` are initializers that are not constant."""
    fold_constants(model, variables)
    op = Builder(model.graph)
    replace_qdq_by_clip(op)
    give_layers_plain_biases(op)
    resize_all_axes(op)
    prune(model.graph, keep=variables)
    infer_shapes(model)
    common.RemoveUnusedOpsetsPass()(model)
