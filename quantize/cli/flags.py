"""Makes flags of the fields of option classes."""

import argparse
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from quantize.targets.built_in import BUILT_IN
from rewrites.options import Flag


@dataclass(frozen=True)
class OptionFlag:
    """A field that has a `Flag`."""

    name: str
    flag: Flag
    # The members of its type, without None.
    types: tuple[Any, ...]
    default: Any

    def add_to(self, group: argparse._ActionsContainer, defaults: Mapping[str, Any]) -> None:
        """Add the flag. A field without a default is required, unless the command has one among its `defaults`."""
        default = defaults.get(self.name, self.default)
        settings = _parsing_of(self.types)
        if self.flag.is_share:
            settings["type"] = _share
        settings["help"] = self.flag.help.format(targets=", ".join(BUILT_IN))
        if self.flag.metavar is not None:
            settings["metavar"] = self.flag.metavar
        if default is MISSING:
            settings["required"] = True
        elif "action" not in settings:
            settings["default"] = default
            settings["help"] += "" if default is None else " (%(default)s)"
        group.add_argument("--" + self.name.replace("_", "-"), **settings)


def flags_of(*classes: type) -> Iterator[OptionFlag]:
    for field in (field for options in classes for field in fields(options)):
        if get_origin(field.type) is Annotated:
            kind, flag = get_args(field.type)
            members = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
            types = tuple(each for each in members if each is not NoneType)
            yield OptionFlag(field.name, flag, types, field.default)


def _parsing_of(types: tuple[Any, ...]) -> dict[str, Any]:
    """Return the argparse settings that read a value of one of these types."""
    if os.PathLike[str] in types or Path in types:
        return {"type": Path, "metavar": "FILE"}
    (kind,) = types
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    parsing: dict[Any, dict[str, Any]] = {
        bool: {"action": "store_true"},
        Sequence[str]: {"action": "append", "default": []},
        int: {"type": int, "metavar": "N"},
        float: {"type": float, "metavar": "X"},
        Sequence[float]: {"type": _numbers},
        str: {},
    }
    return parsing[kind]


def _share(text: str) -> float:
    try:
        # Parsing "98.5e-2" gives exactly the float 0.985, which a division by 100 may not.
        share = float(f"{text[:-1]}e-2" if text.endswith("%") else text)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a share such as 0.98 or 98%")
    return share


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in re.split(r"[,\s]+", text.strip(" []()"))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a list such as 0.485,0.456,0.406") from None
