"""Replaces a folder as a whole or not at all."""

import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rewrites.saving import draft_prefix, explained, real_path

# These are Linux's AT_FDCWD and RENAME_EXCHANGE.
_CURRENT_FOLDER, _EXCHANGE = -100, 2


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """A folder to draft in, which takes the real one's place if nothing is raised."""
    target = real_path(path)
    with (
        explained(path),
        tempfile.TemporaryDirectory(dir=target.parent, prefix=draft_prefix(target)) as holder,
    ):
        draft = Path(holder, "new")
        draft.mkdir()
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        if not target.exists():
            draft.rename(target)
            return
        shutil.copymode(target, draft)
        if not _exchanged(draft, target):
            old = target.rename(Path(holder, "old"))
            try:
                draft.rename(target)
            except BaseException:
                old.rename(target)
                raise


def _exchanged(one: Path, other: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    names = os.fsencode(one), os.fsencode(other)
    return rename is not None and not rename(_CURRENT_FOLDER, names[0], _CURRENT_FOLDER, names[1], _EXCHANGE)
