"""Recognizing what kind of data the user gave."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

from quantize.data.batch_axis import Probe, checked_tables
from quantize.data.image_files import ImageFiles, ImagePaths, is_hidden
from quantize.data.images import image_table
from quantize.data.keys import Arrays
from quantize.data.labels import without_stray_guesses
from quantize.data.next_tokens import with_next_tokens
from quantize.data.numpy_files import NUMPY_SUFFIXES, file_arrays, is_one_set, set_arrays
from quantize.data.onnx_files import is_input_file, tensor_arrays
from quantize.data.options import DataOptions
from quantize.data.python_objects import is_array, memory_arrays
from quantize.data.readers import Reader, reading
from quantize.data.samples import Order, Samples
from quantize.data.scratch import Scratch
from quantize.data.signature import Signature
from quantize.data.spool import limited, spool
from quantize.data.tables import Table
from quantize.data.text import token_batches
from quantize.data.text_files import TEXT_SUFFIXES, Text, texts_in
from rewrites.errors import QuantizeError
from rewrites.values import Array

Data: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Array | Iterable[Any] | Reader | Samples

Opened: TypeAlias = tuple[list[Table], Order | None]  # Without an order, the tables follow one another.

KINDS_OF_PATH = (
    "an .npz or .npy file, a folder of those, test_data_set_* folders, a folder or zip of images, "
    "or text as .txt, .jsonl, .csv or .tsv"
)
NO_OPTIONS = DataOptions()


def open_samples(
    data: Data, signature: Signature, options: DataOptions = NO_OPTIONS, probe: Probe | None = None
) -> Samples:
    """Check the data against a model's inputs. Only images are left unread until they are used.

    Without a `probe`, shapes alone decide what axis 0 means.
    """
    return data if isinstance(data, Samples) else _Opener(signature, options, probe).open(data)


class _Opener:
    def __init__(self, signature: Signature, options: DataOptions, probe: Probe | None) -> None:
        self._signature, self._options, self._probe = signature, options, probe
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
            tables = [with_next_tokens(table, makes_labels=False) for table in without_stray_guesses(tables)]
            return Samples(tables, self._scratch, order)
        except BaseException:
            self._scratch.close()  # The traceback would keep it, and perhaps gigabytes, alive.
            raise

    def _checked(self, parts: Iterable[Arrays], source: str, has_parts: bool) -> Iterator[Table]:
        _refuse_options(self._options.given, source, "arrays", "image files")
        _refuse_options(self._options.given_for_text, source, "arrays", "text")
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
            if self._signature.reads_text:
                return self._open_texts(chain.from_iterable(map(_texts_of, items)), "the data")
            return self._open_images(ImagePaths(items))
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
        texts = [each for each in entries if each.suffix.lower() in TEXT_SUFFIXES and not each.is_dir()]
        if texts and self._signature.tokens is not None:
            return self._open_texts(chain.from_iterable(map(texts_in, texts)), f"'{path}'")
        if texts and not path.is_dir():
            raise QuantizeError(f"'{path}' is text, but the model reads no token ids; give arrays or images")
        if not path.is_dir() and path.suffix.lower() != ".zip":
            raise QuantizeError(f"'{path}' is not a known kind of data; give {KINDS_OF_PATH}")
        pictures = ImageFiles(path)
        if not pictures.names:
            raise QuantizeError(f"'{path}' has no samples; give {KINDS_OF_PATH}")
        return self._open_images(pictures)

    def _open_images(self, files: ImageFiles | ImagePaths) -> Opened:
        _refuse_options(self._options.given_for_text, files.source, "images", "text")
        return [image_table(files, self._signature, self._options.images)], None

    def _open_texts(self, texts: Iterable[Text], source: str) -> Opened:
        _refuse_options(self._options.given, source, "text", "image files")
        batches = token_batches(texts, self._signature, self._options)
        parts = (memory_arrays(batch, self._signature, source) for batch in batches)
        return spool(checked_tables(parts, self._signature, self._probe, has_parts=True), self._scratch)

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


def _texts_of(item: object) -> Iterable[Text]:
    """A string is a text, and a path is a file of them."""
    if isinstance(item, os.PathLike):
        return texts_in(_existing(item))
    if not isinstance(item, str):
        raise QuantizeError(f"the data holds a {type(item).__name__} among its texts; give only strings")
    return [Text(item)]


def _refuse_options(given: list[str], source: str, holds: str, wanted: str) -> None:
    if given:
        remedy = "leave them out and prepare the arrays yourself" if holds == "arrays" else "leave them out"
        raise QuantizeError(
            f"{source} holds {holds}, and these options apply to {wanted} only: {', '.join(given)}; {remedy}"
        )
