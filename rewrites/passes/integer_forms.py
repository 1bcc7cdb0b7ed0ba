"""Give functions and normalizations the form in which an integer accelerator has one kernel for them.

Spelled out, they pass through squares and roots, whose ranges no grid can hold.
"""

import json

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.editing import prune, replace_node
from rewrites.layers import is_parameter
from rewrites.patterns import match_gelu, match_normalization
from rewrites.topology import nodes_behind
from rewrites.values import Array, array_of, attribute, input_of, is_op, producer_of, rank_of

# The first opset has Gelu and GroupNormalization with a scale for each channel, and the second RMSNormalization.
FORMS_OPSET, _RMS_OPSET = 21, 23
_FORMER_LABELS = "onnx_qat.former_labels"


def opset_for_forms(graph: ir.Graph) -> int:
    matches = (match_normalization(node) for node in graph if is_op(node, "Sqrt"))
    return _RMS_OPSET if any(each and not each.is_centred for each in matches) else FORMS_OPSET


class IntegerFormsPass(ir.passes.InPlacePass):
    """The model must have the opset that `opset_for_forms` gives. The nodes in `kept` stay as they are."""

    def __init__(self, kept: frozenset[ir.Node] = frozenset()) -> None:
        super().__init__()
        self._kept = kept

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        op, modified = Builder(model.graph), False
        unread = [name for name, x in model.graph.initializers.items() if not x.uses()]
        for node in list(model.graph):
            if not node.domain and node.op_type in _REWRITES and node not in self._kept:
                with op.scope(node.name or ""):
                    modified |= _REWRITES[node.op_type](op, node)
        prune(model.graph, keep=unread)
        model.graph.sort()
        return ir.passes.PassResult(model, modified)


def _fuse_gelu(op: Builder, function: ir.Node) -> bool:
    if (match := match_gelu(function)) is None:
        return False
    y = op.Gelu(match.x, approximate="tanh" if is_op(function, "Tanh") else None)
    _replace(op, match.x, match.y, y)
    return True


def _fuse_normalization(op: Builder, root: ir.Node) -> bool:
    if (match := match_normalization(root)) is None:
        return False
    op_type = "LayerNormalization" if match.is_centred else "RMSNormalization"
    fused = op.node(op_type, match.x, match.scale, match.bias, epsilon=match.epsilon)
    _replace(op, match.x, match.y, fused.outputs[0])
    return True


def _lower_group_norm(op: Builder, node: ir.Node) -> bool:
    x, groups = input_of(node, 0), attribute(node, "num_groups")
    if rank_of(x) is None or not all(map(is_parameter, node.inputs[1:])):
        return False
    ones = op.initializer(f"{node.name}/ones", np.ones(groups, np.float32))
    zeros = op.initializer(f"{node.name}/zeros", np.zeros(groups, np.float32))
    epsilon = attribute(node, "epsilon", 1e-5)
    normal = op.InstanceNormalization(op.Reshape(x, [0, groups, -1]), ones, zeros, epsilon=epsilon)
    scale, shift = (array_of(input_of(node, index)) for index in (1, 2))
    _replace_by_affine(op, node, op.Reshape(normal, op.shape(x)), scale, shift)
    return True


def _lower_batch_norm(op: Builder, node: ir.Node) -> bool:
    if rank_of(input_of(node, 0)) is None or not all(map(is_parameter, node.inputs[1:])):
        return False
    gamma, beta, mean, variance = (array_of(input_of(node, index)) for index in range(1, 5))
    scale = gamma / np.sqrt(variance + np.float32(attribute(node, "epsilon", 1e-5)))
    _replace_by_affine(op, node, input_of(node, 0), scale, beta - mean * scale)
    return True


def _replace_by_affine(op: Builder, node: ir.Node, x: ir.Value, scale: Array, shift: Array) -> None:
    shape = -1, *[1] * ((rank_of(input_of(node, 0)) or 2) - 2)
    product = op.Mul(x, op.initializer(f"{node.name}/scale", scale.reshape(shape)))
    y = op.Add(product, op.initializer(f"{node.name}/shift", shift.reshape(shape)))
    _replace(op, input_of(node, 0), node.outputs[0], y)


def _replace(op: Builder, x: ir.Value, old: ir.Value, new: ir.Value) -> None:
    """Put one function of x in the place of another. Its nodes remember those that they stand for."""
    former = nodes_behind([old], stop_at={x})
    labels = {label for node in former for label in (node.name, node.op_type, node.outputs[0].name) if label}
    for node in nodes_behind([new], stop_at={x}):
        node.metadata_props[_FORMER_LABELS] = json.dumps(sorted(labels))
    replace_node(op, producer_of(old), [new])


def former_labels(node: ir.Node) -> list[str]:
    """The names, op types and outputs of the nodes that this one has replaced."""
    labels: list[str] = json.loads(node.metadata_props.get(_FORMER_LABELS, "[]"))
    return labels


_REWRITES = {
    "BatchNormalization": _lower_batch_norm,
    "Erf": _fuse_gelu,
    "GroupNormalization": _lower_group_norm,
    "Sqrt": _fuse_normalization,
    "Tanh": _fuse_gelu,
}
