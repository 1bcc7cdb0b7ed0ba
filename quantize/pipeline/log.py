"""The training log: a line of JSON for each step."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from rewrites.errors import QuantizeError

_START = b'{"step": '


def check_log(path: Path) -> None:
    """Refuse a path that holds anything but an earlier log, or a log that is read-only."""
    with _explained(path), contextlib.suppress(FileNotFoundError), path.open("rb+") as file:
        if not _START.startswith(file.read(len(_START))):
            raise QuantizeError(f"'{path}' exists and is not a training log; choose another name for the log")


class Log:
    def __init__(self, path: Path, resumed_from: int) -> None:
        """Keep the lines up to step `resumed_from`, since a killed run may have logged beyond its checkpoint."""
        self._path = path
        with _explained(path), path.open("a+b") as file:
            file.seek(0)
            kept = 0
            for line in file if resumed_from else ():
                step = line.removeprefix(_START).partition(b",")[0]
                if not (line.endswith(b"\n") and step.isdigit() and int(step) <= resumed_from):
                    break
                kept += len(line)
            os.truncate(path, kept)

    def write(self, figures: Mapping[str, float | None]) -> None:
        with _explained(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(figures) + "\n")


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QuantizeError(
            f"cannot write the log '{path}' ({error.strerror or error}); make room or name another"
        ) from None
