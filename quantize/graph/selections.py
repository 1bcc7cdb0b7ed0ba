"""Finds where a model turns what its layers computed into an index or a length.

The slightest error can change such a selection, and with it the size or the order of all that follows.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from quantize.graph.record import model_outputs
from rewrites.builder import DOMAIN
from rewrites.layers import LINEAR_OPS, RECURRENT_OPS
from rewrites.topology import bodies_of, reads
from rewrites.values import attribute, is_float, is_op, name_of, optional_input

_LAYERS = (
    *LINEAR_OPS,
    *RECURRENT_OPS,
    "Einsum",
    "ConvInteger",
    "MatMulInteger",
    "QLinearConv",
    "QLinearMatMul",
)
_ROUNDINGS = ("Ceil", "Floor", "Round")
_TESTS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsInf", "IsNaN", "Sign")
_SELECTORS = ("ArgMax", "ArgMin", "Bernoulli", "Multinomial", "NonMaxSuppression", "NonZero", "TopK")
_SCATTERS = ("Scatter", "ScatterElements", "ScatterND")
# The inputs whose values decide the size of an operator's output.
_SIZE_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "If", "Loop", "NonZero", "Unique"), (0,)),
    **dict.fromkeys(("Compress", "Expand", "OneHot", "Pad", "Reshape", "Tile", "TopK"), (1,)),
    **dict.fromkeys(("Split", "SplitToSequence"), (1,)),
    **dict.fromkeys(("Range",), (0, 1, 2)),
    **dict.fromkeys(("Slice",), (1, 2)),
    **dict.fromkeys(("Resize",), (2, 3)),
}


@dataclass(frozen=True)
class Selection:
    # The tensor that holds it.
    name: str
    # The places of the tensors that decide it, among those that its node reads.
    causes: tuple[int, ...]
    # Whether those are lengths, which the node rounds.
    rounds_lengths: bool
    # If it is the number of steps of a Loop, which no tensor holds: that node's first output.
    loop: str | None = None


def is_layer(node: ir.Node) -> bool:
    """Whether the node may hold weights, as any operator of another domain may."""
    inner = (each for body in bodies_of(node) for each in body)
    return is_op(node, *_LAYERS) or node.domain not in ("", DOMAIN) or any(map(is_layer, inner))


def _rounds(node: ir.Node) -> bool:
    to_integers = is_op(node, "Cast") and not ir.DataType(attribute(node, "to")).is_floating_point()
    return to_integers or is_op(node, *_ROUNDINGS)


def _selects_inside(node: ir.Node) -> bool:
    inner = (each for body in bodies_of(node) for each in body.all_nodes())
    return any(is_op(each, *_SELECTORS) for each in inner)


def _discrete_outputs(node: ir.Node) -> list[ir.Value]:
    if _selects_inside(node):
        # The layers in a body must be measured by its float outputs.
        typed = zip(node.outputs, bodies_of(node)[0].outputs[-len(node.outputs) :], strict=True)
        return [y for y, inner in typed if not is_layer(node) or (inner.dtype and not is_float(inner))]
    if is_op(node, "TopK"):
        return [node.outputs[1]]
    return list(node.outputs) if _rounds(node) or is_op(node, *_TESTS, *_SELECTORS) else []


def computed_by_layers(graph: ir.Graph) -> set[ir.Value]:
    """The tensors that change smoothly with the results of layers."""
    smooth: set[ir.Value] = set()
    for node in graph:
        if is_layer(node) or (not is_op(node, "Shape", "Size") and not smooth.isdisjoint(reads(node))):
            smooth.update(set(node.outputs).difference(_discrete_outputs(node)))
    return smooth


def _shown_in(graph: ir.Graph, outputs: list[ir.Value]) -> set[ir.Value | None]:
    """The tensors whose size or order shows in these outputs or in a layer. A scatter puts both right again."""
    shown: set[ir.Value | None] = set(outputs)
    for node in reversed(graph):
        if is_op(node, *_LAYERS) or not shown.isdisjoint(node.outputs):
            shown.update(node.inputs[:1] if is_op(node, *_SCATTERS) else reads(node))
    return shown


def _sizes(graph: ir.Graph, smooth: set[ir.Value], shown: set[ir.Value | None]) -> set[ir.Value | None]:
    """The tensors whose values become sizes, as far back as they are not smooth."""
    sizes: set[ir.Value | None] = set()

    def visit(node: ir.Node, is_shown: bool) -> None:
        for body in bodies_of(node):
            for inner in reversed(body):
                visit(inner, is_shown)
            pairs = zip(node.inputs, body.inputs, strict=False)
            sizes.update(x for x, inner in pairs if inner in sizes and x not in smooth)
        if not node.domain and is_shown:
            places = _SIZE_INPUTS.get(node.op_type, ())
            sizes.update(x for place, x in enumerate(node.inputs) if place in places and x not in smooth)
        if not is_op(node, "Shape", "Size") and not sizes.isdisjoint(node.outputs):
            sizes.update(x for x in reads(node) if x not in smooth)

    for node in reversed(graph):
        visit(node, not shown.isdisjoint(node.outputs))
    return sizes - {None}


def _is_ended_by_layers(loop: ir.Node, smooth: set[ir.Value]) -> bool:
    """Whether the Loop's condition depends on a layer, as that of a decoder with a stop token does."""
    if optional_input(loop, 1) is None:
        return False
    body = attribute(loop, "body")
    # A state comes from the Loop's input, and then from the step before.
    sources = dict(zip(body.inputs[1:], zip(loop.inputs[1:], body.outputs, strict=False), strict=True))
    seen, pending = set(), [body.outputs[0]]
    while pending:
        if (value := pending.pop()) is None or value in seen:
            continue
        seen.add(value)
        node = value.producer()
        if value in smooth or (node is not None and is_layer(node)):
            return True
        if node is not None and node.graph is body and not is_op(node, "Shape", "Size"):
            pending += reads(node)
        pending += sources.get(value, ())
    return False


def selections_in(graph: ir.Graph) -> Iterator[Selection]:
    """It needs no types but those of the graph's outputs, so it reads a model as it was exported."""
    smooth, outputs = computed_by_layers(graph), model_outputs(graph)
    for loop in (node for node in graph if is_op(node, "Loop") and _is_ended_by_layers(node, smooth)):
        yield Selection(f"{loop.outputs[0].name}/steps", (), False, name_of(loop.outputs[0]))
    candidates = [
        (node, y) for node in graph if not smooth.isdisjoint(reads(node)) for y in _discrete_outputs(node)
    ]
    if not candidates:
        return
    shown, shown_in_floats = _shown_in(graph, outputs), _shown_in(graph, list(filter(is_float, outputs)))
    sizes = _sizes(graph, smooth, shown)
    for node, y in candidates:
        if is_op(node, "ArgMax", "ArgMin"):
            # One that only names a class is measured by its scores anyway.
            matters = y in shown_in_floats and not _ends_as_class(y)
        elif is_op(node, "NonZero") or bodies_of(node):
            matters = y in shown
        elif is_op(node, *_SELECTORS):
            matters = bool(y.uses()) or y.is_graph_output()
        else:
            matters = y in sizes
        if matters:
            causes = tuple(place for place, x in enumerate(reads(node)) if x in smooth)
            yield Selection(name_of(y), causes, _rounds(node))


def _ends_as_class(value: ir.Value) -> bool:
    return all(is_op(node, "Identity") and _ends_as_class(node.outputs[0]) for node in value.consumers())
