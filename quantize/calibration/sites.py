"""Where the channels of activations can be rescaled without changing the float result."""

from collections.abc import Iterator
from dataclasses import dataclass

import networkx as nx
import numpy as np
import onnx_ir as ir

from quantize.calibration.layers import CorrectableLayer, correctable_layers
from quantize.graph.dataflow import clamp_bounds, origin_of
from quantize.graph.quantizer import Quantizer, is_quantizer, quantizers_in
from quantize.targets.registry import target_of
from rewrites.values import attribute, input_of, is_op, rank_of

_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")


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
    links: nx.Graph[ir.Value] = nx.Graph()
    for node in filter(_commutes_with_scaling, graph):
        links.add_edges_from((x, node.outputs[0]) for x in _data_inputs(node))
    position = {value: index for index, node in enumerate(graph) for value in node.outputs}
    free: set[Quantizer] = set()
    for component in nx.connected_components(links):
        values = sorted(component, key=lambda value: position.get(value, -1))
        if (site := _closed_site(values, writer_of, reader_at)) is not None:
            free.update(site.quantizers)
            yield site
    # Where each operator has a group of its own, a float Mul would leave the accelerator.
    for quantizer in quantizers_in(graph) if target_of(graph).style != "groups" else ():
        uses = quantizer.y.uses()
        readers = [reader_at[node] for node, index in uses if node in reader_at and index == 0]
        if quantizer in free or not readers or len(readers) < len(uses) or quantizer.y.is_graph_output():
            continue
        # Beside a convolution, a Mul would break a chain of integer kernels.
        if (
            _commutes_with_scaling(quantizer.node)
            and not any(layer.is_conv for layer in readers)
            and not _follows_conv(quantizer.x)
        ):
            yield EqualizationSite([quantizer], [], readers, channel_axis=-1)


def _follows_conv(x: ir.Value) -> bool:
    node = origin_of(x)
    while node is not None and (clamp_bounds(node) or is_quantizer(node) or is_op(node, *_POOLS)):
        node = origin_of(input_of(node, 0))
    return is_op(node, "Conv") or (is_op(node, "Add") and node is not None and _adds_integers(node))


def _adds_integers(add: ir.Node) -> bool:
    return all((node := origin_of(x)) is not None and is_quantizer(node) for x in _data_inputs(add))


def _data_inputs(node: ir.Node) -> list[ir.Value]:
    return [input_of(node, index) for index in range(2 if is_op(node, "Add") else 1)]


def _commutes_with_scaling(node: ir.Node) -> bool:
    """Whether scaling a channel of the node's inputs scales that channel of its output, a Clip's top aside."""
    if is_quantizer(node):
        quantizer = Quantizer(node)
        return not quantizer.is_fixed and not quantizer.is_weight and quantizer.axis is None
    if is_op(node, "Flatten"):
        shape = input_of(node, 0).shape
        return attribute(node, "axis", 1) == 1 and shape is not None and all(size == 1 for size in shape[2:])
    if is_op(node, "Add"):
        return not any(x.is_initializer() for x in _data_inputs(node))
    bounds = clamp_bounds(node)
    return is_op(node, "LeakyRelu", *_POOLS) or (bounds is not None and bounds[0] == 0)


def _closed_site(
    values: list[ir.Value],
    writer_of: dict[ir.Value, CorrectableLayer],
    reader_at: dict[ir.Node, CorrectableLayer],
) -> EqualizationSite | None:
    """The site, if only layers write into these values and only layers read out of them."""
    writers, readers, inner = [], [], []
    for value in values:
        producer = value.producer()
        if value in writer_of:
            writers.append(writer_of[value])
        elif producer is not None and _commutes_with_scaling(producer):
            inner.append(producer)
        else:
            return None
        leaving = [
            (node, index)
            for node, index in value.uses()
            if not (_commutes_with_scaling(node) and value in _data_inputs(node))
        ]
        if value.is_graph_output() or any(node not in reader_at or index for node, index in leaving):
            return None
        readers += [reader_at[node] for node, _ in leaving]
    quantizers = [Quantizer(node) for node in inner if is_quantizer(node)]
    clips = [(node, bounds[1]) for node in inner if (bounds := clamp_bounds(node)) and bounds[1] < np.inf]
    ceiling = clips[0][1] if clips else np.inf
    # Only the sizes of a Clip's own output show which channels reach its top.
    sees_clip = [node.outputs[0] for node, _ in clips] == [quantizer.x for quantizer in quantizers]
    layers = [*writers, *readers]
    spatial = any(layer.is_conv for layer in layers) or any(is_op(node, "Flatten", *_POOLS) for node in inner)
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
