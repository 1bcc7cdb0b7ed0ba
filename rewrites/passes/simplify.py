"""Small rewrites that bring nodes into the one form that later passes know."""

import logging

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.editing import replace_value
from rewrites.layers import BIAS, is_parameter
from rewrites.values import array_of, assign, attribute, constant_of, input_of, is_op, optional_input, rank_of

logger = logging.getLogger("onnx_qat")


def remove_no_ops(graph: ir.Graph, keep_identities: bool) -> None:
    """Bypass Identity, Dropout outside training and Cast to the same type, which hide what feeds what."""
    for node in list(graph.all_nodes()):
        if not _passes_input_on(node) or node.outputs[0].is_graph_output():
            continue
        x = input_of(node, 0)
        if not (keep_identities and is_op(node, "Identity") and not x.is_initializer()):
            node.outputs[0].replace_all_uses_with(x)
            assert node.graph is not None
            node.graph.remove(node, safe=True)


def _passes_input_on(node: ir.Node) -> bool:
    if is_op(node, "Dropout"):
        mode = optional_input(node, 2)
        mask_is_used = any(mask.uses() or mask.is_graph_output() for mask in node.outputs[1:])
        return not mask_is_used and (mode is None or constant_of(mode) == np.False_)
    return is_op(node, "Identity") or (
        is_op(node, "Cast") and attribute(node, "to") == input_of(node, 0).dtype
    )


def simplify_average_pools(graph: ir.Graph) -> None:
    """Drop attributes that change nothing, but that onnxruntime's integer kernel refuses or misreads."""
    for node in graph:
        if is_op(node, "AveragePool"):
            if set(attribute(node, "dilations", ())) == {1}:
                del node.attributes["dilations"]
            if not any(attribute(node, "pads", ())) and not attribute(node, "auto_pad", "").startswith(
                "SAME"
            ):
                node.attributes.pop("count_include_pad", None)


def resize_all_axes(op: Builder) -> None:
    """Give a Resize a scale or a size for every axis. onnxruntime misreads `axes` beside an integer convolution."""
    found = [node for node in op.graph if is_op(node, "Resize") and "axes" in node.attributes]
    for node in found:
        x, sizes, axes = input_of(node, 0), optional_input(node, 3), list(attribute(node, "axes"))
        scales, rank = constant_of(optional_input(node, 2)), rank_of(x)
        if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
            continue
        if sizes is None and scales is not None and rank is not None:
            whole = np.ones(rank, np.float32)
            whole[axes] = scales
            node.replace_input_with(2, op.initializer(f"{node.name}/scales", whole))
        elif sizes is not None and attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch":
            with op.scope(node.name or ""):
                node.replace_input_with(3, op.ScatterElements(op.Shape(x), axes, sizes))
        else:
            continue
        node.replace_input_with(1, None)
        del node.attributes["axes"]
    if found:
        op.graph.sort()


def lower_early_group_norms(model: ir.Model) -> None:
    """Decompose GroupNormalization before opset 21, whose scale per group ONNX withdrew and cannot convert."""
    found = [node for node in model.graph if is_op(node, "GroupNormalization")]
    if not found or model.opset_imports[""] >= 21:
        return
    op = Builder(model.graph)
    for node in found:
        x = input_of(node, 0)
        with op.scope(node.name or ""):
            groups = op.Reshape(x, [0, attribute(node, "num_groups"), -1])
            normal = op.InstanceNormalization(
                groups, *node.inputs[1:], epsilon=attribute(node, "epsilon", 1e-5)
            )
            replace_value(op, node.outputs[0], op.Reshape(normal, op.Shape(x)))
        model.graph.remove(node, safe=True)
    model.graph.sort()


def replace_qdq_by_clip(op: Builder) -> None:
    """Undo an earlier tool's rounding of activations. Its clamp stays: it may be standing in for a Relu."""
    replaced = 0
    for node in list(op.graph):
        quantize = input_of(node, 0).producer() if is_op(node, "DequantizeLinear") else None
        bounds = None if quantize is None else _bounds_of_pair(quantize, node)
        if quantize is not None and bounds is not None:
            node.op_type = "Clip"
            node.attributes.clear()
            node.resize_inputs(3)
            ends = (op.initializer(f"{node.name}/{end}", np.float32(bounds[end])) for end in ("min", "max"))
            for index, value in enumerate((input_of(quantize, 0), *ends)):
                node.replace_input_with(index, value)
            replaced += 1
    if replaced:
        logger.warning("%d tensors were quantized already; they get new scales", replaced)


def _bounds_of_pair(quantize: ir.Node, dequantize: ir.Node) -> dict[str, float] | None:
    dtype = quantize.outputs[0].dtype
    if not is_op(quantize, "QuantizeLinear") or dtype is None or not dtype.is_integer():
        return None
    grids = []
    for node in (quantize, dequantize):
        given = optional_input(node, 2)
        scale, zero_point = constant_of(node.inputs[1]), np.zeros(()) if given is None else constant_of(given)
        if scale is None or zero_point is None or scale.size != 1:
            return None
        grids.append((float(scale.item()), int(zero_point.item())))
    step, zero = grids[0]
    return (
        {"min": (dtype.min - zero) * step, "max": (dtype.max - zero) * step} if grids[0] == grids[1] else None
    )


def own_input(op: Builder, node: ir.Node, index: int) -> ir.Value:
    """The node's initializer at this position, which is copied first if anything else reads it."""
    value = input_of(node, index)
    if len(value.uses()) > 1 or value.is_graph_output():
        value = op.initializer(f"{value.name}/{node.name}", array_of(value))
        node.replace_input_with(index, value)
    return value


def give_layers_plain_biases(op: Builder) -> None:
    """Fold Gemm's alpha and beta, and give each layer a bias vector of its own, to round to its own scale."""
    for node in op.graph:
        if not is_op(node, "Conv", "Gemm") or not is_parameter(node.inputs[1]):
            continue
        if (alpha := attribute(node, "alpha", 1.0)) != 1.0:
            weight = own_input(op, node, 1)
            assign(weight, array_of(weight) * np.float32(alpha))
            del node.attributes["alpha"]
        if is_parameter(optional_input(node, BIAS)):
            bias = own_input(op, node, BIAS)
            if is_op(node, "Gemm") and array_of(bias).shape[:-1] in ((), (1,)):
                width = array_of(input_of(node, 1)).shape[0 if attribute(node, "transB") else 1]
                row = np.broadcast_to(array_of(bias).reshape(-1), (width,))
                assign(bias, row * np.float32(attribute(node, "beta", 1.0)))
                node.attributes.pop("beta", None)


def count_indices_from_start(op: Builder) -> None:
    """Make a Gather's constant indices positive, where the size of its axis is known."""
    for node in op.graph:
        indices = constant_of(node.inputs[1]) if is_op(node, "Gather") else None
        shape = None if indices is None else input_of(node, 0).shape
        size = None if shape is None else shape[attribute(node, "axis", 0)]
        if indices is not None and isinstance(size, int) and (indices < 0).any():
            node.replace_input_with(1, op.initializer(f"{node.name}/indices", indices % size))
