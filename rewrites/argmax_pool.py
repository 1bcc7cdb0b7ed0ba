"""MaxPoolWithArgmax, MaxPoolGradWithArgmax and MaxPoolGradGradWithArgmax: their attributes and signatures."""

from dataclasses import dataclass
from typing import Any, Self

import onnx_ir as ir

from rewrites.builder import Builder, Names
from rewrites.errors import QuantizeError
from rewrites.signatures import FLOATS, SIGNATURES, OperatorSignature, like_inputs
from rewrites.values import attribute, input_of, rank_of

FORWARD, GRAD, GRAD_GRAD = "MaxPoolWithArgmax", "MaxPoolGradWithArgmax", "MaxPoolGradGradWithArgmax"
SPATIAL_AXES = (1, 2)

_INDICES = (ir.DataType.INT64, ir.DataType.INT32)
_REALS = (*FLOATS, *_INDICES, ir.DataType.INT16, ir.DataType.UINT16, ir.DataType.INT8, ir.DataType.UINT8)
# Opset 16 is the first in which ScatterElements can add.
_OPSET = 16


@dataclass(frozen=True)
class Pool:
    """One set of attributes, from which it emits any of the three operators. Lists are in NHWC order."""

    ksize: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str
    explicit_paddings: tuple[int, ...] = ()
    include_batch_in_index: bool = False

    @classmethod
    def of(cls, node: ir.Node) -> Self:
        return cls(
            tuple(attribute(node, "ksize")),
            tuple(attribute(node, "strides")),
            attribute(node, "padding"),
            tuple(attribute(node, "explicit_paddings", ())),
            bool(attribute(node, "include_batch_in_index")),
        )

    def __post_init__(self) -> None:
        for name, sizes in (("ksize", self.ksize), ("strides", self.strides)):
            if len(sizes) != 4 or (sizes[0], sizes[3]) != (1, 1) or not all(0 < n < 2**31 for n in sizes):
                raise QuantizeError(
                    f"{name} is {list(sizes)}; pass [1, height, width, 1] with positive 32-bit numbers"
                )
        if self.padding not in ("SAME", "VALID", "EXPLICIT"):
            raise QuantizeError(f"padding is {self.padding!r}; pass 'SAME' or 'VALID'")
        pads = self.explicit_paddings
        if self.padding != "EXPLICIT" and pads:
            raise QuantizeError(f"explicit_paddings is set, but padding is {self.padding!r}; pass 'EXPLICIT'")
        fits = len(pads) == 8 and all(0 <= pad < self.ksize[i // 2] for i, pad in enumerate(pads))
        if self.padding == "EXPLICIT" and not fits:
            raise QuantizeError(
                f"padding is 'EXPLICIT', and explicit_paddings is {list(pads)}; "
                "pass [0, 0, top, bottom, left, right, 0, 0], each smaller than the window"
            )

    def pads_along(self, axis: int) -> tuple[int, ...]:
        """The padding before and after this axis. It does not apply to SAME."""
        return self.explicit_paddings[2 * axis : 2 * axis + 2] or (0, 0)

    def outputs_for(self, x: ir.Value) -> list[ir.Value]:
        """Values with the types and shapes of the pooled x and of its argmax."""
        dims: list[int | ir.SymbolicDim | None] = [None] * 4 if x.shape is None else [*x.shape]
        if len(dims) != 4:
            raise QuantizeError(f"the input has the shape {x.shape}; pass [batch, height, width, channels]")
        for axis in SPATIAL_AXES:
            size = dims[axis]
            dims[axis] = self._windows_along(axis, size) if isinstance(size, int) else None
        return [ir.Value(type=each, shape=ir.Shape(dims)) for each in (x.type, ir.TensorType(_INDICES[0]))]

    def argmax(self, op: Builder, x: ir.Value) -> ir.Value:
        return op.custom(FORWARD, x, like=self.outputs_for(x), **self._attributes()).outputs[1]

    def grad(self, op: Builder, x: ir.Value, dy: ir.Value, argmax: ir.Value) -> ir.Value:
        return op.custom(GRAD, x, dy, argmax, like=[x], **self._attributes()).outputs[0]

    def grad_grad(self, op: Builder, x: ir.Value, ddx: ir.Value, argmax: ir.Value) -> ir.Value:
        like = self.outputs_for(x)[:1]
        return op.custom(GRAD_GRAD, x, ddx, argmax, like=like, **self._attributes()).outputs[0]

    def _windows_along(self, axis: int, size: int) -> int:
        if self.padding == "SAME":
            return -(-size // self.strides[axis])
        slack = size + sum(self.pads_along(axis)) - self.ksize[axis]
        if slack < 0 or size == 0:
            raise QuantizeError(
                f"the window, of {self.ksize[axis]} cells, is larger than the input, of {size}; pad with 'SAME'"
            )
        return slack // self.strides[axis] + 1

    def _attributes(self) -> dict[str, Any]:
        return {name: None if value == () else value for name, value in vars(self).items()}


def _pooled(node: ir.Node) -> list[ir.Value]:
    return Pool.of(node).outputs_for(input_of(node, 0))


def _check(node: ir.Node) -> None:
    _pooled(node)
    if attribute(node, "Targmax", _INDICES[0]) not in _INDICES:
        raise QuantizeError(f"Targmax is {attribute(node, 'Targmax')}; pass ONNX's INT64 (7) or INT32 (6)")
    if node.op_type != FORWARD and rank_of(input_of(node, 2)) not in (4, None):
        raise QuantizeError(
            f"argmax has the wrong shape, {input_of(node, 2).shape}; pass that of the pooled input"
        )


def _cast_narrow_argmax(node: ir.Node, names: Names) -> None:
    """onnxruntime picks a kernel by its inputs' types alone, so an int32 argmax is cast from an int64 one."""
    if attribute(node, "Targmax") != ir.DataType.INT32:
        return
    wide = node.outputs[1]
    narrow = ir.Value(name=wide.name, type=ir.TensorType(ir.DataType.INT32), shape=wide.shape)
    wide.replace_all_uses_with(narrow, replace_graph_outputs=True)
    wide.name, wide.type = names.fresh(f"{narrow.name}/int64"), ir.TensorType(ir.DataType.INT64)
    node.attributes["Targmax"] = ir.AttrInt64("Targmax", int(ir.DataType.INT64))
    to = {"to": int(ir.DataType.INT32)}
    node.append(ir.node("Cast", [wide], to, outputs=[narrow], name=names.fresh(f"{narrow.name}/Cast")))


_ATTRIBUTES = {
    "ksize": tuple,
    "strides": tuple,
    "padding": str,
    "explicit_paddings": (),
    "include_batch_in_index": 0,
    "Targmax": int(ir.DataType.INT64),
}
_GRADIENT_INPUTS = {"input": _REALS, "grad": _REALS, "argmax": _INDICES}

SIGNATURES[FORWARD] = OperatorSignature(
    {"input": _REALS}, _pooled, _ATTRIBUTES, _check, opset=_OPSET, lower=_cast_narrow_argmax
)
SIGNATURES[GRAD] = OperatorSignature(_GRADIENT_INPUTS, like_inputs(0), _ATTRIBUTES, _check, opset=_OPSET)
SIGNATURES[GRAD_GRAD] = OperatorSignature(
    _GRADIENT_INPUTS, lambda node: _pooled(node)[:1], _ATTRIBUTES, _check, opset=_OPSET
)
