"""Writes a model, or any other file, so that a failure at any point leaves what was there before."""

import contextlib
import os
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx_ir as ir

from rewrites.errors import QuantizeError
from rewrites.limits import LARGEST_MESSAGE_BYTES
from rewrites.map_types import restore_map_types_in_file
from rewrites.mapped import release_pages

if sys.platform != "win32":
    import fcntl

# Room for the nodes beside the weights in one protobuf message.
_HEADROOM_BYTES = 200 << 20
_MOUNTS = Path("/proc/self/mounts")


class WriteError(QuantizeError):
    """The file system refused a file, for this `reason`."""

    def __init__(self, path: Path, error: OSError) -> None:
        self.reason = error.strerror or str(error)
        super().__init__(f"cannot write '{path}' ({self.reason}); choose a folder that exists and has room")


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(path, error) from None


def weight_bytes(model: ir.Model) -> int:
    tensors = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def bytes_of(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.exists())


def real_path(path: Path) -> Path:
    """Unlike `Path.resolve`, this raises nothing for a loop of links."""
    return Path(os.path.realpath(path))


def data_file_of(path: Path) -> Path:
    """Where a model's weights go. If the path is a link, that is beside the file that it leads to."""
    return Path(f"{real_path(path) if path.is_symlink() else path}.data")


def check_writable(path: Path, what: str = "output") -> None:
    """Refuse a path that `replacing` would fail on."""
    target = real_path(path)
    with explained(path):
        tempfile.TemporaryFile(dir=target.parent).close()
        try:
            file, folder = path.stat(), target.parent.stat()
        except FileNotFoundError:
            return
    if stat.S_ISDIR(file.st_mode):
        raise QuantizeError(f"the {what} '{path}' is a folder; name a file")
    if not stat.S_ISREG(file.st_mode):
        raise QuantizeError(f"the {what} '{path}' is not a regular file; name another")
    if folder.st_mode & stat.S_ISVTX and os.geteuid() not in (0, file.st_uid, folder.st_uid):
        raise QuantizeError(f"the {what} '{path}' belongs to another user; name another")
    if _is_mounted(target):
        raise QuantizeError(f"the {what} '{path}' is mounted, so it cannot be replaced; mount its folder")


def _is_mounted(file: Path) -> bool:
    """Whether the file is a mount point, as with `docker -v`. `ismount` misjudges files in containers."""
    with contextlib.suppress(OSError):
        return b" %s " % os.fsencode(file).replace(b" ", rb"\040") in _MOUNTS.read_bytes()
    return False


def check_utf8(path: Path) -> None:
    if os.fsencode(path).decode(errors="replace") != str(path):
        raise QuantizeError(f"onnxruntime cannot open '{path}', as that path is not UTF-8; choose another")


def check_data_file(path: Path) -> None:
    """Refuse a model's path if its external data could not be written, or not be found through it."""
    data = data_file_of(path)
    check_utf8(Path(data.name))
    check_writable(data)
    link = path.parent / data.name
    if os.path.lexists(link) and real_path(link) != real_path(data):
        raise QuantizeError(
            f"'{path}' is a link, and would be loaded with '{link}' in place of '{data}'; "
            "move the former away, or write to the link's target"
        )


@contextlib.contextmanager
def replacing(path: Path, *, sole_writer: bool = False) -> Iterator[Path]:
    """A place to draft the file, which takes its real place if nothing is raised.

    A `sole_writer` of this path first removes the drafts that killed processes left behind.
    """
    target = real_path(path)
    for stale in target.parent.glob(f"{draft_prefix(target)}*") if sole_writer else ():
        shutil.rmtree(stale, ignore_errors=True)
    with _drafting(path) as draft:
        yield draft
        _finish(draft, like=target)
        draft.replace(target)


def save_model(
    model: ir.Model, path: Path, external_data: bool = False, inspect: Callable[[Path], None] = lambda _: None
) -> None:
    """Write the model, with its weights in `data_file_of(path)` if asked to or if they must be.

    `inspect` sees the finished file before that replaces anything, and may veto it by raising.
    """
    if not external_data and weight_bytes(model) <= LARGEST_MESSAGE_BYTES - _HEADROOM_BYTES:
        with replacing(path) as draft:
            _write(model, draft)
            inspect(draft)
        return
    with _drafting(path) as draft:
        check_data_file(path)
        _write(model, draft, data_file_of(draft).name)
        inspect(draft)
        with _only_writer_in(draft.parent.parent):
            _link_data(path)
            _replace_pair(model, draft, real_path(path))


def _write(model: ir.Model, path: Path, data_name: str | None = None) -> None:
    with _without_repeated_types(model):
        ir.save(model, path, format="protobuf", external_data=data_name, callback=lambda *_: release_pages())
    restore_map_types_in_file(model, path)


@contextlib.contextmanager
def _without_repeated_types(model: ir.Model) -> Iterator[None]:
    """A tensor holds its type and shape, and onnx-ir would write them again for its initializer."""
    stored = (x for x in model.graph.initializers.values() if not (x.is_graph_input() or x.is_graph_output()))
    declared = {x: (x.type, x.shape) for x in stored}
    try:
        for x in declared:
            x.type = x.shape = None
        yield
    finally:
        for x, (kind, shape) in declared.items():
            x.type, x.shape = kind, shape


def draft_prefix(target: Path) -> str:
    """The start of the names of a file's drafts. Its own name could be too long to be part of another."""
    return f".onnx-qat-{zlib.crc32(os.fsencode(target.name)):08x}-"


@contextlib.contextmanager
def _drafting(path: Path) -> Iterator[Path]:
    check_writable(path)
    target = real_path(path)
    with (
        explained(path),
        tempfile.TemporaryDirectory(dir=target.parent, prefix=draft_prefix(target)) as folder,
    ):
        yield Path(folder, target.name)


def _finish(draft: Path, like: Path) -> None:
    """Put the draft on the disk, with the owner and the mode of that file if it exists."""
    with draft.open("rb+") as written:
        os.fsync(written.fileno())
    # The file may be new, and not every user or file system can set these.
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            old = like.stat()
            os.chown(draft, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
    with contextlib.suppress(OSError):
        shutil.copymode(like, draft)


@contextlib.contextmanager
def _only_writer_in(folder: Path) -> Iterator[None]:
    """Lock the folder, if the file system has locks. Unlike a lock file, this leaves nothing behind."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Closing alone would leave the lock with a child that was forked meanwhile.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


def _link_data(path: Path) -> None:
    """A runtime looks for the data beside the path that it was given, even if that is a link."""
    data, folder = data_file_of(path), real_path(path.parent)
    if real_path(data.parent) != folder and not (link := folder / data.name).is_symlink():
        link.symlink_to(os.path.relpath(data, folder))


def _replace_pair(model: ir.Model, draft: Path, target: Path) -> None:
    """Replace a model and its data so that the pair is whole at every moment, even if the process is killed.

    No system call renames two files. So while the data is replaced, an interim model stands in, which reads
    a copy of the new weights under another name.
    """
    data, new_data = data_file_of(target), data_file_of(draft)
    _finish(draft, like=target)
    _finish(new_data, like=data if data.exists() else target)
    if target.exists() and data.exists():
        _replace_data_behind_interim(model, draft, target)
    else:
        new_data.replace(data)
    draft.replace(target)
    for interim_data in target.parent.glob(f"{draft_prefix(target)}*.data"):
        interim_data.unlink()


def _replace_data_behind_interim(model: ir.Model, draft: Path, target: Path) -> None:
    folder = draft.parent
    interim, interim_data, old = (folder / f"{folder.name}.{kind}" for kind in ("onnx", "data", "old"))
    _write(model, interim, interim_data.name)
    shutil.copyfile(target, old)
    for file in (interim, interim_data, old):
        _finish(file, like=target)
    interim_data = interim_data.replace(target.parent / interim_data.name)
    try:
        interim.replace(target)
        data_file_of(draft).replace(data_file_of(target))
    except OSError:
        if not interim.exists():
            old.replace(target)
        interim_data.unlink()
        raise
