"""What a model asks of its data, including what only its graph shows."""

from dataclasses import replace

import onnx_ir as ir

from quantize.data.signature import Signature, signature_of
from quantize.graph.masks import mask_inputs
from quantize.graph.roles import Roles
from rewrites.values import attribute, input_of, optional_input


def signature_for(graph: ir.Graph) -> Signature:
    signature = signature_of(graph.inputs, mask_inputs(graph))
    windows = {
        cache.name: attribute(node, "local_window_size")
        for node in graph.all_nodes()
        if attribute(node, "sliding_window_cache")
        for cache in filter(None, node.inputs[3:5])
    }
    inputs = tuple(replace(spec, window=windows.get(spec.name, 0)) for spec in signature.inputs)
    return replace(
        signature, inputs=inputs, predicts_tokens=Roles.of(graph).predicts_tokens, head_size=_head_size(graph)
    )


def _head_size(graph: ir.Graph) -> int | None:
    """onnxruntime-genai leaves it open in the shapes of the caches, so it is read from the queries."""
    for node in graph.all_nodes():
        if node.op_type in ("GroupQueryAttention", "MultiHeadAttention"):
            heads = attribute(node, "num_heads")
            if optional_input(node, 1) is None:
                heads += 2 * attribute(node, "kv_num_heads", heads)
            width = _width_of(input_of(node, 0))
            return None if width is None else int(width // heads)
    return None


def _width_of(x: ir.Value) -> int | None:
    while not (x.shape and isinstance(width := x.shape[-1], int)):
        node = x.producer()
        if node is None or node.op_type not in ("Add", "MatMul", "RotaryEmbedding"):
            return None
        x = input_of(node, int(node.op_type == "MatMul"))
    return width
