"""Writes a model folder: each model quantized, and all other files as they were."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from quantize.graph.folders import is_folder, models_in
from rewrites.errors import QuantizeError
from rewrites.loading import load_model, source_files
from rewrites.saving import real_path
from rewrites.saving_folders import replacing_folder

# No ONNX runtime reads the checkpoints of training frameworks.
_CHECKPOINTS = ("*.safetensors", "*.safetensors.index.json", "pytorch_model*", "tf_model.h5", "*.msgpack")


def writes_folder(source: object, output: Path | None) -> bool:
    return is_folder(source) and output is not None and output.suffix != ".onnx"


@contextlib.contextmanager
def drafting_folder(source: Path, output: Path, kept: list[Path], leads: bool) -> Iterator[dict[Path, Path]]:
    """Map each model to the place for its export. The output is replaced only if nothing is raised.

    `kept` holds the run's other files, which must not lie in the output.
    """
    models = models_in(source)
    if not leads:
        yield {model: output / model.relative_to(source) for model in models}
        return
    target = real_path(output)
    for path in (source, *kept, Path.cwd()):
        if real_path(path).is_relative_to(target):
            raise QuantizeError(f"the output '{output}' would replace '{path}'; choose another folder for -o")
    if target.is_relative_to(real_path(source)):
        raise QuantizeError(f"the output '{output}' lies inside the model's folder; choose one beside it")
    weights = {Path(os.path.normpath(file)) for model in models for file in source_files(load_model(model))}
    others = [file for file in _files_in(source) if Path(os.path.normpath(source / file)) not in weights]
    others = [file for file in others if not any(map(file.match, _CHECKPOINTS))]
    own = [model.relative_to(source) for model in models]
    _require_replaceable(output, {*others, *own, *(Path(f"{file}.data") for file in own)})
    with replacing_folder(output) as draft:
        for file in (*others, *own):
            (draft / file).parent.mkdir(parents=True, exist_ok=True)
        for file in others:
            shutil.copyfile(source / file, draft / file)
        yield {source / file: draft / file for file in own}


def _files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follow links, unless they lead back up. Leave out hidden files, such as those of git and of the hub's cache."""
    above = *above, real_path(folder)
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file():
            yield Path(path.name)
        elif path.is_dir() and not any(each.is_relative_to(real_path(path)) for each in above):
            yield from (path.name / file for file in _files_in(path, above))


def _require_replaceable(output: Path, written: set[Path]) -> None:
    """Refuse a folder that holds anything which this run does not write again."""
    if output.exists() and not output.is_dir():
        raise QuantizeError(f"the output '{output}' is a file; name a folder, or a file that ends in .onnx")
    for path in output.rglob("*"):
        if not (path.is_dir() and not path.is_symlink()) and path.relative_to(output) not in written:
            raise QuantizeError(
                f"the output folder is replaced as a whole, which would lose '{path}'; "
                "move that away, or name a new folder"
            )
