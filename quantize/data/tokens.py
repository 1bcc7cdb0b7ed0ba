"""The inputs of a model that reads token ids, by the names that exporters give them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import onnx_ir as ir

from rewrites.values import name_of, rank_of

_NAMES = {
    "ids": ("input_ids", "decoder_input_ids", "token_ids", "tokens"),
    "mask": ("attention_mask", "decoder_attention_mask", "input_mask"),
    "positions": ("position_ids",),
    "cache_positions": ("cache_position",),
    "token_types": ("token_type_ids", "segment_ids"),
    "branch": ("use_cache_branch",),
    "encoder_states": ("encoder_hidden_states",),
    "encoder_mask": ("encoder_attention_mask",),
}
_PAST = re.compile(r"past(_key_values)?(?=[._\d]|$)")
_PRESENT = re.compile(r"present(_key_values)?(?=[._\d]|$)")
_CROSS_ATTENTION = re.compile("encoder|cross")


@dataclass(frozen=True)
class TokenInputs:
    """Each field is the name of an input, or None if the model lacks it."""

    ids: str
    mask: str | None = None
    positions: str | None = None
    # The positions as one vector for the whole batch.
    cache_positions: str | None = None
    token_types: str | None = None
    # In a merged decoder, this flag is false for the first step.
    branch: str | None = None
    encoder_states: str | None = None
    encoder_mask: str | None = None
    # The keys and values of earlier tokens.
    caches: tuple[str, ...] = ()

    @classmethod
    def among(cls, inputs: Sequence[ir.Value]) -> Self | None:
        """None if no input holds token ids."""
        # TensorFlow's converter appends ":0".
        by_name = {name_of(value).removesuffix(":0"): value for value in inputs}
        found = {
            role: by_name[name]
            for role, names in _NAMES.items()
            for name in reversed(names)
            if name in by_name
        }
        caches = tuple(name_of(value) for value in inputs if _is_past(value))
        others = [value for value in inputs if value not in found.values() and value.name not in caches]
        ids = found.pop("ids", others[0] if len(others) == 1 else None)
        if ids is None or ids.dtype is None or not ids.dtype.is_integer() or rank_of(ids) not in (2, None):
            return None
        return cls(name_of(ids), caches=caches, **{role: name_of(value) for role, value in found.items()})

    @property
    def encoder_caches(self) -> list[str]:
        """The caches that the first step fills from the encoder's states."""
        return [name for name in self.caches if _CROSS_ATTENTION.search(name)]

    @property
    def follows_encoder(self) -> bool:
        return self.encoder_states is not None or bool(self.encoder_caches)

    @property
    def needs_first_step(self) -> bool:
        """Whether it only continues what another decoder began."""
        return bool(self.encoder_caches) and self.encoder_states is None

    @property
    def without_content(self) -> set[str]:
        """The inputs that say only where the tokens are."""
        names = (self.mask, self.positions, self.cache_positions, self.branch, self.encoder_mask)
        return {name for name in names if name is not None}

    @property
    def derivable(self) -> set[str]:
        """The inputs that follow from the others at the start of a sequence."""
        names = self.without_content.union(() if self.needs_first_step else self.caches)
        return names if self.token_types is None else names | {self.token_types}

    def presents_among(self, outputs: Iterable[str]) -> dict[str, str]:
        """Map each cache to the output that holds its next value."""
        presents = {_PRESENT.sub("", name): name for name in outputs if is_present(name)}
        pairs = {name: presents[key] for name in self.caches if (key := _PAST.sub("", name)) in presents}
        return pairs or dict(zip(self.caches, presents.values(), strict=False))


def _is_past(value: ir.Value) -> bool:
    return _PAST.match(name_of(value)) is not None and (rank_of(value) or 0) >= 3


def is_present(output: str) -> bool:
    """Whether this output of a model with token ids is a cache."""
    return _PRESENT.match(output) is not None
