"""Takes the blocks in order, each on the inputs that the finished blocks before it produce."""

import itertools
import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantize.calibration.correction import Method, corrections_of, rows_wanted
from quantize.calibration.layers import CorrectableLayer, correctable_layers
from quantize.calibration.segments import Segment
from quantize.calibration.source import Source
from quantize.calibration.sweep import Sweep
from quantize.data import Batch
from quantize.graph.roles import Roles, positions_in
from quantize.optim.fit import Fit
from quantize.optim.gains import scalable_weights, with_gains_applied
from quantize.optim.settings import FitSettings
from quantize.optim.step import NothingToTrainError
from quantize.optim.units import units_of
from quantize.optim.validation import Validator
from quantize.reconstruction.examples import BlockObjective, Example, ExampleFeed
from quantize.reconstruction.partition import Block
from quantize.reconstruction.soft_rounding import can_soften, hardened, soften
from rewrites.layers import MASK_MAGNITUDE
from rewrites.mapped import Spill, release_pages
from rewrites.topology import reads
from rewrites.values import Array, assign, find_values, input_of, name_of

logger = logging.getLogger("onnx_qat")

_FEWEST_BATCHES_TO_CORRECT = 16
_METHOD = Method(rounds_all=True)


@dataclass(frozen=True)
class Lesson(Source):
    """Its batches are the samples to learn from, and then those that are `held_out`."""

    held_out: Source | None = None

    def training_batches(self) -> Iterator[Batch]:
        return super().batches()

    def validation_batches(self) -> Iterator[Batch]:
        assert self.held_out is not None
        return self.held_out.batches()

    def batches(self) -> Iterator[Batch]:
        return itertools.chain(self.training_batches(), self.validation_batches())


@dataclass(frozen=True)
class _Facts:
    """What is kept of a batch of samples."""

    count: int
    real_tokens: Array | None


class Learner:
    """Edits `quantized`, a stateless graph. `exact` is its float model from before any correction."""

    def __init__(
        self, models: tuple[ir.Model, ir.Model], sweeps: tuple[Sweep, Sweep], lesson: Lesson, source: Source
    ) -> None:
        """The sweeps run over `lesson`, which is this rank's share of `source`."""
        (self._exact, self._quantized), self._sweeps = models, sweeps
        self._source, graph = source, self._quantized.graph
        roles = Roles.of(graph)
        training, validation = (
            [_Facts(batch.count, roles.real_tokens(batch.inputs)) for batch in batches]
            for batches in (lesson.training_batches(), lesson.validation_batches())
        )
        self._facts, self._training_count = training + validation, len(training)
        self._layers = {layer.node: layer for layer in correctable_layers(graph)}
        self._exact_inputs = {node.name: node.inputs[0] for node in self._exact.graph if node.inputs}
        self._units = source.ranks.broadcast(
            units_of(self._quantized, source.at_most(16).batches(), source.backend)
            if source.ranks.leads
            else {}
        )
        self._scalable = {name_of(q.source) for q in scalable_weights(graph) if can_soften(q)}
        # A variable that several blocks read belongs to the first.
        self._settled: set[str] = set()

    def pass_over(self, block: Block) -> None:
        """Move on past a block whose variables are final."""
        self._settled |= _variables_of(block)
        for value in block.inputs:
            self._sweeps[1].arrays(value)
        for value in self._exact_outputs(block):
            self._sweeps[0].arrays(value)

    def learn(
        self, block: Block, uncorrected: Mapping[str, Array], steps: int
    ) -> tuple[dict[str, Array], bool]:
        """Return the block's new variables, and whether it keeps what it learned beyond the closed form."""
        own = _variables_of(block) - self._settled
        for value in block.inputs:
            self._sweeps[1].arrays(value)
        changed = self._correct_again(block, uncorrected)
        examples = self._examples(block)
        learned = self._fit(block, own, examples, steps)
        self._assign(learned)
        self._settled |= own
        release_pages()
        return changed | learned, bool(learned)

    def _exact_outputs(self, block: Block) -> list[ir.Value]:
        return find_values(self._exact.graph, list(map(name_of, block.outputs)))

    def _assign(self, variables: Mapping[str, Array]) -> None:
        for name, array in variables.items():
            assign(self._quantized.graph.initializers[name], array)

    def _correct_again(self, block: Block, uncorrected: Mapping[str, Array]) -> dict[str, Array]:
        """The first correction made up for errors that the earlier blocks no longer make."""
        layers = [self._layers[node] for node in block.nodes if node in self._layers]
        layers = [layer for layer in layers if layer.parameter.name in uncorrected]
        count, ranks = self._batches_to_correct(layers), self._source.ranks
        changed: dict[str, Array] = {}
        masks = [facts.real_tokens for facts in self._facts[:count]]
        total = sum(ranks.gather(count))
        with self._sweeps[0].branch(count) as exact, self._sweeps[1].branch(count) as quantized:
            for layer in layers:
                names = [name_of(value) for value in (layer.parameter, layer.bias) if value is not None]
                self._assign({name: uncorrected[name] for name in names if name in uncorrected})
                x = self._exact_inputs[layer.node.name]
                assert x is not None
                rows = zip(exact.arrays(x), quantized.arrays(input_of(layer.node, 0)), masks, strict=True)
                found = corrections_of(layer, rows, total, _METHOD, self._source)
                self._assign(corrected := {name_of(value): array for value, array in found})
                changed |= corrected
        return changed

    def _batches_to_correct(self, layers: list[CorrectableLayer]) -> int:
        """Large feature maps give all the rows that a narrow layer needs in a few batches, and would fill the disk."""
        wanted = _FEWEST_BATCHES_TO_CORRECT
        for layer in layers:
            shape = layer.output.shape
            sides = shape[2:] if shape is not None and layer.is_conv else ()
            positions = math.prod(side for side in sides if isinstance(side, int)) * self._facts[0].count
            wanted = max(wanted, math.ceil(rows_wanted(layer, _METHOD) / positions))
        return min(math.ceil(wanted / self._source.ranks.size), self._training_count)

    def _examples(self, block: Block) -> list[Example]:
        """Return none if an output holds masks or is not finite, as its squared error then says nothing."""
        spill = Spill()
        inputs = [list(map(spill.keep, self._sweeps[1].arrays(value))) for value in block.inputs]
        targets = [
            [spill.keep(y.astype(np.float32, copy=False)) for y in self._sweeps[0].arrays(value)]
            for value in self._exact_outputs(block)
        ]
        is_usable = all(np.abs(y).max(initial=0) < MASK_MAGNITUDE for each in targets for y in each)
        if not all(self._source.ranks.gather(is_usable)):
            return []
        variances = self._source.ranks.broadcast(
            [float(ys[0].var()) if ys[0].size else 0.0 for ys in targets]
        )
        examples = []
        for index, facts in enumerate(self._facts):
            arrays = {name_of(value): each[index] for value, each in zip(block.inputs, inputs, strict=True)}
            ys = [each[index] for each in targets]
            factors = [
                _factor(y, variance, facts.real_tokens) for y, variance in zip(ys, variances, strict=True)
            ]
            examples.append(Example(arrays, None, facts.count, targets=ys, factors=factors))
        return examples

    def _fit(self, block: Block, own: set[str], examples: list[Example], steps: int) -> dict[str, Array]:
        """Return what the block learned, or nothing if that is no better on the held-out samples."""
        backend, ranks, progress = self._source.backend, self._source.ranks, self._source.progress
        if not examples:
            progress.advance(steps)
            return {}
        hard = Segment(block.nodes, block.inputs, block.outputs).copy_from(self._quantized)
        soft, objective = hard.clone(), BlockObjective(hard)
        units = {name: unit for name, unit in self._units.items() if name in own}
        rates = soften(soft, self._scalable & own, units, steps)
        validation = examples[self._training_count :]
        feed = ExampleFeed(examples[: self._training_count], validation, [self._source.seed, ranks.rank])
        settings = FitSettings(steps, feed.example()[0].count, validate_every=steps)
        try:
            fit = Fit(soft, objective, rates, feed, settings, backend, ranks)
        except NothingToTrainError:
            progress.advance(steps)
            return {}
        while not fit.is_over:
            fit.step()
            progress.advance(1)
        learned = with_gains_applied(hard, dict(hardened(hard.graph, fit.current())))
        before = Validator(hard, objective, backend, ()).loss_on(validation, ranks)
        for name, array in learned.items():
            assign(hard.graph.initializers[name], array)
        after = Validator(hard, objective, backend, ()).loss_on(validation, ranks)
        logger.debug(
            "block up to '%s': the error goes from %.4g to %.4g", block.outputs[0].name, before, after
        )
        return learned if after < before else {}


def _variables_of(block: Block) -> set[str]:
    return {name_of(x) for node in block.nodes for x in reads(node) if x is not None and x.is_initializer()}


def _factor(target: Array, variance: float, real_tokens: Array | None) -> Array:
    """Return the factor that makes the sum of squared errors their mean over real positions, relative to variance."""
    real = positions_in(target, real_tokens)
    counted = np.ones(()) if real is None else real
    elements = max(target.size * float(counted.mean()), 1)
    return np.asarray(counted / math.sqrt(elements * (variance or 1)), np.float32)
