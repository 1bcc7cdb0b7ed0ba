"""Runs a decoder on a few tokens at a time, and carries its caches from one run to the next."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from quantize.data.derived_inputs import with_derived_inputs
from quantize.data.rows import MemoryRows, whole
from quantize.data.signature import Signature
from rewrites.values import Array


@dataclass(frozen=True)
class Decoder:
    signature: Signature
    # It returns all outputs by name.
    run: Callable[[dict[str, Array]], Mapping[str, Array]]
    logits: str


class Steps:
    """One batch of sequences. `later` takes over after the first step, if another file holds that part."""

    def __init__(self, first: Decoder, context: Mapping[str, Array], later: Decoder | None = None) -> None:
        """`context` holds what an encoder gave, if there is one."""
        self._decoder, self._later, self._known = first, later or first, dict(context)
        self._seen = 0

    def feeds(self, ids: Array, signature: Signature) -> dict[str, Array]:
        """Return the inputs with which a decoder of this signature would take the next step."""
        assert signature.tokens is not None
        known = {name: MemoryRows(x) for name, x in self._known.items() if name in signature.names}
        if signature.tokens.mask is not None:
            known[signature.tokens.mask] = MemoryRows(
                np.ones((len(ids), self._seen + ids.shape[1]), np.int64)
            )
        complete = with_derived_inputs(known | {signature.tokens.ids: MemoryRows(ids)}, signature)
        return {
            spec.name: whole(complete[spec.name]).astype(spec.dtype, copy=False) for spec in signature.inputs
        }

    def advance(self, ids: Array) -> Array:
        """Return the logits for these next tokens."""
        decoder, tokens = self._decoder, self._later.signature.tokens
        assert tokens is not None
        outputs = decoder.run(self.feeds(ids, decoder.signature))
        for past, present in tokens.presents_among(outputs).items():
            # A merged decoder returns placeholders for the encoder's caches after the first step.
            if not self._seen or past not in tokens.encoder_caches:
                self._known[past] = outputs[present]
        self._decoder, self._seen = self._later, self._seen + ids.shape[1]
        return outputs[decoder.logits]
