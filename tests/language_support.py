"""Tiny decoders, and a way to run them that uses none of our code."""

import numpy as np

from models.synthetic.decoders import Sizes, genai_decoder, optimum_decoder
from tests.support import plain_session

TINY = Sizes()
# From this width on, an integer kernel pays for a dynamic quantizer.
WIDE = Sizes(width=192, heads=3)
FORMS = {"optimum": optimum_decoder, "genai": genai_decoder}
WORDS = [
    "the",
    "of",
    "and",
    "a",
    "to",
    "in",
    "was",
    "quantized",
    "model",
    "runs",
    "on",
    "two",
    "cores",
    "with",
    "32",
    "tokens,",
    "naïvely.",
]


def token_ids(count, length=16, seed=0):
    return np.random.default_rng(seed).integers(4, TINY.vocabulary, (count, length))


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(3, 8))) for _ in range(count)]


def logits_of(model, ids, chunk=None):
    """Feed `chunk` tokens at a time through the cache."""
    session, parts = plain_session(model), []
    shapes = {each.name: each.shape for each in session.get_inputs()}
    caches = {
        name: np.zeros(
            (len(ids), shape[1], 0, shape[3] if isinstance(shape[3], int) else TINY.head), np.float32
        )
        for name, shape in shapes.items()
        if name.startswith("past")
    }
    for start in range(0, ids.shape[1], chunk or ids.shape[1]):
        new = ids[:, start : start + (chunk or ids.shape[1])]
        end = start + new.shape[1]
        feeds = {"input_ids": new, "attention_mask": np.ones((len(ids), end), np.int64), **caches}
        feeds["position_ids"] = np.tile(np.arange(start, end), (len(ids), 1))
        logits, *presents = session.run(None, {name: feeds[name] for name in shapes})
        parts.append(logits)
        caches = dict(zip(caches, presents, strict=True))
    return np.concatenate(parts, axis=1)


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def divergence(wanted, got):
    wanted, got = log_softmax(wanted), log_softmax(got)
    return float((np.exp(wanted) * (wanted - got)).sum(axis=-1).mean())


def perplexity(logits, ids):
    return float(np.exp(-np.take_along_axis(log_softmax(logits)[:, :-1], ids[:, 1:, None], 2).mean()))
