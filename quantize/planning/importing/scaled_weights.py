"""Recognizes the weights of layers that compute in float, which an export stores as Mul(Cast(levels), scale)."""

import numpy as np
import onnx_ir as ir

from quantize.graph.dataflow import readers_of_weight
from rewrites.builder import Builder
from rewrites.editing import prune, replace_uses
from rewrites.layers import WEIGHTED_OPS
from rewrites.values import Array, attribute, constant_of, constant_tensor, input_of, is_op

# Node metadata of a layer whose weight came in this form. An export writes it so again.
CAST_WEIGHT = "onnx_qat.cast_weight"

_LEVEL_TYPES = (ir.DataType.INT8, ir.DataType.INT16)


def spell_as_dequantize(graph: ir.Graph) -> None:
    """Replace each such Cast and Mul by the DequantizeLinear that computes the same, and mark its layers."""
    op, changed = Builder(graph, "stored"), False
    for node in [node for node in graph if is_op(node, "Mul") and not node.outputs[0].is_graph_output()]:
        levels, scale = _levels_behind(input_of(node, 0)), constant_of(node.inputs[1])
        if levels is None or scale is None or scale.dtype != np.float32 or not (scale > 0).all():
            continue
        layers = [each for each in readers_of_weight(node.outputs[0]) if is_op(each, *WEIGHTED_OPS)]
        value, dtype, shape = levels
        if not layers or (axes := _channel_axes(scale, shape)) is None:
            continue
        scale = scale.reshape(-1 if axes else ())
        parameters = (
            op.initializer(f"{value.name}/{label}", array)
            for label, array in (("scale", scale), ("zero_point", np.zeros(scale.shape, dtype.numpy())))
        )
        weight = op.DequantizeLinear(value, *parameters, axis=axes[0] if axes else None)
        replace_uses(tuple(node.outputs[0].uses()), weight)
        for layer in layers:
            layer.metadata_props[CAST_WEIGHT] = "1"
        changed = True
    if changed:
        prune(graph)
        graph.sort()


def _levels_behind(value: ir.Value) -> tuple[ir.Value, ir.DataType, tuple[int, ...]] | None:
    """Return the stored integers that a Cast turns into these floats, with their type and shape."""
    cast = value.producer()
    if cast is None or not is_op(cast, "Cast") or attribute(cast, "to") != ir.DataType.FLOAT:
        return None
    levels = input_of(cast, 0)
    # Levels of 4 bits are widened by a Cast of their own.
    widening = levels.producer() if is_op(levels.producer(), "Cast") else None
    tensor = constant_tensor(levels if widening is None else input_of(widening, 0))
    if tensor is None or not tensor.dtype.is_integer():
        return None
    dtype = tensor.dtype if widening is None else ir.DataType(attribute(widening, "to"))
    return (levels, dtype, tuple(tensor.shape.numpy())) if dtype in _LEVEL_TYPES else None


def _channel_axes(scale: Array, shape: tuple[int, ...]) -> list[int] | None:
    """Return the weight's axis along which the scale varies, or no axis. None if it is no scale by channel."""
    first = len(shape) - scale.ndim
    axes = [first + axis for axis, size in enumerate(scale.shape) if size > 1]
    fits = first >= 0 and len(axes) <= 1 and all(shape[axis] == scale.size for axis in axes)
    return axes if fits else None
