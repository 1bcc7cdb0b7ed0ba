"""The nodes that WebGPU's provider accepts, and then fails on or computes wrongly. They must run on the CPU."""

import re
from collections.abc import Callable

import onnx_ir as ir

from rewrites.builder import Names
from rewrites.values import attribute, input_of, rank_of


def _broadcasts(einsum: ir.Node) -> bool:
    """Whether an axis is known to have size 1, or to be missing, in only some of the operands."""
    terms = attribute(einsum, "equation").partition("->")[0].split(",")
    ones: dict[str, set[tuple[bool, ...]]] = {}
    for term, x in zip(terms, einsum.inputs, strict=True):
        if x is None or x.shape is None:
            continue
        labels, rest = re.findall(r"\.\.\.|[A-Za-z]", term), [size == 1 for size in x.shape]
        for label in labels:
            count = len(x.shape) - len(labels) + 1 if label == "..." else 1
            ones.setdefault(label, set()).add(tuple(rest[:count]))
            rest = rest[count:]
    return any(len(each) > 1 for each in ones.values())


def _has_rare_activation(node: ir.Node) -> bool:
    return not {name.lower() for name in attribute(node, "activations", ())} <= {"relu", "sigmoid", "tanh"}


_FAULTS: dict[str, Callable[[ir.Node], bool]] = {
    "BatchNormalization": lambda node: bool(attribute(node, "training_mode")),
    "Conv": lambda node: attribute(node, "group", 1) > 1 and rank_of(input_of(node, 1)) == 5,
    "Einsum": _broadcasts,
    "GRU": _has_rare_activation,
    "LSTM": _has_rare_activation,
    "MaxPool": lambda node: len(node.outputs) > 1,
    "Resize": lambda node: bool(attribute(node, "antialias")),
}


def name_faulty_nodes(graph: ir.Graph) -> tuple[str, ...]:
    """Give each such node a name that no other has, in place, and return those names."""
    found = [
        node
        for node in graph.all_nodes()
        if not node.domain and node.op_type in _FAULTS and _FAULTS[node.op_type](node)
    ]
    if not found:
        return ()
    names = Names(graph)
    for node in found:
        node.name = names.fresh(f"{node.name or node.op_type}/cpu")
    return tuple(str(node.name) for node in found)
