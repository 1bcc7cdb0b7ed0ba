"""Measures a quantized encoder and decoder together. Each was checked alone, but their errors add up."""

from pathlib import Path

import numpy as np

from quantize.data import Batch, DataOptions, Samples
from quantize.graph.encoder_decoder import EncoderDecoder
from quantize.graph.files import open_reference
from quantize.graph.folders import ENCODER, FIRST_STEP, MERGED
from quantize.graph.roles import Roles
from quantize.graph.stepping import Steps
from quantize.metrics.comparison import Comparison, Share, default_session, run_session
from quantize.metrics.fidelity import Fidelity
from quantize.metrics.generation import decoder_of
from quantize.pipeline.gate import AccuracyError
from quantize.pipeline.quantizing import QuantizeOptions
from quantize.runtime.cpu.backend import CpuBackend


def compare_pair(
    drafts: dict[Path, Path], sources: Samples, indices: list[int], options: QuantizeOptions
) -> Comparison:
    """`drafts` maps the float files to their exports, and `indices` picks among the decoders' samples."""
    by_name = {model.name: model for model in drafts}
    model = by_name.get(MERGED) or by_name[FIRST_STEP]
    pair = EncoderDecoder(DataOptions(model_file=model), CpuBackend(options.threads))
    exact, roles = pair.decoder(model.name), Roles.of(open_reference(model).graph)
    encoder = default_session(drafts[by_name[ENCODER]], options.threads)
    rounded = decoder_of(default_session(drafts[model], options.threads), exact.signature, exact.logits)
    generated, fidelity, agreement = pair.generated(sources), Fidelity(roles), Share()
    for each in (generated[index] for index in indices):
        batch = next(sources.batches([each.index], 1))
        context = pair.context(batch.inputs)
        (states,) = run_session(encoder, [encoder.get_outputs()[0].name], batch).values()
        steps = Steps(exact, context)
        feeds = steps.feeds(each.ids, exact.signature)
        wanted = steps.advance(each.ids)
        got = Steps(rounded, context | {"encoder_hidden_states": states[:1]}).advance(each.ids)
        fidelity.add(Batch(feeds, None, 1), {exact.logits: wanted}, {exact.logits: got})
        agreement.add(np.equal(wanted.argmax(axis=-1), got.argmax(axis=-1)))
    return Comparison(len(indices), agreement.result(), agreement.uncertainty(), errors=fidelity.result())


def require_pair(comparison: Comparison, options: QuantizeOptions) -> None:
    least, agreement = options.gate.min_agreement, comparison.agreement or 0.0
    must_be_close = (
        least is None and not options.rewriting.gives_widths and not options.calibration.average_bits
    )
    if agreement < (least or 0) or (must_be_close and comparison.far_outputs and not options.training.steps):
        raise AccuracyError(
            f"nothing was written: encoder and decoder together reach an agreement of {agreement:.2%} "
            f"on {comparison.samples} samples; give them more bits, or lower --min-agreement",
            comparison,
        )
