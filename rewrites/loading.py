"""From whatever a caller passes as a model to a checked copy of our own."""

import copy
import functools
import mmap
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import NameFixPass

from rewrites.builder import Names
from rewrites.collector import collector_paused
from rewrites.errors import QuantizeError, describe, one_line
from rewrites.limits import LARGEST_MESSAGE_BYTES, check_limits
from rewrites.map_types import has_map_types, hide_map_types
from rewrites.mapped import map_file
from rewrites.model_reader import read_model
from rewrites.valid_text import as_text, with_valid_text
from rewrites.values import values_by_name

ModelSource = str | os.PathLike[str] | onnx.ModelProto | ir.Model

_SOURCE_FILES = "onnx_qat.source_files"


@collector_paused()
def load_model(source: ModelSource) -> ir.Model:
    """A sorted copy with unique names, which may be edited without touching the source."""
    if isinstance(source, ir.Model):
        model = _clone(source)
    elif isinstance(source, onnx.ModelProto):
        model = _deserialize(source, "the ModelProto")
    elif isinstance(source, str | os.PathLike):
        model = _read(Path(source))
    else:
        raise QuantizeError(
            f"a model is a path, an onnx.ModelProto or an onnx_ir.Model, not {type(source).__name__}"
        )
    _own_tensors(model)
    _check_wiring(model.graph)
    try:
        model.graph.sort()
    except ValueError:
        raise QuantizeError("the model's nodes form a cycle; export it again") from None
    NameFixPass()(model)
    _rename_duplicates_in_bodies(model.graph)
    return model


def _rename_duplicates_in_bodies(graph: ir.Graph) -> None:
    """Make names unique across bodies. ONNX lets two bodies use one name, but passes look values up by name."""
    if not (bodies := list(graph.subgraphs())):
        return
    names, seen = Names(graph), set(values_by_name(graph))
    for body in bodies:
        for name, value in values_by_name(body).items():
            if name in seen:
                value.name = names.fresh(name)
            seen.add(name)


def source_files(model: ir.Model) -> list[Path]:
    """The file that `load_model` read, and the external data files that it names."""
    files: list[Path] = model.meta.get(_SOURCE_FILES, [])
    return files


def _clone(model: ir.Model) -> ir.Model:
    try:
        return model.clone()
    except (ValueError, RuntimeError):
        # Cloning needs sorted nodes, and a caller's edits may have left them unsorted.
        return _deserialize(ir.serde.serialize_model(model), "the model")


def _read(path: Path) -> ir.Model:
    try:
        size = path.stat().st_size
        if size > LARGEST_MESSAGE_BYTES:
            raise QuantizeError(
                f"'{path}' is over 2 GB, so not an ONNX file; pass the model, not its data file"
            )
        with path.open("rb") as file:
            proto, weights = read_model(file, size)
    except OSError as error:
        raise QuantizeError(f"cannot read the model '{path}' ({error.strerror}); check the path") from None
    except DecodeError:
        raise QuantizeError(
            f"'{path}' is truncated or not an ONNX model; export or download it again"
        ) from None
    model = _deserialize(proto, f"'{path}'")
    for name, array in weights.items():
        model.graph.initializers[as_text(name)].const_value = ir.Tensor(array, name=as_text(name))
    external = [tensor for tensor in _tensors(model) if isinstance(tensor, ir.ExternalTensor)]
    for tensor in external:
        tensor.base_dir = path.absolute().parent
    model.meta[_SOURCE_FILES] = [path, *{path.parent / tensor.location for tensor in external}]
    return model


def _deserialize(proto: onnx.ModelProto, label: str) -> ir.Model:
    if not (proto.graph.output or proto.graph.node) or not proto.opset_import:
        raise QuantizeError(f"{label} is truncated or not an ONNX model; export or download it again")
    if proto.graph.sparse_initializer:
        raise QuantizeError(
            f"{label} has sparse initializers, which are not supported; export it with dense ones"
        )
    proto = with_valid_text(proto)
    check_limits(proto)
    if has_map_types(proto.graph):
        proto = copy.deepcopy(proto)
        hide_map_types(proto.graph)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise QuantizeError(
            f"{label} is not a valid ONNX model ({one_line(cause)}); export it again"
        ) from error
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    return model


def _tensor_attributes(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Attr]]:
    for owner in (model.graph, *(function.graph for function in model.functions.values())):
        for node in owner.all_nodes():
            for attribute in list(node.attributes.values()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield node, attribute


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in model.graphs():
        yield from (
            value.const_value for value in graph.initializers.values() if value.const_value is not None
        )
    yield from (attribute.value for _, attribute in _tensor_attributes(model))


def _own_tensors(model: ir.Model) -> None:
    """Wrap each tensor anew: renaming or saving a value writes to its tensor, which the source shares."""
    # Each mapping holds a file descriptor, so the tensors of one file share theirs.
    model_file, mapped = next(iter(source_files(model)), None), functools.cache(map_file)
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = _owned(value.const_value, model_file, mapped)
    for node, attribute in _tensor_attributes(model):
        node.attributes[attribute.name] = ir.AttrTensor(
            attribute.name, _owned(attribute.value, model_file, mapped)
        )


def _owned(
    tensor: ir.TensorProtocol, model_file: Path | None, mapped: Callable[[Path], mmap.mmap]
) -> ir.TensorProtocol:
    if isinstance(tensor, ir.ExternalTensor):
        file = _data_file(tensor, model_file)
        place = file.name, tensor.offset, tensor.length
        tensor = ir.ExternalTensor(
            *place, tensor.dtype, shape=tensor.shape, name=tensor.name, base_dir=file.parent
        )
    try:
        if tensor.dtype == ir.DataType.STRING:
            return ir.StringTensor(tensor.numpy(), name=tensor.name)
        if isinstance(tensor, ir.ExternalTensor) and tensor.size and tensor.dtype.bitwidth >= 8:
            flat = np.frombuffer(mapped(file), tensor.dtype.numpy(), tensor.size, tensor.offset or 0)
            return ir.Tensor(flat.reshape(tensor.shape.numpy()), tensor.dtype, name=tensor.name)
        return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
    except (ValueError, TypeError, OSError) as error:
        raise QuantizeError(
            f"cannot read the tensor '{tensor.name}' ({one_line(error)}); export or download the model again"
        ) from error


def _data_file(tensor: ir.ExternalTensor, model_file: Path | None) -> Path:
    """The real file. As in onnxruntime, a link may lead to where the model's link does, as in a Hugging Face cache."""
    about = f"the external data '{tensor.location}' of the tensor '{tensor.name}'"
    if not tensor.base_dir:
        raise QuantizeError(f"{about} is not loaded; pass the model's path instead")
    folder = Path(tensor.base_dir).resolve()
    named = Path(os.path.normpath(folder / tensor.location))
    file = Path(os.path.realpath(named))
    allowed = [folder] if model_file is None else [folder, model_file.resolve().parent]
    if not named.is_relative_to(folder) or not any(map(file.is_relative_to, allowed)):
        raise QuantizeError(
            f"{about} lies outside the model's folder; copy the model and its data to one folder"
        )
    if not file.is_file():
        raise QuantizeError(f"{about} is missing; put that file in '{folder}'")
    if (tensor.offset or 0) + tensor.nbytes > file.stat().st_size:
        raise QuantizeError(f"{about} is truncated; export or download the model again")
    return file


def _check_wiring(graph: ir.Graph) -> None:
    def is_defined(value: ir.Value) -> bool:
        return value.producer() is not None or value.is_graph_input() or value.is_initializer()

    for node in graph.all_nodes():
        if not node.outputs:
            raise QuantizeError(
                f"the {node.op_type} node '{node.name}' has no output; export the model again"
            )
        for value in node.inputs:
            if value is not None and not is_defined(value):
                raise QuantizeError(
                    f"{describe(node)} reads '{value.name}', which nothing defines; export the model again"
                )
    for value in graph.outputs:
        if not is_defined(value):
            raise QuantizeError(f"nothing computes the output '{value.name}'; export the model again")
