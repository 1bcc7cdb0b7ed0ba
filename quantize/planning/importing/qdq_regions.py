"""Finds where a QDQ model holds integers. Nothing here edits the graph."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantize.graph.dataflow import clamp_bounds, only_moves_values
from quantize.graph.qdq import is_qdq_op
from quantize.operators.grid import Grid
from quantize.planning.importing.stored_parameters import StoredParameters
from rewrites.topology import only_reader
from rewrites.values import array_of, constant_of, input_of, is_op, optional_input


@dataclass(frozen=True)
class QdqRegion:
    """Integers with one scale and zero point, from where they are made or stored to each DequantizeLinear."""

    # A QuantizeLinear, or the first reader of stored integers.
    start: ir.Node
    stored: StoredParameters
    # The inner nodes move or clamp the integers, and the ends are the DequantizeLinear nodes.
    inner: list[ir.Node]
    ends: list[ir.Node]
    # Whether the grid has all levels of the type, and a Clip on the floats keeps to the used ones.
    is_widened: bool = False

    @property
    def source(self) -> ir.Value:
        return input_of(self.start, 0)

    @property
    def is_bias(self) -> bool:
        return self.stored.dtype == ir.DataType.INT32

    @property
    def is_stored(self) -> bool:
        return not is_qdq_op(self.start, "QuantizeLinear")

    @property
    def first_clamp(self) -> ir.Node | None:
        """The Clip that alone reads the QuantizeLinear, if any. That is how a narrow grid is written."""
        reader = None if self.is_stored else only_reader(self.start.outputs[0])
        return reader if is_op(reader, "Clip") else None

    @property
    def used_levels(self) -> tuple[int, int]:
        if self.is_stored and array_of(self.source).ndim > 1 and self.stored.dtype.is_integer():
            levels = array_of(self.source)
            levels = levels if levels.dtype.kind in "iu" else levels.astype(np.int8)
            return int(levels.min(initial=0)), int(levels.max(initial=0))
        first, last = np.clip(clamp_bounds(self.first_clamp) or self.stored.levels, *self.stored.levels)
        return int(first), int(last)

    @property
    def grid(self) -> Grid:
        return self.stored.grid(self.stored.levels if self.is_widened else self.used_levels)


def qdq_regions_in(graph: ir.Graph) -> Iterator[QdqRegion]:
    """The graph's regions. Integers that anything else reads, such as a QLinearConv or an output, are in none."""
    for node in graph:
        x = node.inputs[0] if node.inputs else None
        if is_qdq_op(node, "QuantizeLinear"):
            region = _follow(node, list(node.outputs), [], [])
        elif x is None or not x.is_initializer():
            continue
        elif is_qdq_op(node, "DequantizeLinear"):
            region = _follow(node, [], [], [node])
        else:
            region = _follow(node, list(node.outputs), [node], []) if is_op(node, "Gather") else None
        if region is not None:
            yield region


def _follow(
    start: ir.Node, values: list[ir.Value], inner: list[ir.Node], ends: list[ir.Node]
) -> QdqRegion | None:
    for value in values:
        if value.is_graph_output():
            return None
        for reader, index in value.uses():
            if index or reader.graph is not start.graph:
                return None
            if is_qdq_op(reader, "DequantizeLinear"):
                ends.append(reader)
            elif (
                only_moves_values(reader)
                or is_op(reader, "Pad")
                or (is_op(reader, "Clip") and clamp_bounds(reader))
            ):
                inner.append(reader)
                values += reader.outputs if is_op(reader, "Split") else reader.outputs[:1]
            else:
                return None
    if not ends:
        return None
    nodes = [*ends, start] if is_qdq_op(start, "QuantizeLinear") else ends
    parameters = [StoredParameters.importable(node) for node in nodes]
    stored = parameters[0]
    if stored is None or any(each is None or each.key != stored.key for each in parameters):
        return None
    region = QdqRegion(start, stored, inner, ends)
    # Moving the integers would move their channels too.
    moves = any(node is not region.first_clamp for node in inner)
    if (moves and stored.axis is not None) or any(_pads_with_other(node, stored) for node in inner):
        return None
    is_plain_bias = (
        ends == [start] and not stored.zero_point.any() and len(input_of(start, 0).shape or ()) <= 1
    )
    if stored.dtype == ir.DataType.INT32 and not is_plain_bias:
        return None
    return region if region.first_clamp is None else _with_clamp_in_grid(region)


def _with_clamp_in_grid(region: QdqRegion) -> QdqRegion | None:
    """Only an activation with one scale keeps a Clip on its floats. Elsewhere the grid must end where the Clip does."""
    is_weight = region.source.is_initializer()
    if not is_weight and region.stored.axis is None:
        return region
    if (stored := region.stored.clamped(*region.used_levels)) is not None:
        return replace(region, stored=stored)
    # A weight still starts from its clamped levels.
    return region if is_weight else None


def _pads_with_other(node: ir.Node, stored: StoredParameters) -> bool:
    """Whether the node is a Pad that fills in another number than 0."""
    given = optional_input(node, 2) if is_op(node, "Pad") else None
    return is_op(node, "Pad") and bool((0 if given is None else constant_of(given)) != stored.zero_point)
