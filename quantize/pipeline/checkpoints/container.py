"""A checkpoint's file: a line with the version, a line of JSON, arrays, and a checksum. See docs/formats.md."""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir

from rewrites.errors import QuantizeError
from rewrites.mapped import Spill, release_pages
from rewrites.saving import replacing
from rewrites.values import Array

FORMAT_VERSION = 2
_MAGIC = b"onnx-qat checkpoint "
_CHECKSUM_BYTES = 32
_CHUNK_BYTES = 1 << 20

Sections = Mapping[str, Mapping[str, Array]]


def bytes_of(array: Array) -> memoryview:
    """Return the array's bytes in C order, without a copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def write(path: Path, facts: Mapping[str, Any], sections: Sections) -> None:
    """Replace the file atomically, or raise `WriteError` and leave it as it was."""
    checksum = hashlib.sha256()
    with replacing(path, sole_writer=True) as draft, draft.open("wb") as file:
        for piece in _pieces(facts, sections):
            checksum.update(piece)
            file.write(piece)
            release_pages()
        file.write(checksum.digest())


def _pieces(facts: Mapping[str, Any], sections: Sections) -> Iterator[bytes | memoryview]:
    arrays = [(section, *item) for section, named in sections.items() for item in named.items()]
    index = [[section, name, ir.DataType.from_numpy(x.dtype).name, x.shape] for section, name, x in arrays]
    yield b"%s%d\n%s\n" % (_MAGIC, FORMAT_VERSION, json.dumps({**facts, "arrays": index}).encode())
    yield from (bytes_of(array) for _, _, array in arrays)


def read(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Array]]]:
    try:
        with path.open("rb") as file:
            _check_version(path, file.readline(2 * len(_MAGIC)))
            start, end = file.tell(), os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
            if end < start or _checksum(file, end) != file.read():
                raise damaged(path)
            file.seek(start)
            facts = json.loads(file.readline())
            spill = Spill()
            sections: dict[str, dict[str, Array]] = {}
            for section, name, type_name, shape in facts.pop("arrays"):
                dtype = ir.DataType[type_name].numpy()
                content = file.read(min(math.prod(shape) * dtype.itemsize, end))
                sections.setdefault(section, {})[name] = spill.keep(
                    np.frombuffer(content, dtype).reshape(shape)
                )
    except OSError as error:
        raise QuantizeError(
            f"cannot read the checkpoint '{path}' ({error.strerror}); check the path"
        ) from None
    return facts, sections


def _check_version(path: Path, line: bytes) -> None:
    if not line.startswith(_MAGIC) and not _MAGIC.startswith(line):
        raise QuantizeError(f"'{path}' is not a checkpoint of onnx-qat, or is damaged; name another file")
    version = line[len(_MAGIC) :].strip()
    if not version.isdigit():
        raise damaged(path)
    if int(version) > FORMAT_VERSION:
        raise QuantizeError(
            f"the checkpoint '{path}' has format version {int(version)}, and this release reads "
            f"{FORMAT_VERSION}; upgrade onnx-qat, unless the file is damaged"
        )


def _checksum(file: BinaryIO, end: int) -> bytes:
    checksum = hashlib.sha256()
    file.seek(0)
    for start in range(0, end, _CHUNK_BYTES):
        checksum.update(file.read(min(_CHUNK_BYTES, end - start)))
    return checksum.digest()


def damaged(path: Path) -> QuantizeError:
    return QuantizeError(f"the checkpoint '{path}' is damaged; restore a copy, or delete it to start again")
