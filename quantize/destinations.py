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
        taken = [("input", path) for path in self.inputs]
        for what, path in self.outputs:
            for other, its_path in taken:
                if _is_same(path, its_path):
                    raise QuantizeError(
                        f"the {what} would replace the {other} '{its_path}'; choose another name for the {what}"
                    )
            check_writable(path, what)
            taken.append((what, path))


def _is_same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)
