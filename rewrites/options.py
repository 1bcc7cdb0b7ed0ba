"""What all classes of options share."""

from collections.abc import Sequence
from numbers import Integral

from rewrites.errors import QuantizeError


def check_count(label: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) < 2**63:
        raise QuantizeError(f"{label} is {value!r}; pass a whole number, at least {least}")


def check_choice(label: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise QuantizeError(f"{label} is {value!r}; choose from " + ", ".join(map(repr, choices)))
