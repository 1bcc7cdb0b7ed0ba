"""Which of the arrays of a file, mapping or batch feeds which input, and which holds the labels."""

import difflib
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from quantize.data.conversion import require_numbers
from quantize.data.derived_inputs import mask_of_padding, with_derived_inputs
from quantize.data.rows import Rows
from quantize.data.signature import LABELS, Signature
from rewrites.errors import QuantizeError, quoted, suggest

_SPLIT = "(train|training|val|valid|validation|test|calib|calibration|true)"
_LIKE_LABELS = re.compile(
    rf"({_SPLIT}_)?(ys?|labels?|lbls?|targets?|cls|class(es)?|gt|ground_truth)(_?(ids?|idx|{_SPLIT}))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Arrays:
    """Arrays that are matched to the model by name, and not yet checked against it."""

    source: str
    inputs: dict[str, Rows]
    labels: Rows | None
    # The key of each input, and that of the labels.
    keys: dict[str, str]
    # Whether the key of the labels only looks like one.
    labels_are_guessed: bool = False
    # Why an array that looks like labels is not read.
    unread_labels: str | None = None

    def called(self, name: str) -> str:
        return f"'{self.keys.get(name, name)}' in {self.source}"


def looks_like_labels(key: object) -> bool:
    return _LIKE_LABELS.fullmatch(str(key)) is not None


def matched(keys: Collection[str], load: Callable[[str], Rows], signature: Signature, source: str) -> Arrays:
    """Load those arrays that the model reads, and the labels, but no others."""
    found = _keys_by_name(keys, signature, source)

    def numbers(key: str) -> Rows:
        rows = load(key)
        require_numbers(rows.dtype, f"'{key}' in {source}")
        return rows

    inputs = {name: numbers(key) for name, key in found.items()}
    if (tokens := signature.tokens) is not None:
        if tokens.mask is not None and inputs.keys().isdisjoint([tokens.mask, *tokens.caches]):
            inputs[tokens.mask] = mask_of_padding(inputs[tokens.ids])
        inputs = with_derived_inputs(inputs, signature)
    if LABELS in signature.accepted_names:
        return Arrays(source, inputs, None, found)
    labels = inputs.pop(LABELS, None)
    guesses = [key for key in keys if looks_like_labels(key) and key not in found.values()]
    if labels is not None or not guesses:
        return Arrays(source, inputs, labels, found)
    if len(guesses) > 1:
        unread = f"any of {quoted(guesses)} in {source} may hold them; call the right one '{LABELS}'"
        return Arrays(source, inputs, None, found, unread_labels=unread)
    try:
        return Arrays(source, inputs, numbers(guesses[0]), found | {LABELS: guesses[0]}, True)
    except QuantizeError as error:
        return Arrays(source, inputs, None, found, unread_labels=str(error))


def _keys_by_name(keys: Collection[str], signature: Signature, source: str) -> dict[str, str]:
    found = {name: name for name in [*signature.accepted_names, LABELS] if name in keys}
    missing = [name for name in signature.names if name not in found]
    spare = [key for key in keys if key not in found]
    # np.savez numbers the arrays that it gets by position. They are read as a tuple is: inputs, then labels.
    numbered = [f"arr_{index}" for index in range(sum(str(key).startswith("arr_") for key in spare))]
    unfed = list(dict.fromkeys([*missing, *([] if LABELS in found else [LABELS])]))
    if set(numbered) <= set(spare) and len(missing) <= len(numbered) <= len(unfed):
        return found | dict(zip(unfed, numbered, strict=False))
    # A key that is nearly an input's name is a slip, and must not be replaced by a derived array.
    names = [str(key) for key in spare]
    missing = [
        name
        for name in missing
        if name in signature.needed_names or difflib.get_close_matches(name, names, 1, 0.8)
    ]
    if len(signature.needed_names) == 1 and missing == signature.needed_names:
        others = spare if len(spare) == 1 else [key for key in spare if not looks_like_labels(key)]
        if len(others) == 1:
            return found | {missing[0]: others[0]}
    if missing:
        remedy = _remedy(missing, names)
        raise QuantizeError(f"{source} has no array for the model's input '{missing[0]}'; {remedy}")
    return found


def _remedy(missing: list[str], spare: list[str]) -> str:
    if not spare:
        return "add one under that key"
    (nearest,) = difflib.get_close_matches(missing[0], spare, n=1, cutoff=0)
    return f"the key '{nearest}' names no input: {suggest(nearest, missing)}"
