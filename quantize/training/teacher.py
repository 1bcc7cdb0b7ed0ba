"""The float model's outputs, which are computed once per sample as far as memory allows."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantize.data import Batch
from quantize.graph.modes import float_model
from quantize.graph.roles import Head, Roles
from quantize.runtime.backend import Backend
from quantize.training.other_teacher import other_teacher
from quantize.training.teacher_cache import TeacherCache
from rewrites.layers import MASK_MAGNITUDE
from rewrites.loading import ModelSource
from rewrites.program import RunError
from rewrites.values import Array

CACHE_BYTES = 256 << 20
# With these, the sizes of the outputs may depend on more than the sizes of the inputs.
_SIZED_BY_CONTENT = ("Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Unique")


class Teacher:
    """The teacher is the graph with its original float weights, unless an `other` model is given."""

    def __init__(
        self,
        model: ir.Model,
        heads: Sequence[Head],
        backend: Backend,
        other: ModelSource | None = None,
        marks_padding: bool = True,
        caches: bool = True,
    ) -> None:
        self._heads, self._marks_padding = heads, marks_padding
        self._roles = Roles.of(model.graph)
        if other is None:
            teacher = float_model(model, original=True, outputs=[head.scores for head in heads])
        else:
            teacher = other_teacher(other, model, heads)
        self._program = backend.open(teacher, keeps_memory=caches)
        self.cache = TeacherCache(CACHE_BYTES if caches else 0)
        # Whether each output row depends on its own sample alone. The first batch of distinct samples tests this.
        self._separable: bool | None = None if caches else False
        self._shapes: dict[Hashable, list[tuple[int, ...]]] = {}
        self._has_fixed_shapes = not any(
            node.op_type in _SIZED_BY_CONTENT for node in teacher.graph.all_nodes()
        )

    def outputs(self, batch: Batch) -> list[Array]:
        """Return one array per head. Padded positions get the value that the loss ignores."""
        rows, known = batch.places, self.cache.outputs
        if len(rows) == 1 and rows[0] in known:
            return known[rows[0]]
        if self._separable and rows and all(row in known for row in rows):
            per_head = list(zip(*(known[row] for row in rows), strict=True))
            if all(part.shape == parts[0].shape for parts in per_head for part in parts):
                return [np.concatenate(parts) for parts in per_head]
        outputs = self._run(batch.inputs)
        if len(rows) == 1:
            self.cache.keep(rows[0], outputs)
        elif len(set(rows)) > 1:
            if self._separable is None:
                self._separable = self._separates(batch, outputs)
            for index, row in enumerate(rows if self._separable else ()):
                self.cache.keep(row, [y[index : index + 1] for y in outputs])
        return outputs

    def restore(self, arrays: Mapping[str, Array]) -> None:
        """Fill the cache from a checkpoint, unless the release that saved it saw other heads in the model."""
        self.cache.restore(arrays)
        if any(len(outputs) != len(self._heads) for outputs in self.cache.outputs.values()):
            self.cache.restore({})

    def shapes(self, batch: Batch) -> list[tuple[int, ...]]:
        """Return the outputs' shapes. Unless those depend on the data, the model runs only for new input shapes."""
        # A value that the samples share may set a size, as a scale does. A whole run has no other values.
        if batch.shared.issuperset(batch.inputs):
            return [y.shape for y in self.outputs(batch)]
        key = tuple((x.shape, name in batch.shared and x.tobytes()) for name, x in batch.inputs.items())
        if key not in self._shapes or not self._has_fixed_shapes:
            self._shapes[key] = [y.shape for y in self.outputs(batch)]
        return self._shapes[key]

    def _run(self, inputs: dict[str, Array]) -> list[Array]:
        outputs = [y.astype(np.float32, copy=False) for y in self._program.run(inputs).values()]
        for head, y in zip(self._heads, outputs, strict=True) if self._marks_padding else ():
            if head.activation != "Sigmoid" and (real := self._roles.real_positions(inputs, y)) is not None:
                np.copyto(y, 0.0 if head.activation == "Softmax" else -np.inf, where=~real)
        return outputs

    def _separates(self, batch: Batch, outputs: list[Array]) -> bool:
        """Whether the output rows follow their samples when those are reordered, repeated and dropped."""
        count = len(batch.places)
        if not self._has_fixed_shapes or any(y.shape[:1] != (count,) for y in outputs):
            return False
        order = count - 1 - np.arange(count) // 2
        try:
            moved = self._run(batch.reordered(order))
        except RunError:
            return False
        return all(_agree(y[order], again) for y, again in zip(outputs, moved, strict=True))


def _agree(y: Array, again: Array) -> bool:
    """Whether the two arrays differ by no more than float rounding."""
    tolerance = 1e-5 * np.abs(y).max(initial=0.0, where=np.abs(y) < MASK_MAGNITUDE)
    return y.shape == again.shape and np.allclose(y, again, rtol=0, atol=tolerance)
