"""The files that a run reads and writes. No output may take the place of an input or of another output."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from rewrites.errors import QuantizeError
from rewrites.saving import check_data_file, check_utf8, check_writable, data_file_of, real_path


@dataclass(frozen=True)
class _Output:
    # What it is, as in "checkpoint", and the setting that names it, as in "-o".
    what: str
    setting: str
    path: Path
    # If given, a file with any other suffix inside an input folder counts as an input.
    suffix: str | None = None


@dataclass
class Destinations:
    _inputs: list[Path] = field(default_factory=list)
    _outputs: list[_Output] = field(default_factory=list)

    def reads(self, *sources: object) -> None:
        """Register input files. Sources that are not paths are ignored."""
        self._inputs += [Path(each) for each in sources if isinstance(each, str | os.PathLike)]

    def writes(
        self,
        what: str,
        path: str | os.PathLike[str] | None,
        setting: str | None = None,
        suffix: str | None = None,
    ) -> None:
        if path is not None:
            self._outputs.append(_Output(what, setting or f"the {what}", Path(path), suffix))

    def writes_model(self, path: Path, external_data: bool) -> None:
        """Register a model, and any existing data file beside it, which a large model would replace unasked."""
        self.writes("output", path, "-o")
        check_writable(path)
        check_utf8(real_path(path))
        if external_data:
            check_data_file(path)
        if external_data or os.path.isfile(data_file_of(path)):  # noqa: PTH113 - the name may be too long
            self.writes("output", data_file_of(path), "-o")

    def check(self) -> None:
        """Refuse an output that would replace one of the other files, or that cannot be written."""
        for number, output in enumerate(self._outputs):
            check_writable(output.path, output.what)
            taken = [("input", path) for path in self._inputs if path.exists()]
            taken += [("input", output.path)] if self._lies_in_an_input_folder(output) else []
            taken += [(each.what, each.path) for each in self._outputs[:number]]
            for other, path in taken:
                if _is_same(output.path, path):
                    raise QuantizeError(
                        f"the {output.what} would replace the {other} '{path}'; "
                        f"choose another name for {output.setting}"
                    )

    def _lies_in_an_input_folder(self, output: _Output) -> bool:
        if output.suffix in (None, output.path.suffix) or not output.path.exists():
            return False
        return any(output.path.resolve().is_relative_to(path.resolve()) for path in self._inputs)


def _is_same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return real_path(one) == real_path(other)
