"""Finding the rows of .npy and .npz files without loading them."""

import io
import lzma
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import IO, Any

import numpy as np

from quantize.data.conversion import require_numbers, stored_type
from quantize.data.keys import Arrays, looks_like_labels, matched
from quantize.data.rows import CHUNK_BYTES, FileRows, MemoryRows, Rows
from quantize.data.scratch import Scratch
from quantize.data.signature import LABELS, Signature
from rewrites.errors import QuantizeError, one_line
from rewrites.values import Array

NUMPY_SUFFIXES = (".npy", ".npz")
# zipfile raises RuntimeError for an encrypted member and for an unknown compression method.
ZIP_ERRORS = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
TILE = 1024  # Elements along each side of the pieces in which a Fortran-ordered file is transposed.


def is_one_set(files: Sequence[Path], signature: Signature) -> bool:
    """Whether these are .npy files that are named after the inputs and the labels."""
    stems = {file.stem for file in files if file.suffix.lower() == ".npy"}
    has_labels = LABELS in stems or (len(files) == 2 and any(map(looks_like_labels, stems)))
    has_inputs = len(signature.accepted_names) > 1 and not stems.isdisjoint(signature.names)
    return (has_labels or has_inputs) and len(stems) == len(files) > 1


def set_arrays(files: Sequence[Path], signature: Signature, scratch: Scratch) -> Arrays:
    by_stem = {file.stem: file for file in files}
    return matched(by_stem, lambda key: _npy_rows(by_stem[key], scratch), signature, f"'{files[0].parent}'")


def file_arrays(path: Path, signature: Signature, scratch: Scratch) -> Arrays:
    if path.suffix.lower() != ".npy":
        return _npz_arrays(path, signature, scratch)
    spec = signature.only_input(f"'{path}'", "give an .npz file with an array for each")
    return matched([spec.name], lambda _: _npy_rows(path, scratch), signature, f"'{path}'")


def _npy_rows(path: Path, scratch: Scratch) -> Rows:
    with _reading(path):
        return _locate(path, 0, path.stat().st_size, scratch, f"'{path}'")


def _npz_arrays(path: Path, signature: Signature, scratch: Scratch) -> Arrays:
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = {
            m.filename.removesuffix(".npy"): m for m in archive.infolist() if m.filename.endswith(".npy")
        }

        def load(key: str) -> Rows:
            member, what = members[key], f"'{key}' in '{path}'"
            if member.compress_type == zipfile.ZIP_STORED:
                for _ in _pieces(path, archive, member):  # Reading to the end verifies the checksum.
                    pass
                return _locate(path, _data_offset(path, member), member.file_size, scratch, what)
            with _reading(path), archive.open(member) as file:
                shape, _, dtype = _read_header(file)
            packed = _PackedRows(path, member, scratch, what, shape, dtype)
            return packed if shape else packed.unpacked

        return matched(members, load, signature, f"'{path}'")


@dataclass
class _PackedRows:
    """A compressed member. It is unpacked when its values are first read, which is after its shape was checked."""

    path: Path
    member: zipfile.ZipInfo
    scratch: Scratch
    what: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @cached_property
    def unpacked(self) -> Rows:
        with _reading(self.path), zipfile.ZipFile(self.path) as archive:
            copy = self.scratch.new_file()
            self.scratch.write(copy, _pieces(self.path, archive, self.member))
            return _locate(copy, 0, copy.stat().st_size, self.scratch, self.what)

    def take(self, rows: Array) -> Array:
        return self.unpacked.take(rows)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except QuantizeError:
        raise
    except PermissionError as error:
        raise QuantizeError(f"cannot read '{path}' ({error.strerror}); check its permissions") from error
    except (*ZIP_ERRORS, SyntaxError, tokenize.TokenError) as error:
        raise QuantizeError(
            f"'{path}' is truncated, corrupt or not a NumPy file ({one_line(error)}); "
            "write it again with np.save or np.savez"
        ) from error


def _pieces(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[tuple[int, bytes]]:
    with _reading(path), archive.open(member) as file:
        while piece := file.read(CHUNK_BYTES):
            yield file.tell() - len(piece), piece


def _data_offset(path: Path, member: zipfile.ZipInfo) -> int:
    """zipfile does not tell this. A local header ends with the lengths of the two fields that follow it."""
    header = struct.Struct("<26xHH")
    with path.open("rb") as file:
        file.seek(member.header_offset)
        return member.header_offset + header.size + int(sum(header.unpack(file.read(header.size))))


def _locate(path: Path, start: int, length: int, scratch: Scratch, what: str) -> Rows:
    """The array that is stored in .npy format in these bytes of a file."""
    with path.open("rb") as file:
        file.seek(start)
        shape, fortran_order, dtype = _read_header(file)
        require_numbers(dtype, what)
        offset = file.tell()
        needed, present = math.prod(shape) * dtype.itemsize, start + length - offset
        if present < needed:
            raise EOFError(f"it has {present} of {needed} bytes")
        if not shape:
            return MemoryRows(np.frombuffer(file.read(needed), dtype).reshape(()))
        rows = FileRows(path.absolute(), offset, shape, dtype)
        if not fortran_order:
            return rows
        transposed = scratch.new_file()
        scratch.write(transposed, _samples_first(file, rows))
        return FileRows(transposed, 0, shape, dtype, fortran_rows=True)


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    major, _ = np.lib.format.read_magic(file)
    # Version 3 differs from 2 only in the encoding of field names, and arrays with fields are refused.
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = read(file)
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    return shape, fortran_order, stored_type(dtype)


def _samples_first(file: io.BufferedReader, stored: FileRows) -> Iterator[tuple[int, bytes]]:
    """Fortran order stores the matrix [values of a sample, samples]. Yield the pieces of its transpose."""
    count, width, itemsize = stored.shape[0], math.prod(stored.shape[1:]), stored.dtype.itemsize
    for sample, value in product(range(0, count, TILE), range(0, width, TILE)):
        tile = np.empty((min(TILE, width - value), min(TILE, count - sample)), stored.dtype)
        for i, line in enumerate(tile):
            file.seek(stored.offset + ((value + i) * count + sample) * itemsize)
            file.readinto(line.view(np.uint8).data)
        for i, line in enumerate(tile.T):
            yield ((sample + i) * width + value) * itemsize, line.tobytes()
