"""Makes the masks, positions, token types and empty caches that go with token ids."""

import re
from collections.abc import Mapping

import numpy as np

from quantize.data.rows import MemoryRows, Rows, ZeroRows, whole
from quantize.data.signature import Input, Signature, show
from rewrites.errors import QuantizeError
from rewrites.values import Array

_LENGTH = re.compile("past|seq|len", re.IGNORECASE)


def with_derived_inputs(given: Mapping[str, Rows], signature: Signature) -> dict[str, Rows]:
    """Return the arrays, and one for each input that they lack and that follows from them."""
    tokens, complete = signature.tokens, dict(given)
    missing = [spec for spec in signature.inputs if spec.name not in given]
    if tokens is None or not missing:
        return complete
    ids, specs = given[tokens.ids], {spec.name: spec for spec in signature.inputs}
    specs[tokens.ids].check_shape(ids.shape, f"'{tokens.ids}'")
    rows, length = ids.shape[0], ids.shape[-1]
    own = (name for name in tokens.caches if name in given and name not in tokens.encoder_caches)
    seen = next((_length_of(given[name], specs[name]) for name in own if not specs[name].window), 0)
    given_mask = None if tokens.mask is None else given.get(tokens.mask)
    mask = np.ones((rows, seen + length), np.int64) if given_mask is None else whole(given_mask)
    for spec in missing:
        array: Array
        if spec.name == tokens.mask:
            array = mask
        elif spec.name == tokens.positions:
            array = np.maximum(np.cumsum(mask != 0, axis=-1) - 1, 0)[..., -length:]
        elif spec.name == tokens.cache_positions:
            array = np.arange(seen, seen + length)
        elif spec.name == tokens.token_types:
            array = np.zeros(ids.shape, spec.dtype)
        elif spec.name == tokens.branch:
            array = np.full([1] * len(spec.dims or ()), seen > 0)
        elif spec.name == tokens.encoder_mask:
            array = np.ones((rows, _encoder_length(given, signature)), spec.dtype)
        else:
            complete[spec.name] = _empty_cache(spec, rows, signature.head_size)
            continue
        complete[spec.name] = MemoryRows(array)
    return complete


def mask_of_padding(ids: Rows) -> Rows:
    """Return a mask for ids that came without one. A token that ends a row twice over is taken for padding."""
    array = whole(ids)
    mask = np.ones(array.shape, np.int64)
    if array.ndim == 2 and array.shape[1] > 2:
        repeated = array[array[:, -1] == array[:, -2], -1]
        # Real text also repeats a token now and then.
        for token in np.unique(repeated):
            if 4 * np.count_nonzero(repeated == token) >= len(array):
                mask[:, :0:-1] &= ~np.logical_and.accumulate(array[:, :0:-1] == token, axis=1)
    return MemoryRows(mask)


def _length_axis(spec: Input) -> int:
    dims = spec.dims or ()
    named = [axis for axis, dim in enumerate(dims) if isinstance(dim, str) and _LENGTH.search(dim)]
    return named[0] if named else len(dims) - 2


def _length_of(cache: Rows, spec: Input) -> int:
    return cache.shape[_length_axis(spec) - len(spec.dims or ())]


def _encoder_length(given: Mapping[str, Rows], signature: Signature) -> int:
    tokens = signature.tokens
    assert tokens is not None
    if tokens.encoder_states is not None and tokens.encoder_states in given:
        return given[tokens.encoder_states].shape[1]
    for spec in signature.inputs:
        if spec.name in tokens.encoder_caches:
            return _length_of(given[spec.name], spec)
    raise QuantizeError(f"the data has no array for the model's input '{tokens.encoder_mask}'; add one")


def _empty_cache(spec: Input, rows: int, head_size: int | None) -> ZeroRows:
    dims, length_axis = list(spec.dims or ()), _length_axis(spec)
    if isinstance(dims[length_axis], str):
        dims[length_axis] = spec.window
    if spec.batched:
        dims[0] = rows
    elif isinstance(dims[1], str):  # Keys and values in one tensor have the batch second.
        dims[1] = 1
    if isinstance(dims[-1], str) and head_size is not None:
        dims[-1] = head_size
    sizes = [dim for dim in dims if isinstance(dim, int)]
    if len(sizes) < len(dims) or sizes[length_axis] != spec.window:
        raise QuantizeError(
            f"no empty cache can be made for the input '{spec.name}' of shape {show(spec.dims or ())}; "
            "give arrays for the caches, or export the model with a free length and fixed heads"
        )
    return ZeroRows(tuple(sizes), spec.dtype)
