"""What function bodies share to behave as the kernels do: checks of shapes, and types to compute in."""

import onnx_ir as ir

from rewrites.builder import Builder

# onnxruntime has few kernels for the narrow types, and these wider ones hold them exactly.
_WIDER = {
    **dict.fromkeys([ir.DataType.FLOAT16, ir.DataType.BFLOAT16], ir.DataType.FLOAT),
    **dict.fromkeys(
        [ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16], ir.DataType.INT32
    ),
}


def widened(op: Builder, x: ir.Value) -> ir.Value:
    return op.Cast(x, to=_WIDER[x.dtype]) if x.dtype is not None and x.dtype in _WIDER else x


def narrowed(op: Builder, x: ir.Value, like: ir.Value) -> ir.Value:
    """Undo `widened(op, like)`."""
    return op.Cast(x, to=like.dtype) if like.dtype in _WIDER else x


def require_shape(op: Builder, x: ir.Value, shape: ir.Value, label: str) -> ir.Value:
    """Return x, with a check that fails the run unless it has this shape."""
    actual = op.Shape(x)
    # Both lists are equally long whatever the ranks, and equal only if the shapes are.
    same = op.Equal(op.Concat(actual, [-1], shape, axis=0), op.Concat(shape, [-1], actual, axis=0))
    return op.require(same, x, f"{label} has the wrong shape")


def is_finite(op: Builder, x: ir.Value) -> ir.Value:
    return op.Equal(op.Sub(x, x), 0.0)
