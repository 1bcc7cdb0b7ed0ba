"""The files that a job reads and writes. None may take the place of another."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from rewrites.errors import QuantizeError
from rewrites.saving import check_writable


@dataclass
class Destinations:
    inputs: list[Path] = field(default_factory=list)
    # Each with what it is, as in "the checkpoint".
    outputs: list[tuple[str, Path]] = field(default_factory=list)

    def reads(self, *sources: object) -> None:
        """Those that are not paths are passed over."""
        self.inputs += [Path(each) for each in sources if isinstance(each, str | os.PathLike)]

    def writes(self, what: str, path: str | os.PathLike[str] | None) -> None:
        if path is not None:
            self.outputs.append((what, Path(path)))

    def check(self) -> None:
        for number, (what, path) in enumerate(self.outputs):
            refuse_replacing(path, self.inputs, f"the {what}", what)
            for other, its_path in self.outputs[:number]:
                refuse_replacing(path, [its_path], f"the {what}", what, other)
            check_writable(path, what)


def refuse_replacing(
    path: Path, taken: list[Path], setting: str, what: str = "output", other: str = "input"
) -> None:
    """`setting` is what the user has to give another name."""
    for each in taken:
        if _is_same(path, each):
            raise QuantizeError(
                f"the {what} would replace the {other} '{each}'; choose another name for {setting}"
            )


def _is_same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)
