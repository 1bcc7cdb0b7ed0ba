"""Turns a portable graph into few standard operators that a GPU's provider has. Only a session sees the result."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from quantize.runtime.gpu.quantizers import QuantizerWriter
from quantize.runtime.gpu.spellings import FOR_ANY_GPU, FOR_CUDA, FOR_OUR_DOMAIN, FOR_WEBGPU
from rewrites.bodies import MergingBuilder, detach_bodies
from rewrites.builder import DOMAIN, Builder
from rewrites.collector import collector_paused
from rewrites.editing import prune, replace_value
from rewrites.inference import infer_shapes
from rewrites.passes.fold_constants import fold_constants
from rewrites.passes.opset import with_opset
from rewrites.signatures import complete_nodes
from rewrites.values import attribute, constant_of, copy_type, input_of, is_op, optional_input, static_shape

# The spellings pass axes as inputs, and add up in ScatterElements.
_OLDEST_OPSET = 18


class _UncheckedBuilder(MergingBuilder):
    """A check would take a tensor to the host and back. What is not finite shows in the loss instead."""

    def require(self, condition: ir.Value, x: ir.Value, complaint: str) -> ir.Value:
        return x


@collector_paused()
def lowered(model: ir.Model, variables: Collection[str], for_webgpu: bool) -> ir.Model:
    """A model with the same inputs and outputs. The initializers named in `variables` may change between runs."""
    model = with_opset(model.clone(), _OLDEST_OPSET)
    graph = model.graph
    graph.sort()
    detach_bodies(model)
    complete_nodes(model)
    op = _UncheckedBuilder(graph)
    quantizers = QuantizerWriter(op)
    for node in [node for node in graph if node.domain == DOMAIN]:
        with op.scope(node.name or ""):
            results = FOR_OUR_DOMAIN.get(node.op_type, lambda *_: None)(op, node) or quantizers.write(node)
        if results is not None:
            _replace(op, node, results)
    _fold(model, variables)
    op, spellings = _UncheckedBuilder(graph), FOR_ANY_GPU | (FOR_WEBGPU if for_webgpu else FOR_CUDA)
    for node in [node for node in graph if not node.domain and node.op_type in spellings]:
        with op.scope(node.name or ""):
            if (results := spellings[node.op_type](op, node, variables)) is not None:
                _replace(op, node, results)
    _settle(model)
    _drop_copies_to_outputs(graph)
    return model


def _drop_copies_to_outputs(graph: ir.Graph) -> None:
    """onnxruntime keeps such an Identity if its input has further readers."""
    for index, y in enumerate(graph.outputs):
        copy = y.producer()
        x = input_of(copy, 0) if copy is not None and is_op(copy, "Identity") else None
        if copy and x and x.producer() and not x.is_graph_output() and not y.uses():
            graph.outputs[index] = x
            graph.remove(copy, safe=True)
            x.name = y.name
            copy_type(x, y)


def _fold(model: ir.Model, variables: Collection[str]) -> None:
    """Known shapes make constants, and those make further shapes known."""
    while True:
        _settle(model)
        before = set(model.graph)
        _fix_shapes(Builder(model.graph), variables)
        fold_constants(model, variables, keep_qdq=True)
        if before <= set(model.graph):
            return


def _fix_shapes(op: Builder, variables: Collection[str]) -> None:
    """Make constants of the shapes that are known. onnxruntime would fold neither a Size nor a NonZero."""
    found = []
    for node in op.graph:
        x = optional_input(node, 0)
        if x is not None and is_op(node, "Shape") and (shape := static_shape(x)) is not None:
            found.append((node, np.array(shape[attribute(node, "start") : attribute(node, "end")], np.int64)))
        elif x is not None and is_op(node, "Size") and (shape := static_shape(x)) is not None:
            found.append((node, np.array(math.prod(shape), np.int64)))
        elif (
            x and is_op(node, "NonZero") and x.name not in variables and (mask := constant_of(x)) is not None
        ):
            found += [(node, np.array(np.nonzero(mask), np.int64))] if mask.ndim else []
    for node, array in found:
        _replace(op, node, [op.constant(array)])


def _replace(op: Builder, node: ir.Node, results: Sequence[ir.Value]) -> None:
    """The results keep their own names, as they may be shared with other nodes."""
    for old, new in zip(node.outputs, results, strict=True):
        if new.shape is None:
            copy_type(new, old)
        replace_value(op, old, op.Identity(new) if old.is_graph_output() else new)
    op.graph.remove(node, safe=True)


def _settle(model: ir.Model) -> None:
    prune(model.graph)
    model.graph.sort()
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    infer_shapes(model)
