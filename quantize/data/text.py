"""Turns texts into batches of token ids, with the `tokenizers` package."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from quantize.data.options import DataOptions
from quantize.data.signature import Signature
from quantize.data.text_files import Text
from rewrites.errors import QuantizeError, one_line, quoted
from rewrites.values import Array

if TYPE_CHECKING:
    from tokenizers import Tokenizer

logger = logging.getLogger("onnx_qat")

DEFAULT_SEQUENCE_LENGTH = 128
_FILE = "tokenizer.json"
_TEXTS_AT_ONCE = 1024


def token_batches(
    texts: Iterable[Text], signature: Signature, options: DataOptions
) -> Iterator[dict[str, Array]]:
    """A language model gets the running text in pieces of one length. Any other gets a sample for each text."""
    if not signature.reads_text:
        raise QuantizeError(
            f"text gives only token ids and their masks, but the model reads {quoted(signature.names)}; "
            "give an .npz file with an array for each"
        )
    tokenizer, length = _open_tokenizer(options), _sequence_length(signature, options)
    make = _running_text if signature.predicts_tokens else _padded_texts
    return make(texts, tokenizer, signature, length)


def _open_tokenizer(options: DataOptions) -> "Tokenizer":
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise QuantizeError("text needs the package tokenizers; pip install 'onnx-qat[text]'") from None
    if not hasattr(Tokenizer, "encode"):
        raise QuantizeError(
            "text needs the package tokenizers before version 1; pip install 'onnx-qat[text]'"
        )
    path = options.beside_model(_FILE) if options.tokenizer is None else Path(options.tokenizer)
    if path is None:
        raise QuantizeError(f"text needs a tokenizer, and no {_FILE} lies beside the model; pass --tokenizer")
    path = path / _FILE if path.is_dir() else path
    try:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # The package raises plain exceptions.
        raise QuantizeError(
            f"cannot read the tokenizer '{path}' ({one_line(error)}); pass the model's {_FILE} as --tokenizer"
        ) from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _fixed_length(signature: Signature) -> int | None:
    assert signature.tokens is not None
    dims = next(spec.dims for spec in signature.inputs if spec.name == signature.tokens.ids)
    return dims[1] if dims and isinstance(dims[1], int) else None


def _sequence_length(signature: Signature, options: DataOptions) -> int:
    fixed = _fixed_length(signature)
    if fixed is not None and options.sequence_length not in (None, fixed):
        raise QuantizeError(f"the model reads exactly {fixed} tokens; leave out --sequence-length")
    return fixed or options.sequence_length or DEFAULT_SEQUENCE_LENGTH


def _in_groups(texts: Iterable[Text]) -> Iterator[list[Text]]:
    rest = iter(texts)
    return iter(lambda: list(itertools.islice(rest, _TEXTS_AT_ONCE)), [])


def _running_text(
    texts: Iterable[Text], tokenizer: "Tokenizer", signature: Signature, length: int
) -> Iterator[dict[str, Array]]:
    """Each piece starts as the tokenizer starts a text, since many models fail without that token."""
    assert signature.tokens is not None
    example = tokenizer.encode("a")
    start = example.ids[: [*example.special_tokens_mask, 0].index(0)][: length - 1]
    size, count = length - len(start), 0
    waiting: list[int] = []

    def batch(rows: Array) -> dict[str, Array]:
        assert signature.tokens is not None
        ids = np.concatenate([np.tile(np.array(start, np.int64), (len(rows), 1)), rows], axis=1)
        return _with_mask(signature, ids, np.ones_like(ids))

    for group in _in_groups(texts):
        joined = "".join(f"{part}\n" for each in group for part in (each.text, each.pair) if part is not None)
        if joined.strip():
            waiting += tokenizer.encode(_encodable(joined), add_special_tokens=False).ids
        if whole := len(waiting) // size * size:
            yield batch(np.array(waiting[:whole], np.int64).reshape(-1, size))
            del waiting[:whole]
            count += whole
    if waiting and not count:
        yield batch(np.resize(waiting, (1, size)) if _fixed_length(signature) else np.array([waiting]))


def _encodable(text: str) -> str:
    """JSON can hold half of a surrogate pair, which the tokenizer refuses."""
    return text.encode(errors="replace").decode()


def _with_mask(signature: Signature, ids: Array, mask: Array) -> dict[str, Array]:
    assert signature.tokens is not None
    return {signature.tokens.ids: ids} | (
        {} if signature.tokens.mask is None else {signature.tokens.mask: mask}
    )


def _padded_texts(
    texts: Iterable[Text], tokenizer: "Tokenizer", signature: Signature, length: int
) -> Iterator[dict[str, Array]]:
    tokens, fixed = signature.tokens, _fixed_length(signature)
    assert tokens is not None
    tokenizer.enable_truncation(length)
    kept = [each for each in texts if each.text.strip()]
    # Each row holds a text's ids, its token types and its mask.
    rows = []
    for group in _in_groups(kept):
        inputs = [
            _encodable(each.text) if each.pair is None else (_encodable(each.text), _encodable(each.pair))
            for each in group
        ]
        for each in tokenizer.encode_batch(inputs):
            rows.append(np.array([each.ids, each.type_ids, each.attention_mask], np.int32))
    longest = fixed or max((row.shape[1] for row in rows), default=0)
    padding = next(filter(None, map(tokenizer.token_to_id, ("<pad>", "[PAD]"))), 0)
    labels = [each.label for each in kept if each.label is not None]
    if 0 < len(labels) < len(kept):
        example = next(each.text for each in kept if each.label is None)
        logger.warning(
            "labels are not read: '%s' is no class index for the text %.60r", labels[0][0], example
        )
    # Without a mask, padding would change the result.
    step = _TEXTS_AT_ONCE if tokens.mask is not None or fixed else 1
    for first in range(0, len(rows), step):
        part = rows[first : first + step]
        width = longest if step > 1 else part[0].shape[1]
        ids, types, mask = np.stack(
            [np.pad(row, [(0, 0), (0, width - row.shape[1])]) for row in part], axis=1
        )
        batch = _with_mask(signature, np.where(mask, ids, padding), mask)
        if tokens.token_types is not None:
            batch[tokens.token_types] = types
        if len(labels) == len(rows):
            batch[labels[0][0]] = np.array([number for _, number in labels[first : first + step]])
        yield batch
