"""The forms of operators that Qualcomm's HTP lacks or computes wrongly, as its simulator shows."""

import numpy as np
import onnx_ir as ir

from rewrites.layers import BIAS
from rewrites.values import attribute, constant_of, input_of, is_op, optional_input, rank_of

_HIGHEST_RANK, _HIGHEST_RANK_OF_PRODUCT = 5, 4
_GARBLED_ROWS = 16


def refusal(node: ir.Node) -> str | None:
    """Why the HTP must not get this node, although it has its operator. Weights may be stored or dequantized."""
    if any((rank_of(y) or 0) > _HIGHEST_RANK for y in (*node.inputs[:1], *node.outputs) if y is not None):
        return f"the HTP has no tensors of more than {_HIGHEST_RANK} axes"
    if not is_op(node, "Split") and any(y.uses() or y.is_graph_output() for y in node.outputs[1:]):
        return "the HTP lacks its further outputs"
    if is_op(node, "LayerNormalization") and _is_one_matrix_of(input_of(node, 0), _GARBLED_ROWS):
        return f"the HTP garbles a normalization of exactly {_GARBLED_ROWS} rows on its way to a product"
    return None if _has_right_kernel(node) else f"the HTP has no right kernel for this form of {node.op_type}"


def needs_one_scale(layer: ir.Node) -> bool:
    """The HTP reads the scales of a grouped ConvTranspose as if each output channel had its own."""
    return is_op(layer, "ConvTranspose") and attribute(layer, "group", 1) > 1


def _has_right_kernel(node: ir.Node) -> bool:
    match node.op_type:
        case "AveragePool":
            return not attribute(node, "ceil_mode") and not attribute(node, "dilations")
        case "MaxPool":
            return len(attribute(node, "kernel_shape")) < 3 and set(attribute(node, "dilations", [1])) == {1}
        case "Conv" | "ConvTranspose" | "Gemm":
            is_dilated = is_op(node, "ConvTranspose") and set(attribute(node, "dilations", [1])) != {1}
            bias = optional_input(node, BIAS)
            weight = input_of(node, 1).producer()
            has_channels = (
                weight is not None and is_op(weight, "DequantizeLinear") and "axis" in weight.attributes
            )
            if is_dilated or (has_channels and needs_one_scale(node)):
                return False
            return bias is None or (_is_stored(bias) and rank_of(bias) == 1)
        case "MatMul":
            return (rank_of(node.outputs[0]) or 0) <= _HIGHEST_RANK_OF_PRODUCT
        case "Gather":
            return (rank_of(input_of(node, 1)) or 0) <= 2 and (rank_of(node.outputs[0]) or 0) < _HIGHEST_RANK
        case "Div":
            # A divisor that is rounded to 0 would have no quotient.
            divisor = input_of(node, 1)
            return _is_stored(divisor) and all(size == 1 for size in divisor.shape or ())
        case "Max" | "Min":
            return len(node.inputs) == 2
        case "InstanceNormalization" | "LayerNormalization" | "RMSNormalization" | "PRelu":
            is_last = attribute(node, "axis", -1) in (-1, (rank_of(input_of(node, 0)) or 0) - 1)
            return is_last and all(_is_stored(x) for x in node.inputs[1:] if x is not None)
        case "Clip":
            return all(constant_of(x) is not None for x in node.inputs[1:] if x is not None)
        case "Pad":
            return bool(attribute(node, "mode") != "wrap")
        case "Resize":
            return _samples_right_places(node)
    return True


def _is_one_matrix_of(x: ir.Value, rows: int) -> bool:
    """A free size counts as 1, which is what a chip usually gets."""
    sizes = [size if isinstance(size, int) else 1 for size in x.shape or ()]
    return sizes[-2:-1] == [rows] and set(sizes[:-2]) <= {1}


def _is_stored(value: ir.Value) -> bool:
    node = value.producer()
    return constant_of(node.inputs[0] if node and is_op(node, "DequantizeLinear") else value) is not None


def _samples_right_places(resize: ir.Node) -> bool:
    """The HTP derives the scales from the sizes, and rounds to the nearest pixel in ways of its own."""
    scales, has_sizes = constant_of(optional_input(resize, 2)), optional_input(resize, 3) is not None
    is_whole = not has_sizes and scales is not None and bool(np.all(scales == np.rint(scales)))
    if not (is_whole or has_sizes) or attribute(resize, "antialias") or attribute(resize, "axes"):
        return False
    coordinates = attribute(resize, "coordinate_transformation_mode", "half_pixel")
    if (mode := attribute(resize, "mode", "nearest")) == "linear":
        return coordinates in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
    rounding = coordinates, attribute(resize, "nearest_mode", "round_prefer_floor")
    is_default = rounding == ("half_pixel", "round_prefer_floor")
    return mode == "nearest" and (rounding == ("asymmetric", "floor") or (is_default and is_whole))
