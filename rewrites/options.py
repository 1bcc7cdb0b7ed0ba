"""What the classes of options share: checks, and the description of a field as a flag."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeVar

from rewrites.errors import QuantizeError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


_Options = TypeVar("_Options", bound="DataclassInstance")


@dataclass(frozen=True)
class Flag:
    """In a field's `Annotated` type, it offers the field as a flag of that name, type and default.

    Attributes:
        group: The heading that it stands under. A command takes whole groups.
        help: What it does. A meaningful default is appended to this.
        metavar: The placeholder for its value, in place of the letter for its type.
        is_share: Whether it is a number from 0 to 1, which may also be typed as a percentage.
    """

    group: str
    help: str
    metavar: str | None = None
    is_share: bool = False


def options_among(kind: type[_Options], arguments: Mapping[str, Any]) -> _Options:
    """Build the options from those flags or keyword arguments that are named after their fields."""
    return kind(**{field.name: arguments[field.name] for field in fields(kind) if field.name in arguments})


def check_count(label: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) < 2**63:
        raise QuantizeError(f"{label} is {value!r}; pass a whole number, at least {least}")


def check_choice(label: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise QuantizeError(f"{label} is {value!r}; choose from " + ", ".join(map(repr, choices)))


def check_share(label: str, value: object) -> None:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) <= 1:
        raise QuantizeError(f"{label} is {value!r}; pass a share from 0 to 1")
