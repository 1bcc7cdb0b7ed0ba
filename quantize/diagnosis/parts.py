"""Attributes each difference of the quantized model to exactly one node of the float model."""

from dataclasses import dataclass, field

import onnx_ir as ir

from quantize.diagnosis.layers import FoldedLayer
from quantize.diagnosis.matching import Chain, Matching, before_transparent_ops
from quantize.diagnosis.stored_tensors import sources_of, stored_of
from quantize.graph.dataflow import only_moves_values
from quantize.planning.plan import Use
from rewrites.layers import LINEAR_OPS, weights_of
from rewrites.values import input_of, is_op


@dataclass(eq=False)
class Part:
    """A layer, or another node of the float model whose result or whose constants are rounded."""

    node: ir.Node
    twin: ir.Node | None
    layer: FoldedLayer | None
    twin_layer: FoldedLayer | None
    # The roundings of activations that are attributed to this part, by the use that reads them.
    chains: dict[Use, Chain] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.node.name or ""

    @property
    def is_layer(self) -> bool:
        return _is_layer(self.node)

    @property
    def end(self) -> ir.Value:
        return self.layer.end if self.layer else self.node.outputs[0]

    @property
    def twin_end(self) -> ir.Value | None:
        if self.twin_layer is not None:
            return self.twin_layer.end
        return None if self.twin is None else self.twin.outputs[0]

    def rounded_constants(self) -> dict[int, ir.Value]:
        """Return the twin's quantized constants by input index. Empty for a `FoldedLayer`."""
        if self.twin is None or self.layer is not None:
            return {}
        return {
            index: theirs
            for index, (ours, theirs) in enumerate(zip(self.node.inputs, self.twin.inputs, strict=False))
            if ours and theirs and sources_of(ours) and sources_of(theirs)
            if (stored := stored_of(theirs)).scale is not None
            if stored.levels.size == stored_of(ours).levels.size > 0
        }


def _is_layer(node: ir.Node) -> bool:
    return is_op(node, *LINEAR_OPS) or bool(weights_of(node))


def parts_of(graph: ir.Graph, matching: Matching) -> list[Part]:
    """A rounding belongs to the layer that reads it. If no layer does, it belongs to the node that wrote it."""
    parts = {
        node: Part(
            node, matching.twin_nodes.get(node), matching.layers.get(node), matching.twin_layers.get(node)
        )
        for node in graph
    }
    heads = {affine.node: node for node, layer in matching.layers.items() for affine in layer.tail}
    readers: dict[tuple[object, ...], ir.Node] = {}
    for (node, index), chain in matching.chains.items():
        if _is_layer(node):
            readers.setdefault((before_transparent_ops(input_of(node, index)), chain[-1].key), node)
    for (node, index), chain in matching.chains.items():
        tensor = before_transparent_ops(input_of(node, index))
        owner = node if _is_layer(node) else readers.get((tensor, chain[-1].key)) or _writer(tensor) or node
        parts[heads.get(owner, owner)].chains[node, index] = chain
    return [
        part for node, part in parts.items() if _is_layer(node) or part.chains or part.rounded_constants()
    ]


def _writer(tensor: ir.Value) -> ir.Node | None:
    while (node := tensor.producer()) is not None and only_moves_values(node) and not _is_layer(node):
        tensor = before_transparent_ops(input_of(node, 0))
    return node
