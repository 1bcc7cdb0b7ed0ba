"""Cuts a graph into blocks of a few layers, where the fewest activations cross.

That gives the residual blocks of a convolutional network, and the attention and feed-forward parts of a transformer.
"""

from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from quantize.calibration.sweep import makes_tensors
from quantize.graph.regions import POOLS
from rewrites.layers import LINEAR_OPS, RECURRENT_OPS, MatrixLayout, weights_of
from rewrites.topology import downstream, nodes_behind, reads, value_flow
from rewrites.values import array_of, find_values, is_float, is_op, name_of

# Between long skip connections, as in a U-Net, a block ends after this many layers at the latest.
_MOST_LAYERS = 8
_LONGEST_CHAIN = 4
# A block rather ends before these, as every element that they drop is a target to learn from.
_SHRINKING = (*POOLS, "Flatten", "Gather", "ReduceMax", "ReduceMean", "ReduceSum", "Slice")


@dataclass(frozen=True)
class _Cut:
    """The best place to cut between a layer and the next."""

    layer: ir.Node
    # The activations that later nodes read, and the outputs that are done.
    crossing: list[ir.Value]
    finished: list[ir.Value]


def block_outputs(exact: ir.Graph) -> list[list[str]]:
    """Return the names of the tensors that each block of a float graph hands on."""
    cuts, blocks, start = list(_cuts(exact)), [], 0
    taken: set[ir.Value] = set()
    while start < len(cuts):
        end = start + _length_of_block(cuts[start : start + _MOST_LAYERS + 1])
        new = [v for v in dict.fromkeys(cuts[end - 1].crossing + cuts[end - 1].finished) if v not in taken]
        taken.update(new)
        if new:
            blocks.append(list(map(name_of, new)))
        start = end
    return blocks


def is_layer(node: ir.Node) -> bool:
    return is_op(node, *LINEAR_OPS, *RECURRENT_OPS, "Einsum") and bool(weights_of(node))


def _cuts(graph: ir.Graph) -> Iterator[_Cut]:
    layers = [node for node in graph if is_layer(node)]
    flow = value_flow(graph, lambda node: not is_op(node, "Shape", "Size"))
    reached = downstream(flow, [y for node in layers for y in node.outputs])
    signals = {value for value in reached if value.type is None or is_float(value)}
    readers = Counter(x for node in graph for x in reads(node) if x in signals and not is_op(node, "Shape"))
    live: dict[ir.Value, None] = {}
    finished: list[ir.Value] = []
    best, has_shrunk = None, False
    for node in graph:
        if is_layer(node):
            if best is not None:
                yield best
            best, has_shrunk, layer = None, False, node
        for x in reads(node) if not is_op(node, "Shape") else ():
            if x is not None and x in signals:
                readers[x] -= 1
                if not readers[x]:
                    live.pop(x, None)
        if signals.isdisjoint(node.outputs):
            continue
        live |= dict.fromkeys(y for y in node.outputs if readers[y] > 0)
        finished = finished + [y for y in node.outputs if y.is_graph_output() and y in signals]
        has_shrunk |= is_op(node, *_SHRINKING)
        if best is None or len(live) < len(best.crossing) + (not has_shrunk):
            best = _Cut(layer, list(live), finished)
    if best is not None:
        yield best


def _length_of_block(cuts: list[_Cut]) -> int:
    """Return the number of layers in the block that starts with the first of these cuts."""
    # Nothing crosses the very last cut, which is no reason to run on to it.
    widths = [max(len(cut.crossing), 1) for cut in cuts[:_MOST_LAYERS]]
    ends = [index for index, width in enumerate(widths) if width == min(widths)]
    for index in ends:
        layer, following = cuts[index].layer, cuts[min(index + 1, len(cuts) - 1)].layer
        closes_branch = index > 0 and widths[index - 1] > widths[index]
        is_bottleneck = index > 0 and _narrows(layer)
        leaves_convolutions = is_op(layer, "Conv") and not is_op(following, "Conv")
        if closes_branch or is_bottleneck or leaves_convolutions or index + 1 >= _LONGEST_CHAIN:
            return index + 1
    return ends[-1] + 1


def _narrows(layer: ir.Node) -> bool:
    weight = weights_of(layer)[0]
    shape = array_of(weight.value).shape
    if not is_op(layer, "Conv", "Gemm", "MatMul") or weight.reader is not layer or weight.axis is None:
        return False
    layout = MatrixLayout.of(layer, shape)
    return layout.output_channels < layout.input_channels


@dataclass(frozen=True)
class Block:
    """A part of a quantized graph, with the nodes that compute its weights."""

    nodes: list[ir.Node]
    # These come from earlier blocks or from the samples.
    inputs: list[ir.Value]
    outputs: list[ir.Value]


def blocks_of(graph: ir.Graph, outputs: list[list[str]], fed: Container[ir.Value]) -> Iterator[Block]:
    """Yield the blocks that end in these tensors. `fed` holds the inputs that vary from sample to sample."""
    varying = {value for value in graph.inputs if value in fed}
    for node in graph:
        if not varying.isdisjoint(reads(node)):
            varying.update(node.outputs)
    known = {value for value in graph.inputs if value in fed}
    order = {
        value: index for index, value in enumerate([*graph.inputs, *(y for n in graph for y in n.outputs)])
    }
    for ends in (find_values(graph, names) for names in outputs):
        ends = sorted((value for value in ends if value not in known), key=order.__getitem__)
        own = nodes_behind(ends, stop_at=known)
        nodes = [node for node in graph if node in own]
        inputs = sorted(known.intersection(x for node in nodes for x in reads(node)), key=order.__getitem__)
        # Only tensors can be stored, so a node that makes a sequence belongs to each block that needs it.
        made = (y for node in nodes if makes_tensors(node) for y in node.outputs)
        known.update(varying.intersection(made))
        if ends:
            yield Block(nodes, inputs, ends)
