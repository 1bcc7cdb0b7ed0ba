"""Runs a decoder as generation does: a long prompt, and then one token at a time through the cache."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime as ort

from quantize.data import Batch, Samples
from quantize.data.signature import Signature
from quantize.data.tokens import is_present
from quantize.graph.stepping import Decoder, Steps
from quantize.metrics.comparison import LongSequence, run_session
from quantize.metrics.latency import Latency
from quantize.metrics.tokens import divergences
from rewrites.program import RunError
from rewrites.values import Array

_STEPS, _TIMED_STEPS, _TIMED_PROMPT = 32, 8, 128
# The long sequence has twice a sample's tokens, but at most this many more.
_MOST_FURTHER_TOKENS = 256


def can_generate(samples: Samples) -> bool:
    """Whether the model has caches, and can start a sequence by itself."""
    signature, tokens = samples.signature, samples.signature.tokens
    if tokens is None or not signature.predicts_tokens or not tokens.caches or tokens.needs_first_step:
        return False
    is_batched = all(spec.batched for spec in signature.inputs if spec.name == tokens.ids)
    has_free_length = all(
        isinstance((spec.dims or "?")[-1], str) for spec in signature.inputs if spec.name == tokens.ids
    )
    others = set(signature.needed_names) - {tokens.ids, tokens.encoder_states}
    return is_batched and has_free_length and not others and (signature.batch_size or 1) == 1


def decoder_of(session: ort.InferenceSession, signature: Signature, logits: str) -> Decoder:
    run = partial(run_session, session, [each.name for each in session.get_outputs()])
    return Decoder(signature, lambda feeds: run(Batch(feeds, None, 1)), logits)


def _running_text(samples: Samples, indices: list[int], length: int) -> tuple[Array, dict[str, Array]]:
    """Return that many real tokens of the samples in a row, and the first sample's inputs from an encoder."""
    tokens = samples.signature.tokens
    assert tokens is not None
    parts = [np.zeros(0, np.int64)]
    context: dict[str, Array] = {}
    for batch in samples.batches(indices, 1):
        ids = batch.inputs[tokens.ids][0]
        parts.append(ids if tokens.mask is None else ids[batch.inputs[tokens.mask][0, -len(ids) :] != 0])
        names = (name for name in (tokens.encoder_states, tokens.encoder_mask) if name is not None)
        context = context or {name: batch.inputs[name] for name in names}
        if sum(map(len, parts)) >= length:
            break
    return np.resize(np.concatenate(parts), (1, length)), context


def _logits(decoder: Decoder, ids: Array, context: dict[str, Array], single: int) -> list[Array]:
    steps, prompt = Steps(decoder, context), ids.shape[1] - single
    first = steps.advance(ids[:, :prompt])[0]
    return [first, np.concatenate([steps.advance(ids[:, [at]])[0] for at in range(prompt, ids.shape[1])])]


def long_sequence(
    exact: Decoder, rounded: Decoder, samples: Samples, indices: list[int]
) -> LongSequence | None:
    """None if the float model itself cannot step through its cache."""
    usual = samples.sequence_length or 1
    # The samples may be as long as the model allows.
    for length in (usual + min(max(usual, 2), _MOST_FURTHER_TOKENS), max(usual, 2)):
        ids, context = _running_text(samples, indices, length)
        single = min(_STEPS, length // 2)
        try:
            wanted = _logits(exact, ids, context, single)
        except RunError:
            continue
        with np.errstate(all="ignore"):
            prompt, cached = map(divergences, wanted, _logits(rounded, ids, context, single))
        means = (np.nan_to_num(each.mean(), nan=1e30) for each in (np.concatenate([prompt, cached]), cached))
        return LongSequence(length, *(max(float(mean), 0.0) for mean in means))
    return None


def time_tokens(
    exact: ort.InferenceSession,
    rounded: ort.InferenceSession,
    samples: Samples,
    clock: Callable[[], float] = time.perf_counter,
) -> Latency | None:
    """Return each model's least time for one more token after a prompt. The two take turns."""
    if not can_generate(samples):
        return None
    logits = next(each.name for each in exact.get_outputs() if not is_present(each.name))
    prompt = max(min((samples.sequence_length or 1) - _TIMED_STEPS, _TIMED_PROMPT), 1)
    ids, context = _running_text(samples, list(range(len(samples))), prompt + _TIMED_STEPS)
    runs = [Steps(decoder_of(session, samples.signature, logits), context) for session in (exact, rounded)]
    for steps in runs:
        steps.advance(ids[:, :prompt])
    seconds = np.empty((_TIMED_STEPS, 2))
    for step, which in np.ndindex(seconds.shape):
        start = clock()
        runs[which].advance(ids[:, [prompt + step]])
        seconds[step, which] = max(clock() - start, 1e-9)
    return Latency(1, *(1000 * seconds.min(axis=0)).tolist())
