"""Listing the images of a folder, a zip file or a list of paths, with the classes that subfolders give."""

import io
import os
import weakref
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np

from quantize.data.numpy_files import ZIP_ERRORS
from rewrites.errors import QuantizeError, one_line
from rewrites.values import Array

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


class ImageFiles:
    def __init__(self, path: Path) -> None:
        self.source, self._root = f"'{path}'", path.absolute()
        self._archive = None if path.is_dir() else _open_zip(path)
        if self._archive is not None:  # It stays open, as opening it reads its whole list of members.
            weakref.finalize(self, self._archive.close)
        listed = _walk(path) if self._archive is None else self._archive.namelist()
        entries = [entry for entry in listed if not any(map(is_hidden, _parts(entry)))]
        self.names = sorted(
            (entry for entry in entries if entry.lower().endswith(IMAGE_SUFFIXES)), key=_parts
        )
        self.labels, self.class_folders = _labels(self.names, entries, path) if self.names else (None, ())

    def read(self, name: str) -> io.BytesIO:
        return io.BytesIO(
            (self._root / name).read_bytes() if self._archive is None else self._archive.read(name)
        )


class ImagePaths:
    """Images that are named one by one. They keep their order, and have no labels."""

    source = "the list of paths"
    labels: Array | None = None
    class_folders: tuple[str, ...] = ()

    def __init__(self, paths: Iterable[object]) -> None:
        self._root = Path.cwd()
        self.names = [_image_path(path) for path in paths]

    def read(self, name: str) -> io.BytesIO:
        return io.BytesIO((self._root / name).read_bytes())


ImageSource: TypeAlias = ImageFiles | ImagePaths


def _image_path(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise QuantizeError(
            f"the list of paths holds an item of type {type(path).__name__}; give only paths, or only batches"
        )
    name = os.fsdecode(path)
    if not name.lower().endswith(IMAGE_SUFFIXES):
        raise QuantizeError(
            f"'{name}' in the list of paths is not named like an image ({' '.join(IMAGE_SUFFIXES)}); "
            "list only image files, or give one path of a folder or a file"
        )
    if not os.path.isfile(name):  # noqa: PTH113 - Path.is_file raises on a path that it may not read.
        raise QuantizeError(f"the image '{name}' in the list of paths cannot be found; check the path")
    return name


def _open_zip(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except ZIP_ERRORS as error:
        raise QuantizeError(
            f"'{path}' is truncated, corrupt or not a zip file ({one_line(error)}); pack the images again"
        ) from error


def _parts(entry: str) -> tuple[str, ...]:
    return tuple(part for part in entry.replace("\\", "/").split("/") if part not in ("", "."))


def _walk(root: Path) -> Iterator[str]:
    """Entries as a zip file names them: relative, and with a slash after a folder."""

    def refuse(error: OSError) -> None:
        raise QuantizeError(f"cannot read '{error.filename}' ({error.strerror}); check its permissions")

    for name, subfolders, files in os.walk(root, onerror=refuse, followlinks=True):
        folder = Path(name)
        if folder != root and any(folder.samefile(root / up) for up in folder.relative_to(root).parents):
            subfolders.clear()  # A link to a folder above would be followed without end.
            continue
        subfolders[:] = [subfolder for subfolder in subfolders if not is_hidden(subfolder)]
        prefix = "" if folder == root else f"{folder.relative_to(root).as_posix()}/"
        yield from (prefix + file for file in ["", *files] if prefix or file)


def _labels(images: list[str], entries: Iterable[str], path: Path) -> tuple[Array | None, tuple[str, ...]]:
    """Return each image's label and each label's folder, from the first level where the images part ways."""
    first, last = _parts(images[0])[:-1], _parts(images[-1])[:-1]  # Sorted, so these two differ soonest.
    depth = sum(first[:level] == last[:level] for level in range(1, min(len(first), len(last)) + 1))
    loose = [name for name in images if len(_parts(name)) == depth + 1]
    if len(loose) == len(images):
        return None, ()
    if loose:
        raise QuantizeError(
            f"'{path}' has images in class folders, but '{loose[0]}' is in none; label all images or none"
        )
    # An empty folder keeps its number, so that a class without samples does not shift those after it.
    folders: set[str] = set()
    occupied: set[str] = set()
    for entry in entries:
        parts = _parts(entry)
        if parts[:depth] == first[:depth] and len(parts) > depth:
            (folders if entry.endswith("/") and len(parts) == depth + 1 else occupied).add(parts[depth])
    classes = [_parts(name)[depth] for name in images]
    numbers = {name: number for number, name in enumerate(sorted({*classes, *(folders - occupied)}))}
    return np.array([numbers[name] for name in classes], np.int64), tuple(numbers)
