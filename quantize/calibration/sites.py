"""Where the channels of activations can be rescaled without changing the float result."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantize.calibration.layers import CorrectableLayer, correctable_layers
from quantize.graph.dataflow import clamp_bounds, origin_of
from quantize.graph.quantizer import Quantizer, is_quantizer, quantizers_in
from quantize.graph.regions import POOLS, commutes_with_scaling, regions_in, scaled_inputs
from quantize.targets.registry import target_of
from rewrites.values import input_of, is_op, rank_of


@dataclass(frozen=True)
class EqualizationSite:
    """Activations that scale together, from the layers that write them to those that read them.

    Without writers, it is one activation that needs a Mul. `ceiling` is the upper bound of a Clip on the way.
    """

    quantizers: list[Quantizer]
    writers: list[CorrectableLayer]
    readers: list[CorrectableLayer]
    channel_axis: int
    ceiling: float = np.inf


def sites_in(graph: ir.Graph) -> Iterator[EqualizationSite]:
    layers = correctable_layers(graph)
    writer_of, reader_at = {layer.output: layer for layer in layers}, {layer.node: layer for layer in layers}
    free: set[Quantizer] = set()
    for region in regions_in(graph, commutes_with_scaling, writer_of, reader_at):
        if region.is_closed and (site := _site_of(region.tensors, writer_of, reader_at)) is not None:
            free.update(site.quantizers)
            yield site
    if target_of(graph).conventions.integers_everywhere:
        return  # The remaining sites need a float Mul.
    for quantizer in quantizers_in(graph):
        uses = quantizer.y.uses()
        readers = [reader_at[node] for node, index in uses if node in reader_at and index == 0]
        if quantizer in free or not readers or len(readers) < len(uses) or quantizer.y.is_graph_output():
            continue
        # Beside a convolution, a Mul would break a chain of integer kernels.
        if (
            commutes_with_scaling(quantizer.node)
            and not any(layer.is_conv for layer in readers)
            and not _follows_conv(quantizer.x)
        ):
            yield EqualizationSite([quantizer], [], readers, channel_axis=-1)


def _follows_conv(x: ir.Value) -> bool:
    node = origin_of(x)
    while node is not None and (clamp_bounds(node) or is_quantizer(node) or is_op(node, *POOLS)):
        node = origin_of(input_of(node, 0))
    return is_op(node, "Conv") or (is_op(node, "Add") and node is not None and _adds_integers(node))


def _adds_integers(add: ir.Node) -> bool:
    return all((node := origin_of(x)) is not None and is_quantizer(node) for x in scaled_inputs(add))


def _site_of(
    tensors: list[ir.Value],
    writer_of: dict[ir.Value, CorrectableLayer],
    reader_at: dict[ir.Node, CorrectableLayer],
) -> EqualizationSite | None:
    """Return the site of a closed region. None if it has no quantizer, or its layers disagree on the channels."""
    writers = [writer_of[tensor] for tensor in tensors if tensor in writer_of]
    readers = [reader_at[node] for tensor in tensors for node in tensor.consumers() if node in reader_at]
    inner = [node for tensor in tensors if tensor not in writer_of and (node := tensor.producer())]
    quantizers = [Quantizer(node) for node in inner if is_quantizer(node)]
    clips = [(node, bounds[1]) for node in inner if (bounds := clamp_bounds(node)) and bounds[1] < np.inf]
    ceiling = clips[0][1] if clips else np.inf
    # Only a quantizer on the Clip's own output shows which channels reach the upper bound.
    sees_clip = [node.outputs[0] for node, _ in clips] == [quantizer.x for quantizer in quantizers]
    layers = [*writers, *readers]
    spatial = any(layer.is_conv for layer in layers) or any(is_op(node, "Flatten", *POOLS) for node in inner)
    counts = {layer.layout.output_channels for layer in writers} | {
        layer.layout.input_channels for layer in readers
    }
    usable = (
        quantizers
        and readers
        and len(counts) == 1
        and (not clips or (len(clips) == 1 and sees_clip))
        and all(layer.weight.axis is not None for layer in writers)
        # A MatMul's channels are on the last axis, and those of the others on axis 1.
        and not (spatial and any(is_op(layer.node, "MatMul") for layer in layers))
        and len({rank_of(layer.weight.x) for layer in writers}) == 1
    )
    return EqualizationSite(quantizers, writers, readers, 1 if spatial else -1, ceiling) if usable else None
