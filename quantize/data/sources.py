"""Recognizing what kind of data the user gave."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

import onnx_ir as ir

from quantize.data.batch_axis import Probe, checked_tables
from quantize.data.image_files import ImageFiles, ImagePaths, is_hidden
from quantize.data.image_options import ImageOptions
from quantize.data.images import image_table
from quantize.data.keys import Arrays
from quantize.data.labels import without_stray_guesses
from quantize.data.numpy_files import NUMPY_SUFFIXES, file_arrays, is_one_set, set_arrays
from quantize.data.onnx_files import is_input_file, tensor_arrays
from quantize.data.python_objects import is_array, memory_arrays
from quantize.data.readers import Reader, reading
from quantize.data.samples import Order, Samples
from quantize.data.scratch import Scratch
from quantize.data.signature import Signature, signature_of
from quantize.data.spool import limited, spool
from quantize.data.tables import Table
from rewrites.errors import QuantizeError
from rewrites.values import Array

Data: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Array | Iterable[Any] | Reader | Samples

Opened: TypeAlias = tuple[list[Table], Order | None]  # Without an order, the tables follow one another.

KINDS_OF_PATH = (
    "an .npz or .npy file, a folder of those, test_data_set_* folders, or a folder or zip of images"
)
NO_IMAGE_OPTIONS = ImageOptions()


def open_samples(
    data: Data,
    inputs: Sequence[ir.Value],
    images: ImageOptions = NO_IMAGE_OPTIONS,
    masks: Collection[str] = (),
    probe: Probe | None = None,
) -> Samples:
    """Check the data against a graph's inputs. Only images are left unread until they are used.

    The inputs named in `masks` may hold -inf. Without a `probe`, shapes alone decide what axis 0 means.
    """
    if isinstance(data, Samples):
        return data
    return _Opener(signature_of(inputs, masks), images, probe).open(data)


def open_more(data: Data, like: Samples, images: ImageOptions = NO_IMAGE_OPTIONS) -> Samples:
    """Open other data for the same model, and read it as the first was read."""
    return data if isinstance(data, Samples) else _Opener(like.signature, images, None).open(data)


class _Opener:
    def __init__(self, signature: Signature, images: ImageOptions, probe: Probe | None) -> None:
        self._signature, self._images, self._probe = signature, images, probe
        self._scratch = Scratch()

    def open(self, data: Data) -> Samples:
        try:
            if isinstance(data, str | os.PathLike):
                tables, order = self._open_path(_existing(data))
            else:
                tables, order = self._open_object(data)
            if not tables:
                source = f"'{data}'" if isinstance(data, str | os.PathLike) else "the data"
                raise QuantizeError(
                    f"{source} has no samples; give at least one, and a few hundred if you can"
                )
            return Samples(without_stray_guesses(tables), self._scratch, order)
        except BaseException:
            self._scratch.close()  # The traceback would keep it, and perhaps gigabytes, alive.
            raise

    def _checked(self, parts: Iterable[Arrays], source: str, has_parts: bool) -> Iterator[Table]:
        _refuse_image_options(self._images, source)
        return checked_tables(parts, self._signature, self._probe, has_parts)

    def _open_object(self, data: object) -> Opened:
        # onnxruntime's readers look iterable too, but their `len` raises.
        if isinstance(data, Reader):
            with reading(data) as batches:
                return self._open_iterable(batches)
        if isinstance(data, Mapping) or is_array(data):
            parts = [memory_arrays(data, self._signature, "the data")]
            return list(self._checked(parts, "the data", has_parts=False)), None
        if isinstance(data, Iterable) and not isinstance(data, bytes):
            return self._open_iterable(data)
        raise QuantizeError(
            f"the data is of type {type(data).__name__}; give a path, a list of image paths, "
            "a mapping of input name to array, an iterable of batches, or a CalibrationDataReader"
        )

    def _open_iterable(self, data: Iterable[object]) -> Opened:
        rest = limited(data, self._scratch)
        first = list(islice(rest, 1))
        if not first:
            return [], None
        items: Iterable[object] = chain(first, rest)
        if isinstance(first[0], str | os.PathLike):
            if isinstance(data, set | frozenset):  # The order of a set differs from one process to the next.
                items = sorted(items, key=str)
            return [image_table(ImagePaths(items), self._signature, self._images)], None
        parts = (
            memory_arrays(batch, self._signature, f"batch {number} of the data")
            for number, batch in enumerate(items)
        )
        return spool(self._checked(parts, "the data", has_parts=True), self._scratch)

    def _open_path(self, path: Path) -> Opened:
        entries = _entries(path) if path.is_dir() else [path]
        data_sets = [entry for entry in entries if entry.name.startswith("test_data_set_") and entry.is_dir()]
        if path.is_dir() and any(map(is_input_file, entries)):
            data_sets = [path]
        if data_sets:
            parts = (
                tensor_arrays(folder, list(filter(is_input_file, _entries(folder))), self._signature)
                for folder in data_sets
            )
            return spool(self._checked(parts, f"'{path}'", has_parts=True), self._scratch)
        if files := [each for each in entries if each.suffix.lower() in NUMPY_SUFFIXES and not each.is_dir()]:
            return list(self._numpy_tables(files, f"'{path}'")), None
        if not path.is_dir() and path.suffix.lower() != ".zip":
            raise QuantizeError(f"'{path}' is not a known kind of data; give {KINDS_OF_PATH}")
        pictures = ImageFiles(path)
        if not pictures.names:
            raise QuantizeError(f"'{path}' has no samples; give {KINDS_OF_PATH}")
        return [image_table(pictures, self._signature, self._images)], None

    def _numpy_tables(self, files: list[Path], source: str) -> Iterator[Table]:
        if is_one_set(files, self._signature):
            return self._checked([set_arrays(files, self._signature, self._scratch)], source, has_parts=False)
        parts = (file_arrays(file, self._signature, self._scratch) for file in files)
        return self._checked(parts, source, has_parts=len(files) > 1)


def _existing(name: str | os.PathLike[str]) -> Path:
    try:
        os.stat(name)  # noqa: PTH116 - Path would take an empty name for the current folder.
    except FileNotFoundError as error:
        raise QuantizeError(f"the data '{name}' does not exist; give {KINDS_OF_PATH}") from error
    except OSError as error:
        raise QuantizeError(f"cannot read '{name}' ({error.strerror}); check the path") from error
    return Path(name)


def _entries(folder: Path) -> list[Path]:
    """In natural order: input_2.pb comes before input_10.pb."""

    def natural(path: Path) -> tuple[list[int | str], str]:
        pieces = re.split(r"([0-9]+)", path.name)
        return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], path.name

    try:
        return sorted((entry for entry in folder.iterdir() if not is_hidden(entry.name)), key=natural)
    except OSError as error:
        raise QuantizeError(f"cannot read '{folder}' ({error.strerror}); check its permissions") from error


def _refuse_image_options(images: ImageOptions, source: str) -> None:
    if images.given:
        raise QuantizeError(
            f"{source} holds arrays, and these options apply to image files only: {', '.join(images.given)}; "
            "leave them out and prepare the arrays yourself"
        )
