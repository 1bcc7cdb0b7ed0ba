"""Makes samples for the decoder of an encoder-decoder: the encoder's states, and what the float model generates."""

import json
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantize.data import DataOptions, Samples
from quantize.data.signature import Signature
from quantize.graph.files import open_reference
from quantize.graph.folders import ENCODER, FIRST_STEP, LATER_STEPS, MERGED
from quantize.graph.roles import Roles
from quantize.graph.signatures import signature_for
from quantize.graph.stepping import Decoder, Steps
from quantize.runtime.backend import Backend
from rewrites.errors import QuantizeError
from rewrites.values import Array

_MOST_SAMPLES, _MOST_TOKENS, _BATCH_SIZE = 160, 32, 8
# A decoder for later steps needs caches, which take megabytes for each sample.
_MOST_SAMPLES_WITH_CACHES = 40


@dataclass(frozen=True)
class Generated:
    """The index of one of the encoder's samples, and the decoder's tokens for it from the start token on."""

    index: int
    ids: Array


_generated: weakref.WeakKeyDictionary[Samples, list[Generated]] = weakref.WeakKeyDictionary()


class EncoderDecoder:
    """The float files beside a decoder."""

    def __init__(self, options: DataOptions, backend: Backend) -> None:
        self._options, self._backend = options, backend
        encoder = open_reference(self._file(ENCODER))
        self._encoder = backend.open(encoder)
        self._mask = Roles.of(encoder.graph).padding_mask

    def _file(self, *names: str) -> Path:
        found = next(filter(None, map(self._options.beside_model, names)), None)
        if found is None:
            raise QuantizeError(
                f"the decoder's samples are made with '{names[0]}', which is not beside it; "
                "put it there, or give arrays for all of the decoder's inputs"
            )
        return found

    def decoder(self, *names: str) -> Decoder:
        model = open_reference(self._file(*names))
        logits = Roles.of(model.graph).heads[0].name
        return Decoder(signature_for(model.graph), self._backend.open(model).run, logits)

    def context(self, inputs: dict[str, Array], count: int | None = 1) -> dict[str, Array]:
        """Return the decoder's inputs from the encoder, for so many rows. A fixed batch size repeats a sample."""
        states, *_ = self._encoder.run(inputs).values()
        mask = {} if self._mask is None else {"encoder_attention_mask": inputs[self._mask][:count]}
        return {"encoder_hidden_states": states[:count]} | mask

    def _special_tokens(self) -> tuple[int, list[int]]:
        """Return the token that starts the decoder, and those that end it."""
        path = self._file("config.json")
        try:
            config = json.loads(path.read_bytes())
            config = config.get("decoder", {}) | {
                key: value for key, value in config.items() if value is not None
            }
            return int(config["decoder_start_token_id"]), np.ravel(config.get("eos_token_id", [])).tolist()
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise QuantizeError(f"'{path}' gives no decoder_start_token_id; add it there") from None

    def _generate(self, sources: Samples, first: Decoder) -> Iterator[Generated]:
        (start, ends), indices = self._special_tokens(), sorted(sources.shuffled(_MOST_SAMPLES))
        has_caches = any(map(self._options.beside_model, (MERGED, LATER_STEPS)))
        later = self.decoder(LATER_STEPS, MERGED) if has_caches else None
        step = _BATCH_SIZE if sources.uniform else 1
        for at in range(0, len(indices), step):
            waiting = iter(indices[at : at + step])
            for batch in sources.batches(indices[at : at + step], step):
                context = self.context(batch.inputs, count=None)
                steps, ids = Steps(first, context, later), np.full((len(batch.places), 1), start)
                while ids.shape[1] < _MOST_TOKENS and not np.isin(ids[:, 1:], ends).any(axis=1).all():
                    logits = steps.advance(ids[:, -1:]) if later else Steps(first, context).advance(ids)
                    ids = np.concatenate([ids, logits[:, -1:].argmax(axis=-1)], axis=1)
                for row in ids[: batch.count]:
                    length = 1 + np.argmax([*np.isin(row[1:], ends), True])
                    yield Generated(next(waiting), row[None, :length])

    def generated(self, sources: Samples) -> list[Generated]:
        if sources not in _generated:
            _generated[sources] = list(self._generate(sources, self.decoder(FIRST_STEP, MERGED)))
        return _generated[sources]

    def batches_for(self, signature: Signature, sources: Samples) -> Iterator[dict[str, Array]]:
        """Yield the inputs of a decoder with that signature, one sample at a time."""
        assert signature.tokens is not None
        first = self.decoder(FIRST_STEP, MERGED)
        continues = signature.tokens.needs_first_step
        later = self.decoder(LATER_STEPS, MERGED) if continues else None
        for each in self.generated(sources)[: _MOST_SAMPLES_WITH_CACHES if continues else None]:
            context = self.context(next(sources.batches([each.index], 1)).inputs)
            steps, seen = Steps(first, context, later), 0
            if continues:
                seen = max(each.ids.shape[1] // 2, 1)
                steps.advance(each.ids[:, :seen])
            yield steps.feeds(each.ids[:, [seen % each.ids.shape[1]]] if continues else each.ids, signature)
