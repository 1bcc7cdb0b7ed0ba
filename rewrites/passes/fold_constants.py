"""Compute ahead of time what depends on no input, so that a weight behind a Cast or a Reshape is a weight."""

import logging
import math
from collections.abc import Collection, Iterable

import onnx_ir as ir

from rewrites.errors import quoted
from rewrites.inference import infer_node
from rewrites.layers import LINEAR_OPS
from rewrites.program import Program, RunError, SessionSettings
from rewrites.topology import bodies_of
from rewrites.values import Array, assign, constant_tensor, input_of, is_op, name_of, static_shape

_RANDOM_OPS = ("Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomUniform")
# A result may be larger than its operands only up to these numbers of elements.
_LARGEST_EXPANSION = 1 << 16
_LARGEST_EXPANDED_WEIGHT = 1 << 28
# All results together may exceed that by this multiple of the model's own tensors.
_MOST_COPIES = 3
# Arithmetic on shapes is folded even beyond the limit.
_LARGEST_SHAPE = 64

logger = logging.getLogger("onnx_qat")


def fold_constants(model: ir.Model, variables: Collection[str] = (), keep_qdq: bool = False) -> None:
    """Replace standard nodes that read only constants, other than `variables`, by initializers."""
    kept = ("QuantizeLinear", "DequantizeLinear") if keep_qdq else ()
    graph, opset = model.graph, model.opset_imports[""]
    candidates = list(graph.all_nodes())
    room, left = _LARGEST_EXPANDED_WEIGHT + _MOST_COPIES * _elements(graph.initializers.values()), []
    while wave := [
        node for node in candidates if node.op_type not in kept and _is_foldable(node, variables, opset)
    ]:
        if sum(_elements(node.outputs) for node in wave) > room:
            # Folding only some would fill the memory, and still leave the others.
            left += [node for node in wave if _elements(node.outputs) > _LARGEST_SHAPE]
            wave = [node for node in wave if _elements(node.outputs) <= _LARGEST_SHAPE]
        results = _evaluate(wave, model) if wave else {}
        readers: dict[ir.Node, None] = {}
        for node in wave:
            if all(value.name in results for value in node.outputs):
                readers.update((reader, None) for value in node.outputs for reader in value.consumers())
                room -= _elements(node.outputs)
                room += _elements(_replace(graph, node, results))
        candidates = list(readers)
    if left:
        logger.warning(
            "tensors that would take too much memory as constants are computed at run time, and are no weights: %s",
            quoted([name_of(node.outputs[0]) for node in left]),
        )


def _elements(values: Iterable[ir.Value]) -> int:
    return sum(math.prod(static_shape(value) or ()) for value in values)


def _is_foldable(node: ir.Node, variables: Collection[str], opset: int) -> bool:
    operands = [value for value in node.inputs if value is not None]
    if node.domain or node.op_type.startswith(_RANDOM_OPS) or bodies_of(node) or not operands:
        return False
    if any(constant_tensor(value) is None or value.name in variables for value in operands):
        return False
    if any(value.is_graph_output() for value in node.outputs) or _transposes_tied_weight(node):
        return False
    shapes = [static_shape(value) for value in node.outputs]
    if None in shapes:
        try:
            infer_node(node, opset)
        except Exception:  # ONNX raises many kinds; onnxruntime reports the faulty node when it loads it.
            return False
        shapes = [static_shape(value) for value in node.outputs]
    if None in shapes:
        return False
    makes_weight = any(is_op(reader, *LINEAR_OPS) for reader in node.outputs[0].consumers())
    allowed = _LARGEST_EXPANDED_WEIGHT if makes_weight else _LARGEST_EXPANSION
    return _elements(node.outputs) <= max(allowed, _elements(operands))


def _transposes_tied_weight(node: ir.Node) -> bool:
    """Whether the node transposes a tied weight. Folding would store it twice, and the copies would diverge."""
    if not is_op(node, "Transpose") or len(input_of(node, 0).uses()) == 1:
        return False
    return all(is_op(reader, *LINEAR_OPS) for reader in node.outputs[0].consumers())


def _evaluate(nodes: list[ir.Node], model: ir.Model) -> dict[str, Array]:
    """The outputs of those nodes that onnxruntime can run."""
    operands = {
        value: ir.Value(
            name=value.name, type=value.type, shape=value.shape, const_value=constant_tensor(value)
        )
        for node in nodes
        for value in node.inputs
        if value is not None
    }
    copies = [
        ir.Node(
            "",
            node.op_type,
            [None if value is None else operands[value] for value in node.inputs],
            node.attributes.values(),
            outputs=[ir.Value(name=value.name, type=value.type) for value in node.outputs],
        )
        for node in nodes
    ]
    outputs = [value for node in copies for value in node.outputs]
    opsets = {"": model.opset_imports[""]}
    graph = ir.Graph([], outputs, nodes=copies, initializers=list(operands.values()), opset_imports=opsets)
    try:
        return Program(ir.Model(graph, ir_version=10), SessionSettings(threads=1, optimize=False)).run({})
    except RunError:
        if len(nodes) == 1:
            return {}
        half = len(nodes) // 2
        return _evaluate(nodes[:half], model) | _evaluate(nodes[half:], model)


def _replace(graph: ir.Graph, node: ir.Node, results: dict[str, Array]) -> list[ir.Value]:
    """Returns the initializers that only this node read, and that are gone with it."""
    operands = [value for value in node.inputs if value is not None]
    for value in node.outputs:
        folded = ir.Value(name=value.name)
        assign(folded, results[name_of(value)])
        value.replace_all_uses_with(folded)
        graph.register_initializer(folded)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    unused = {name_of(value) for value in operands if not value.uses() and not value.is_graph_output()}
    return [graph.initializers.pop(name) for name in unused if name in graph.initializers]
