"""Writes a model, or any other file, so that a failure at any point leaves what was there before."""

import contextlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx_ir as ir

from rewrites.errors import QuantizeError
from rewrites.limits import LARGEST_MESSAGE_BYTES

# Room for the nodes beside the weights in one protobuf message.
_HEADROOM_BYTES = 200 << 20


class WriteError(QuantizeError):
    """The file system refused a file, for this `reason`."""

    def __init__(self, path: Path, error: OSError) -> None:
        self.reason = error.strerror or str(error)
        super().__init__(f"cannot write '{path}' ({self.reason}); choose a folder that exists and has room")


def weight_bytes(model: ir.Model) -> int:
    tensors = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def data_file_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def check_writable(path: Path, what: str = "output") -> None:
    if path.is_dir():
        raise QuantizeError(f"the {what} '{path}' is a folder; name a file")
    if path.exists() and not path.is_file():
        raise QuantizeError(f"the {what} '{path}' is not a regular file; name another")
    try:
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise WriteError(path, error) from None


def save_model(
    model: ir.Model, path: Path, external_data: bool = False, inspect: Callable[[Path], None] | None = None
) -> None:
    """Write the model, with its weights in `data_file_of(path)` if asked to or if they must be.

    `inspect` sees the finished file before that replaces anything, and may veto it by raising.
    """
    external_data = external_data or weight_bytes(model) > LARGEST_MESSAGE_BYTES - _HEADROOM_BYTES
    with replacing(path) as draft:
        ir.save(
            model, draft, format="protobuf", external_data=data_file_of(draft).name if external_data else None
        )
        if inspect is not None:
            inspect(draft)


@contextlib.contextmanager
def replacing(path: Path, *, sole_writer: bool = False) -> Iterator[Path]:
    """A place to draft the file, and its data file if any. They take their real places if nothing is raised.

    A `sole_writer` of this path first removes the drafts that killed processes left behind.
    """
    check_writable(path)
    target = path.resolve()
    # The name itself could be too long to be part of another.
    prefix = f".onnx-qat-{zlib.crc32(os.fsencode(target.name)):08x}-"
    try:
        for stale in target.parent.glob(f"{prefix}*") if sole_writer else ():
            shutil.rmtree(stale, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=prefix) as folder:
            draft = Path(folder) / target.name
            yield draft
            # The model goes last: it is the file whose presence says that the work is done.
            for file in filter(Path.exists, (data_file_of(draft), draft)):
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
                file.replace(target.parent / file.name)
    except OSError as error:
        raise WriteError(path, error) from None


def bytes_of(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.exists())
