"""How labels line up with the scores of an output."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from quantize.data.next_tokens import IGNORED_LABEL
from quantize.graph.roles import Head
from rewrites.errors import QuantizeError
from rewrites.values import Array


@dataclass(frozen=True)
class LabelLayout:
    """Scores are exclusive classes along `axis`. If that is None, each score is a binary decision."""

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
            axis: int | None = head.axis
            if not head.activation:
                axis = next((a for a in (1, -1) if _sums_to_one(labels, scores, a)), None)
            return cls(None if head.activation == "Sigmoid" else axis, indexed=False)
        axes = [head.axis] if head.has_classes else [-1, 1]
        # Square scores fit both ways: images have their classes first, and sequences last.
        for axis in reversed(axes) if scores.ndim > 3 else axes:
            if (
                # A model without a batch axis has one vector of scores for one label.
                (scores.ndim > 1 or scores.size > labels.size == 1)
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
        """The labels as probabilities shaped like the scores. An ignored position is all zeros."""
        if not self.indexed or self.axis is None:
            return labels.astype(np.float32).reshape(shape)
        axis = self.axis % len(shape)
        classes = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))
        dense: Array = (labels.reshape(*shape[:axis], 1, *shape[axis + 1 :]) == classes).astype(np.float32)
        return dense

    def hits(self, head: Head, scores: Array, labels: Array) -> Array:
        """For each labelled position, whether the scores pick its label."""
        if self.indexed:
            picked = scores.argmax(self.axis)
            given = labels.reshape(picked.shape)
            return np.extract(given != IGNORED_LABEL, picked == given)
        dense = self.dense(labels, scores.shape)
        if self.axis is None:
            return np.ravel((scores > (0.5 if head.activation else 0.0)) == (dense > 0.5))
        right: Array = scores.argmax(self.axis) == dense.argmax(self.axis)
        return right[dense.any(self.axis)]


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _sums_to_one(labels: Array, scores: Array, axis: int) -> bool:
    if scores.ndim < 2 or scores.shape[axis] == 1:
        return False
    return bool(np.allclose(labels.reshape(scores.shape).sum(axis), 1, atol=1e-3))
