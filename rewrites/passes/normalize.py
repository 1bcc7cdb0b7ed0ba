"""Bring whatever an exporter wrote into one form: flat, float32, with every constant an initializer."""

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes import common

from rewrites.bodies import attach_bodies, detach_bodies
from rewrites.builder import Builder
from rewrites.editing import prune
from rewrites.inference import forget_shapes, infer_shapes
from rewrites.passes.fold_constants import fold_constants
from rewrites.passes.opset import cap_opset, with_opset
from rewrites.passes.simplify import (
    give_layers_plain_biases,
    lower_early_group_norms,
    remove_no_ops,
    replace_qdq_by_clip,
    simplify_average_pools,
)
from rewrites.passes.widen_floats import widen_floats

# From this version on, an initializer need not be an input.
_LOWEST_IR_VERSION = 4
# onnxruntime 1.32 loads models of opset 28, but has no QuantizeLinear for it.
_HIGHEST_OPSET = 27


def flatten(model: ir.Model, lowest_opset: int, keep_identities: bool = False) -> ir.Model:
    """The model as one float32 graph with names, types and shapes. The given model must not be used afterwards."""
    detach_bodies(model)
    common.InlinePass()(model)
    model.functions.clear()
    model.ir_version = max(model.ir_version, _LOWEST_IR_VERSION)
    common.RemoveInitializersFromInputsPass()(model)
    forget_shapes(model)
    model = with_opset(model, lowest_opset)
    cap_opset(model, _HIGHEST_OPSET)
    lower_early_group_norms(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.LiftSubgraphInitializersToMainGraphPass()(model)
    common.NameFixPass()(model)

    attach_bodies(model)
    infer_shapes(model)
    widen_floats(model)
    remove_no_ops(model.graph, keep_identities)
    simplify_average_pools(model.graph)
    return model


def simplify(model: ir.Model, variables: Collection[str] = ()) -> None:
    """Make the weights of a flat model plain floats. `variables` are initializers that are not constant."""
    fold_constants(model, variables)
    op = Builder(model.graph)
    replace_qdq_by_clip(op)
    give_layers_plain_biases(op)
    prune(model.graph, keep=variables)
    infer_shapes(model)
    common.RemoveUnusedOpsetsPass()(model)
