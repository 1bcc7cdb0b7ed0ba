"""Recognizing what kind of data the user gave."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

import onnx_ir as ir

from quantize.data.image_files import ImageFiles, ImagePaths, is_hidden
from quantize.data.image_options import ImageOptions
from quantize.data.images import image_table
from quantize.data.numpy_files import NUMPY_SUFFIXES, numpy_tables
from quantize.data.onnx_files import is_input_file, tensor_table
from quantize.data.python_objects import is_array, memory_table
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


def open_samples(data: Data, inputs: Sequence[ir.Value], images: ImageOptions = NO_IMAGE_OPTIONS) -> Samples:
    """Check the data against a model's required inputs. Only images are left unread until they are used."""
    if isinstance(data, Samples):
        return data
    signature, scratch = signature_of(inputs), Scratch()
    try:
        if isinstance(data, str | os.PathLike):
            tables, order = _open_path(_existing(data), signature, scratch, images)
        else:
            tables, order = _open_object(data, signature, scratch, images)
        tables = [table for table in tables if len(table)]
        if not tables:
            source = f"'{data}'" if isinstance(data, str | os.PathLike) else "the data"
            raise QuantizeError(f"{source} has no samples; give at least one, and a few hundred if you can")
        return Samples(tables, signature, scratch, order)
    except BaseException:
        scratch.close()  # The traceback would keep it, and perhaps gigabytes, alive.
        raise


def _open_object(data: object, signature: Signature, scratch: Scratch, images: ImageOptions) -> Opened:
    # onnxruntime's readers look iterable too, but their `len` raises.
    if isinstance(data, Reader):
        with reading(data) as batches:
            return _open_iterable(batches, signature, scratch, images)
    if isinstance(data, Mapping) or is_array(data):
        _refuse_image_options(images, "the data")
        return [memory_table(data, signature, "the data")], None
    if isinstance(data, Iterable) and not isinstance(data, bytes):
        return _open_iterable(data, signature, scratch, images)
    raise QuantizeError(
        f"the data is of type {type(data).__name__}; give a path, a list of image paths, "
        "a mapping of input name to array, an iterable of batches, or a CalibrationDataReader"
    )


def _open_iterable(
    data: Iterable[object], signature: Signature, scratch: Scratch, images: ImageOptions
) -> Opened:
    rest = limited(data, scratch)
    first = list(islice(rest, 1))
    if not first:
        return [], None
    items: Iterable[object] = chain(first, rest)
    if isinstance(first[0], str | os.PathLike):
        if isinstance(data, set | frozenset):  # The order of a set differs from one process to the next.
            items = sorted(items, key=str)
        return [image_table(ImagePaths(items), signature, images)], None
    _refuse_image_options(images, "the data")
    tables = (
        memory_table(batch, signature, f"batch {number} of the data") for number, batch in enumerate(items)
    )
    return spool(tables, signature, scratch)


def _open_path(path: Path, signature: Signature, scratch: Scratch, images: ImageOptions) -> Opened:
    entries = _entries(path) if path.is_dir() else [path]
    data_sets = [entry for entry in entries if entry.name.startswith("test_data_set_") and entry.is_dir()]
    if path.is_dir() and any(map(is_input_file, entries)):
        data_sets = [path]
    if data_sets:
        _refuse_image_options(images, f"'{path}'")
        tables = (
            tensor_table(folder, list(filter(is_input_file, _entries(folder))), signature)
            for folder in data_sets
        )
        return spool(tables, signature, scratch)
    if arrays := [
        entry for entry in entries if entry.suffix.lower() in NUMPY_SUFFIXES and not entry.is_dir()
    ]:
        _refuse_image_options(images, f"'{path}'")
        return numpy_tables(arrays, signature, scratch), None
    if not path.is_dir() and path.suffix.lower() != ".zip":
        raise QuantizeError(f"'{path}' is not a known kind of data; give {KINDS_OF_PATH}")
    files = ImageFiles(path)
    if not files.names:
        raise QuantizeError(f"'{path}' has no samples; give {KINDS_OF_PATH}")
    return [image_table(files, signature, images)], None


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
