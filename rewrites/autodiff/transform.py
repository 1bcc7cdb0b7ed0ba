"""Differentiation of a whole model by tensor names."""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from rewrites.autodiff.appended_lists import stack_appended_lists
from rewrites.autodiff.engine import GradientBuilder
from rewrites.bodies import attach_bodies, detach_bodies
from rewrites.editing import prune
from rewrites.errors import QuantizeError
from rewrites.inference import infer_shapes
from rewrites.passes.opset import with_opset
from rewrites.values import copy_type, find_values, is_float

# Rules may assume this opset: axes are inputs, and scatters can add.
GRADIENT_OPSET = 18


def prepare_for_gradients(model: ir.Model) -> ir.Model:
    """The model as rules expect it: a recent opset, no local functions, and shapes.

    The given model must not be used afterwards.
    """
    model = with_opset(model, GRADIENT_OPSET)
    detach_bodies(model)
    InlinePass()(model)
    model.graph.sort()
    attach_bodies(model)
    infer_shapes(model)
    stack_appended_lists(model.graph)
    return model


def add_gradients(model: ir.Model, of: Sequence[str], wrt: Sequence[str], prefix: str) -> ir.Model:
    """Add an input `prefix/y` for each y of `of` and an output `prefix/x` for each x of `wrt`.

    The given model must not be used afterwards.
    """
    model = prepare_for_gradients(model)
    graph = model.graph
    ys, xs = find_values(graph, list(dict.fromkeys(of))), find_values(graph, list(dict.fromkeys(wrt)))
    forward = list(graph)
    op = GradientBuilder(graph, prefix)
    _check_ends(op, ys, xs, prefix)
    seeds = [(y, op.input(f"{prefix}/{y.name}", like=y)) for y in ys]
    names = [op.names.fresh(f"{prefix}/{x.name}") for x in xs]
    for x, dx, name in zip(xs, op.backpropagate(forward, seeds, xs), names, strict=True):
        output = op.output(name, op.zeros_like(x) if dx is None else dx)
        output.name = name
        copy_type(output, x)
    prune(graph, keep=graph.initializers)
    attach_bodies(model)
    return model


def _check_ends(op: GradientBuilder, ys: list[ir.Value], xs: list[ir.Value], prefix: str) -> None:
    if not ys or not xs:
        raise QuantizeError("gradients need at least one tensor name in each of `of` and `wrt`")
    for value in (*ys, *xs):
        if not is_float(value):
            raise QuantizeError(f"'{value.name}' is not a float tensor, so it has no gradient")
        if value in ys and value in xs:
            raise QuantizeError(f"'{value.name}' is in both `of` and `wrt`; name it in one of them")
        if f"{prefix}/{value.name}" in op.names:
            raise QuantizeError(f"the model already has '{prefix}/{value.name}'; pass another prefix")
