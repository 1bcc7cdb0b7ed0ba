"""What a model's outputs mean, and how labels line up with them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from quantize.graph.quantizer import is_quantizer
from quantize.graph.record import model_outputs
from rewrites.errors import QuantizeError, suggest
from rewrites.values import Array, attribute, input_of, is_float, is_op, name_of

# PyTorch's mark for a position that has no label.
IGNORED_LABEL = -100
# The input that marks real tokens, by the convention of Hugging Face's exporters.
PADDING_MASK = "attention_mask"


@dataclass(frozen=True)
class Head:
    """A float result of the model. `activation` is the op type that makes it a probability, if any does."""

    name: str
    value: ir.Value
    logits: ir.Value
    activation: str | None = None
    axis: int = -1


def heads_of(graph: ir.Graph) -> list[Head]:
    """The outputs that a loss can reach. The index from an ArgMax stands for the scores behind it."""
    heads: dict[ir.Value, Head] = {}
    for output in model_outputs(graph):
        value = _look_through(output, "ArgMax", "Cast", "Identity")
        if not is_float(value) or value.producer() is None:
            continue
        if value in heads and not is_float(output):
            continue
        activation = _look_through(value, "Identity", past_quantizers=True).producer()
        if activation is not None and is_op(activation, "Softmax", "LogSoftmax", "Sigmoid"):
            heads[value] = Head(
                name_of(output),
                value,
                input_of(activation, 0),
                activation.op_type,
                attribute(activation, "axis", -1),
            )
        else:
            heads[value] = Head(name_of(output), value, value)
    return list(heads.values())


def _look_through(value: ir.Value, *op_types: str, past_quantizers: bool = False) -> ir.Value:
    while (node := value.producer()) is not None:
        if is_op(node, "Cast") and value.dtype == ir.DataType.FLOAT:
            break
        if not (is_op(node, *op_types) or (past_quantizers and is_quantizer(node))):
            break
        value = input_of(node, 0)
    return value


def labelled_head(heads: list[Head], name: str | None) -> Head | None:
    """The named output, or else the first. None if the model has no float output."""
    names = [head.name for head in heads]
    if name is not None and name not in names:
        raise QuantizeError(f"the model has no float output '{name}'; {suggest(name, names)}")
    return heads[0 if name is None else names.index(name)] if heads else None


@dataclass(frozen=True)
class LabelLayout:
    """Scores are rival classes along `axis`, or, if that is None, each a yes or no of its own."""

    axis: int | None
    # Whether the labels are indices along the axis, rather than shaped like the scores.
    indexed: bool

    @classmethod
    def of(cls, head: Head, scores: Array, labels: Array, label_range: tuple[int, int] | None) -> Self:
        """Work the layout out from one batch, and refuse labels that do not fit."""
        about = f"the output '{head.name}' of shape {list(scores.shape)}"
        remedy = "fix them, name their output, or distill without them"
        if _squeezed(labels.shape) == _squeezed(scores.shape) and labels.size == scores.size:
            least, greatest = label_range or (labels.min(initial=0), labels.max(initial=0))
            if least < 0 or greatest > 1:
                raise QuantizeError(
                    f"labels run from {least} to {greatest}, but {about} takes 0 to 1; {remedy}"
                )
            axis = (
                head.axis
                if head.activation
                else next((a for a in (1, -1) if _sums_to_one(labels, scores, a)), None)
            )
            return cls(None if head.activation == "Sigmoid" else axis, indexed=False)
        axes = [head.axis] if head.activation in ("Softmax", "LogSoftmax") else [-1, 1]
        # Square scores fit both ways: images have their classes first, and sequences last.
        for axis in reversed(axes) if scores.ndim > 3 else axes:
            if (
                scores.ndim > 1
                and label_range
                and _squeezed(scores.sum(axis).shape) == _squeezed(labels.shape)
            ):
                least, greatest = label_range
                if greatest >= scores.shape[axis] or (least < 0 and least != IGNORED_LABEL):
                    raise QuantizeError(
                        f"labels run from {least} to {greatest}, but {about} has the classes 0 to "
                        f"{scores.shape[axis] - 1}; {remedy}"
                    )
                return cls(axis, indexed=True)
        raise QuantizeError(f"labels of shape {list(labels.shape)} do not fit {about}; {remedy}")

    def dense(self, labels: Array, shape: tuple[int, ...]) -> Array:
        """The labels as probabilities shaped like the scores. An ignored position has none."""
        if not self.indexed or self.axis is None:
            return labels.astype(np.float32).reshape(shape)
        axis = self.axis % len(shape)
        classes = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))
        dense: Array = (labels.reshape(*shape[:axis], 1, *shape[axis + 1 :]) == classes).astype(np.float32)
        return dense

    def hits(self, head: Head, scores: Array, labels: Array) -> Array:
        """For each labelled position, whether the scores pick its label."""
        dense = self.dense(labels, scores.shape)
        if self.axis is None:
            return np.ravel((scores > (0.5 if head.activation else 0.0)) == (dense > 0.5))
        right: Array = scores.argmax(self.axis) == dense.argmax(self.axis)
        return right[dense.any(self.axis)]


def real_positions(inputs: Mapping[str, Array], output: Array) -> Array | None:
    """For an output with a vector per token, which tokens are not padding, shaped to broadcast against it.

    What a transformer returns for padding is never read, and is so sensitive that it would swamp the rest.
    """
    mask = inputs.get(PADDING_MASK)
    if mask is None or mask.ndim != 2 or output.ndim != 3 or output.shape[:2] != mask.shape:
        return None
    real: Array = mask[..., None] != 0
    return real


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _sums_to_one(labels: Array, scores: Array, axis: int) -> bool:
    if scores.ndim < 2 or scores.shape[axis] == 1:
        return False
    return bool(np.allclose(labels.reshape(scores.shape).sum(axis), 1, atol=1e-3))
