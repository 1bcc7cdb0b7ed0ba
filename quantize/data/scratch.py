"""Temporary files that go away with the samples that need them."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path

from rewrites.errors import QuantizeError

SHARE_OF_FREE_SPACE = 0.9


class Scratch:
    """A folder that is made on first use, and removed by `close`, with this object or at exit."""

    def __init__(self) -> None:
        self.bytes_written = 0
        self._folder: Path | None = None
        self._files = 0
        self._room = 0.0

    def new_file(self) -> Path:
        self._files += 1
        try:
            path = (self._folder or self._make_folder()) / str(self._files)
            path.touch()
        except OSError as error:
            raise _cannot_write(error) from error
        return path

    def write(self, path: Path, pieces: Iterable[tuple[int, bytes]]) -> None:
        """Store each piece at its offset."""
        try:
            with path.open("r+b") as file:
                for offset, piece in pieces:
                    self.bytes_written += len(piece)
                    if self.bytes_written > self._room:
                        raise OSError("the disk is nearly full")
                    file.seek(offset)
                    file.write(piece)
        except OSError as error:
            raise _cannot_write(error) from error

    def close(self) -> None:
        if self._folder is not None:
            self._remove()

    def _make_folder(self) -> Path:
        self._folder = Path(tempfile.mkdtemp(prefix="onnx-qat-data-"))
        self._remove = weakref.finalize(self, _remove, self._folder, os.getpid())
        self._room = shutil.disk_usage(self._folder).free * SHARE_OF_FREE_SPACE
        return self._folder


def _remove(folder: Path, owner: int) -> None:
    """A forked child inherits the finalizer, but the folder remains its parent's."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _cannot_write(error: OSError) -> QuantizeError:
    return QuantizeError(
        f"cannot keep a temporary copy of the data ({error.strerror or error}); "
        "use fewer samples, or set TMPDIR to a folder with more room"
    )
