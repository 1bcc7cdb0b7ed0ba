"""Operators whose meaning changed by opset 13. ONNX's converter gets them wrong, differently in each release."""

from collections.abc import Callable

import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.errors import QuantizeError, describe
from rewrites.values import attribute, constant_of, input_of, optional_input

# From this opset on, all of them mean what they do today.
SETTLED_OPSET = 13

# Half a pixel less, with the rounding on the right, picks the pixel that tf_half_pixel_for_nn does.
_ROUNDING_FOR_HALF_PIXEL = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}


def _softmax(op: Builder, node: ir.Node, _: int) -> ir.Value:
    """These took all axes from `axis` on as one."""
    x, axis, function = input_of(node, 0), attribute(node, "axis", 1), getattr(op, node.op_type)
    if axis == -1 or (x.shape is not None and axis == len(x.shape) - 1):
        y: ir.Value = function(x, axis=-1)
    elif x.shape is not None and all(size == 1 for size in x.shape[axis + 1 :]):
        y = function(x, axis=axis)
    else:
        y = op.Reshape(function(op.Flatten(x, axis=axis), axis=-1), op.Shape(x))
    return y


def _early_resize(op: Builder, node: ir.Node) -> ir.Value:
    """Upsample, and Resize of opset 10. Their nearest pixel is the one before, but in shrinking the one after."""
    x, scales = input_of(node, 0), optional_input(node, 1) or op.constant(attribute(node, "scales"))

    def resize(x: ir.Value, scales: ir.Value, **attributes: str) -> ir.Value:
        return op.Resize(x, None, scales, coordinate_transformation_mode="asymmetric", **attributes)

    if attribute(node, "mode", "nearest") != "nearest":
        return resize(x, scales, mode="linear")
    known = constant_of(scales)
    if node.op_type == "Upsample" or (known is not None and known.min() >= 1):
        return resize(x, scales, nearest_mode="floor")
    shrunk = resize(x, op.Min(scales, 1.0), nearest_mode="ceil")
    if known is not None and known.max() <= 1:
        return shrunk
    return resize(shrunk, op.Max(scales, 1.0), nearest_mode="floor")


def _resize(op: Builder, node: ir.Node, opset: int) -> ir.Value:
    if opset < 11:
        return _early_resize(op, node)
    attributes = {name: each.value for name, each in node.attributes.items()}
    if attributes.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        rounding = _ROUNDING_FOR_HALF_PIXEL.get(attribute(node, "nearest_mode", "round_prefer_floor"))
        if rounding is None or attribute(node, "mode", "nearest") != "nearest":
            raise QuantizeError(
                f"{describe(node)} has a form of tf_half_pixel_for_nn that later opsets lack; "
                f"export the model with opset {SETTLED_OPSET} or newer"
            )
        attributes |= {"coordinate_transformation_mode": "half_pixel", "nearest_mode": rounding}
    # An empty tensor stood for an input that is left out.
    inputs = (None if (known := constant_of(x)) is not None and not known.size else x for x in node.inputs)
    return op.Resize(*inputs, **attributes)


# Each emits, in today's operators, what the node computed at the given opset.
UPGRADES: dict[str, Callable[[Builder, ir.Node, int], ir.Value]] = {
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _softmax),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
}
