"""What a block learns from, and its loss."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantize.data import Batch
from quantize.optim.objective import LossGraph
from rewrites.builder import Builder
from rewrites.values import Array, find_values, name_of

_USUAL_SHARE = 0.8


@dataclass(frozen=True)
class Example(Batch):
    """A batch of a block's inputs in the quantized model, with its outputs in the float model."""

    targets: Sequence[Array] = ()
    # For each output, the factor of each element's error. It is 0 at padding.
    factors: Sequence[Array] = ()


class BlockObjective:
    """The sum of the outputs' weighted squared errors."""

    def __init__(self, block: ir.Model) -> None:
        self.opset = block.opset_imports[""]
        self._outputs = list(map(name_of, block.graph.outputs))

    def add_loss(self, op: Builder) -> LossGraph:
        terms, inputs = [], []
        for y in find_values(op.graph, self._outputs):
            y = op.Cast(y, to=ir.DataType.FLOAT) if y.dtype != ir.DataType.FLOAT else y
            target = op.input("target", like=y)
            factor = op.input("factor", like=ir.val("", ir.DataType.FLOAT))
            terms.append(op.reduce("ReduceSumSquare", op.Mul(op.Sub(y, target), factor)))
            inputs += [target, factor]
        return LossGraph(terms, list(map(name_of, inputs)))

    def targets(self, batch: Batch) -> list[Array]:
        assert isinstance(batch, Example)
        return list(itertools.chain(*zip(batch.targets, batch.factors, strict=True)))

    def weights(self, batch: Batch) -> Array:
        return np.full(len(self._outputs), batch.count, np.float64)


class ExampleFeed:
    """The `Feed` of a block. A step takes one of this rank's examples, whole, as a block need have no batch axis."""

    def __init__(
        self, training: Sequence[Example], validation: Sequence[Example], seed: Sequence[int]
    ) -> None:
        shapes = [tuple(x.shape for x in each.inputs.values()) for each in training]
        usual, count = Counter(shapes).most_common(1)[0]
        # Steps are faster for fixed shapes, which is worth leaving out the few batches that are not full.
        self.is_uniform = count >= _USUAL_SHARE * len(training)
        self._training = [
            x for x, shape in zip(training, shapes, strict=True) if shape == usual or not self.is_uniform
        ]
        self._validation = validation
        self._order = self._shuffled(np.random.default_rng(seed))
        self.validation_size = 1

    def _shuffled(self, rng: np.random.Generator) -> Iterator[int]:
        while True:
            yield from rng.permutation(len(self._training)).tolist()

    def example(self) -> list[Batch]:
        return [self._training[0]]

    def next_batch(self) -> list[Batch]:
        return [self._training[next(self._order)]]

    def validation(self) -> Sequence[Example]:
        return self._validation
