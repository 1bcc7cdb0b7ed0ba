"""Lets a quantizer and its gradient apply the Relu or Clip in front of them, whose output is then never stored."""

from typing import Any

import numpy as np
import onnx_ir as ir

from quantize.operators.op_types import QUANTIZER_GRAD, VARIABLE_QUANTIZERS
from rewrites.builder import DOMAIN
from rewrites.editing import prune
from rewrites.topology import only_reader
from rewrites.values import constant_of, input_of, is_op, optional_input

_LARGEST = float(np.finfo(np.float32).max)


def activated(op_type: str) -> str:
    """The op type of the kernel that applies an activation and then this operator."""
    return f"Activated{op_type}"


class FuseActivationsPass(ir.passes.InPlacePass):
    """Fuse each activation that only quantizers and their gradients read. Results stay bit-identical."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        fused = [_fuse(node) for node in list(model.graph) if is_op(node, "Relu", "Clip")]
        prune(model.graph, keep=model.graph.initializers)
        return ir.passes.PassResult(model, any(fused))


def _fuse(activation: ir.Node) -> bool:
    x, y, attributes = input_of(activation, 0), activation.outputs[0], _attributes(activation)
    ours = [use for use in y.uses() if use.node.domain == DOMAIN and use.node.graph is y.graph]
    quantizers = [use for use in ours if use.node.op_type in VARIABLE_QUANTIZERS and use.idx == 0]
    gradients = [use for use in ours if use.node.op_type == QUANTIZER_GRAD and use.idx == 1]
    products = [_masking(use.node.outputs[0], activation) for use in gradients]
    if attributes is None or y.is_graph_output() or not quantizers or None in products:
        return False
    # Each gradient accounts for two uses: its own, and that of the comparison in its mask.
    if len(y.uses()) != len(quantizers) + 2 * len(gradients):
        return False
    for node, index in (*quantizers, *gradients):
        node.op_type = activated(node.op_type)
        node.replace_input_with(index, x)
        for each in ir.convenience.convert_attributes(attributes):
            node.attributes[each.name] = each
    for product in filter(None, products):
        product.op_type = "Identity"
        product.resize_inputs(1)
    return True


def _attributes(activation: ir.Node) -> dict[str, Any] | None:
    if activation.op_type == "Relu":
        return {"clip_min": 0.0, "clip_max": np.inf, "relu": 1}
    bounds = []
    for index, default in ((1, -_LARGEST), (2, _LARGEST)):
        given = optional_input(activation, index)
        bound = np.array(default) if given is None else constant_of(given)
        if bound is None or bound.size != 1:
            return None
        bounds.append(float(bound.item()))
    low, high = bounds
    return {"clip_min": low, "clip_max": high, "relu": 0} if low <= 0 <= high else None


def _masking(dy: ir.Value, activation: ir.Node) -> ir.Node | None:
    """The Mul by which the activation's gradient rule masks dy, if nothing else reads that."""
    product = only_reader(dy)
    if product is None or not is_op(product, "Mul") or product.inputs[0] is not dy:
        return None
    cast = input_of(product, 1).producer()
    test = input_of(cast, 0).producer() if cast is not None and is_op(cast, "Cast") else None
    if test is None:
        return None
    x, y = activation.inputs[0], activation.outputs[0]
    if activation.op_type == "Clip":
        return product if is_op(test, "Equal") and tuple(test.inputs) == (x, y) else None
    if not is_op(test, "Greater") or test.inputs[0] is not y:
        return None
    threshold = constant_of(test.inputs[1])
    return product if threshold is not None and threshold.shape == () and threshold == 0 else None
