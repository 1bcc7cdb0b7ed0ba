"""Learns each block of a calibrated graph, then the scales of the whole, and keeps that only if it is better."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from quantize.calibration.options import (
    FINE_GRID_BITS,
    CalibrateOptions,
    CalibrationReport,
    ReconstructionReport,
)
from quantize.calibration.source import Source
from quantize.calibration.sweep import fed_inputs, sweeping
from quantize.graph.modes import float_model, leave_training
from quantize.graph.quantizer import quantizers_in
from quantize.graph.roles import Roles
from quantize.metrics.fidelity import TOLERANCES
from quantize.metrics.simulation import errors_before_and_after
from quantize.optim.gains import with_gains_applied
from quantize.optim.step import NothingToTrainError
from quantize.reconstruction.effort import Effort
from quantize.reconstruction.learner import Learner, Lesson
from quantize.reconstruction.partition import block_outputs, blocks_of, is_layer
from quantize.runtime.ranks import ALONE
from quantize.training.options import TrainOptions
from quantize.training.run import Run
from quantize.training.split import Split
from quantize.training.variables import write_state
from rewrites.editing import replace_uses
from rewrites.mapped import Spill
from rewrites.values import Array, assign

logger = logging.getLogger("onnx_qat")

_SAMPLES_TO_LEARN, _SAMPLES_TO_JUDGE_A_BLOCK, _SAMPLES_TO_JUDGE = 1024, 64, 128


@dataclass
class Reconstruction:
    """How far reconstruction has come. A checkpoint holds this beside the calibrated graph."""

    # The float parameters from before the closed form corrected them.
    uncorrected: dict[str, Array]
    # The variables that the finished blocks changed.
    learned: dict[str, Array] = field(default_factory=dict)
    # For each finished block, whether it kept what it learned.
    improved: list[bool] = field(default_factory=list)


def learns_blocks(model: ir.Model, options: CalibrateOptions, report: CalibrationReport) -> bool:
    """Whether learning follows this closed form. If it was asked for and cannot, a warning says why."""
    if options.reconstruct_steps == 0:
        return False
    roles, obstacle = Roles.of(model.graph), None
    if roles.predicts_tokens:
        obstacle = "a language model has the closed form alone"
    elif all(quantizer.grid.num_bits >= FINE_GRID_BITS for quantizer in quantizers_in(model.graph)):
        obstacle = f"from {FINE_GRID_BITS} bits up the closed form leaves nothing to learn"
    elif not roles.heads or not any(map(is_layer, _exact(model).graph)):
        obstacle = "the model has no layer with a float output to learn from"
    elif not report.held_out_samples:
        logger.warning("no block is learned, as no sample could be held out to judge it on; pass 20 or more")
        return False
    if obstacle is not None and options.reconstruct_steps is not None:
        logger.warning("the steps for each block change nothing: %s", obstacle)
    return obstacle is None


def reconstruct(
    model: ir.Model,
    state: Reconstruction,
    sources: tuple[Source, Source],
    steps: int | None,
    on_progress: Callable[[Reconstruction], None] | None,
) -> tuple[dict[str, Array], ReconstructionReport]:
    """Return the new variables, or none if the model is better without. The model is not modified.

    `sources` hold the samples to learn from and the held-out ones. `on_progress` is called after each block.
    """
    source, held_out = sources
    quantized = model.clone()
    leave_training(quantized.graph)
    exact = _exact(quantized)
    for each, arrays in ((exact, state.uncorrected), (quantized, state.learned)):
        for name in arrays.keys() & each.graph.initializers.keys():
            assign(each.graph.initializers[name], arrays[name])
    effort = Effort.of(exact, source.at_most(_SAMPLES_TO_LEARN), steps)
    _learn_blocks((exact, quantized), state, sources, effort, on_progress)
    write_state(learned := model.clone(), state.learned)
    scales = with_gains_applied(learned, _train_scales(learned, sources, effort))
    write_state(learned, scales)
    before, after = _errors(model, learned, held_out.at_most(_SAMPLES_TO_JUDGE))
    report = ReconstructionReport(
        effort.steps_per_block, len(state.improved), sum(state.improved), before, after, after < before
    )
    return state.learned | scales if report.is_kept else {}, report


def _exact(model: ir.Model) -> ir.Model:
    """Return the float model, in which each layer reads its weight directly."""
    copy = model.clone()
    for blocks in filter(None, [quantizer.blocks for quantizer in quantizers_in(copy.graph)]):
        replace_uses(tuple(blocks.joined.uses()), blocks.weight)
    return float_model(copy, original=False)


def _learn_blocks(
    models: tuple[ir.Model, ir.Model],
    state: Reconstruction,
    sources: tuple[Source, Source],
    effort: Effort,
    on_progress: Callable[[Reconstruction], None] | None,
) -> None:
    exact, quantized = models
    source, held_out = sources[0].at_most(_SAMPLES_TO_LEARN), sources[1].at_most(_SAMPLES_TO_JUDGE_A_BLOCK)
    ranks = source.ranks
    # A rank without a batch could take no step, so then each does all the work.
    if ranks.size > 1 and not all(ranks.gather(next(source.share().batches(), None) is not None)):
        source, held_out = replace(source, ranks=ALONE), replace(held_out, ranks=ALONE)
    lesson = Lesson(**vars(source.share()), held_out=held_out.share())
    blocks = list(blocks_of(quantized.graph, block_outputs(exact.graph), fed_inputs(quantized, source)))
    # Each step takes a batch from every rank.
    steps, spill = math.ceil(effort.steps_per_block / source.ranks.size), Spill()
    source.progress.start("Learning blocks", (len(blocks) - len(state.improved)) * steps)
    with (
        sweeping(exact, lesson, keeps_outputs=True) as one,
        sweeping(quantized, lesson, keeps_outputs=True) as other,
    ):
        learner = Learner(models, (one, other), lesson, source)
        for block in blocks[: len(state.improved)]:
            learner.pass_over(block)
        for block in blocks[len(state.improved) :]:
            variables, is_improved = learner.learn(block, state.uncorrected, steps)
            state.learned |= {name: spill.keep(array) for name, array in variables.items()}
            state.improved.append(is_improved)
            if on_progress is not None:
                on_progress(state)
    if source.ranks is not ranks:
        state.learned, state.improved = ranks.broadcast((state.learned, state.improved))


def _train_scales(model: ir.Model, sources: tuple[Source, Source], effort: Effort) -> dict[str, Array]:
    """Distill the whole model with its levels frozen. A block's own error does not say which channels matter."""
    source, held_out = sources
    order = np.random.default_rng(source.seed).permutation(source.indices)
    split = Split(order, list(held_out.at_most(_SAMPLES_TO_JUDGE).indices), True, source.seed)
    options = TrainOptions(effort.steps_for_scales, effort.batch_size, "distill", seed=source.seed)
    try:
        run = Run(model, (source.samples, None), options, source.backend, source.ranks, scales_on=split)
    except NothingToTrainError:
        return {}
    source.progress.start("Tuning scales", options.steps)
    while not run.fit.is_over:
        run.step()
        source.progress.advance(1)
    return run.fit.outcome().best


def _errors(before: ir.Model, after: ir.Model, held_out: Source) -> list[float]:
    """Return the outputs' mean error for each model, in tolerances. All ranks get the leader's figures."""
    means = []
    if held_out.ranks.leads:
        batches = partial(held_out.watched_batches, "Measuring")
        for errors in errors_before_and_after(before, after, batches, held_out.backend):
            means.append(
                float(np.mean([each.error / TOLERANCES[each.kind] for each in errors.values()] or [0]))
            )
    return held_out.ranks.broadcast(means)
