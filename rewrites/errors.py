"""The one exception for bad input, and the wording that its messages share."""

import difflib
from collections.abc import Iterable

import onnx_ir as ir

_NAMES_SHOWN = 3
# Converters join the names of fused nodes, which gives thousands of characters.
_LONGEST_NAME = 120


class QuantizeError(ValueError):
    """A model, data set or option that cannot be used. The message gives the cause and the remedy."""


def describe(node: ir.Node) -> str:
    """A node as messages name it: `Conv node 'stem'`."""
    op_type = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    return f"{op_type} node '{shortened(node.name or node.outputs[0].name or '')}'"


def shortened(name: str) -> str:
    kept = _LONGEST_NAME // 2 - 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:kept]}...{name[-kept:]}"


def suggest(wrong: str, known: Iterable[str]) -> str:
    """The remedy for a misspelt name: the nearest known name, or else the first few."""
    names = list(known)
    if close := difflib.get_close_matches(wrong, names, n=1):
        return f"did you mean '{close[0]}'?"
    if not names:
        return "there are none"
    return "choose from " + ", ".join(f"'{name}'" for name in names[:8]) + (", ..." if names[8:] else "")


def one_line(error: BaseException) -> str:
    """Another library's error, cut down to what a user can act on."""
    return " ".join(str(error).split()).split(" : ", 3)[-1][:600]


def first_few(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(map(shortened, names[:_NAMES_SHOWN])) + (f" and {rest} more" if rest > 0 else "")


def quoted(names: list[str]) -> str:
    """The first few names in quotes, for use in a message."""
    return first_few([f"'{name}'" for name in names])
