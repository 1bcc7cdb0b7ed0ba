"""Replace onnxruntime's own operators by their definitions, so that their layers are layers like any other."""

import contextlib
import logging

import onnx
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.editing import prune, replace_node
from rewrites.errors import describe
from rewrites.fused import MICROSOFT, UnsupportedFormError, define, has_definition
from rewrites.inference import infer_node
from rewrites.passes.widen_floats import WAS_FLOAT16, WAS_FLOAT32
from rewrites.topology import nodes_behind

logger = logging.getLogger("onnx_qat")

# These hold no weights, and onnxruntime would not fuse their definitions again. It does so for all others.
_FASTER_FUSED = ("GroupQueryAttention", "MultiHeadAttention", "RotaryEmbedding")
_NEED_LAYER_NORMALIZATION = ("EmbedLayerNormalization", "LayerNormalization", "SkipLayerNormalization")


def opset_to_expand(graph: ir.Graph) -> int:
    """onnxruntime's optimizer also writes LayerNormalization itself into older opsets."""
    return 17 if any(node.op_type in _NEED_LAYER_NORMALIZATION for node in graph.all_nodes()) else 1


def expand_fused(model: ir.Model, keep_faster: bool) -> bool:
    """Expand a float32 model in place, and return whether it changed."""

    def is_due(node: ir.Node) -> bool:
        is_kept = keep_faster and node.domain == MICROSOFT and node.op_type in _FASTER_FUSED
        return has_definition(node) and not is_kept and node not in unsupported

    op, changed = Builder(model.graph), False
    unsupported: set[ir.Node] = set()
    # A definition may hold another of these operators.
    while any(map(is_due, model.graph.all_nodes())):
        for node in list(model.graph.all_nodes()):
            if not is_due(node):
                # Definitions need ranks, and inference could not pass the operators before this one.
                with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
                    if any(value.shape is None for value in node.outputs):
                        infer_node(node, op.opset)
                continue
            try:
                with op.beside(node) as inner:
                    results = define(inner, node)
                    if WAS_FLOAT16 in model.graph.metadata_props:
                        _keep_precision(node, results)
                    replace_node(inner, node, results)
                changed = True
            except UnsupportedFormError as error:
                logger.debug("%s stays as it is: %s", describe(node), error)
                unsupported.add(node)
        model.graph.sort()
    if changed or unsupported:
        for graph in (*model.graph.subgraphs(), model.graph):
            prune(graph, keep=graph.initializers)
    return changed


def _keep_precision(node: ir.Node, results: list[ir.Value | None]) -> None:
    """The kernel of a normalization computes in float32 even on float16, in which squares overflow from 256 on."""
    if "Normalization" in node.op_type or WAS_FLOAT32 in node.metadata_props:
        for each in nodes_behind(filter(None, results), stop_at=set(filter(None, node.inputs))):
            each.metadata_props[WAS_FLOAT32] = "1"
