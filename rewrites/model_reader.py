"""Parses a model file with one copy of its weights in memory.

Protobuf needs the whole file in memory, parses it into a second copy, and returns a third. So this walks
the message's outer fields, lets protobuf parse all but the weights' bytes, and reads those into arrays.
"""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message

from rewrites.mapped import Spill
from rewrites.values import Array

_SMALLEST_WEIGHT_BYTES = 4096
# The weights of a larger file go to disk again, aligned, where they take no memory between their uses.
_LARGEST_IN_MEMORY = 300 << 20
_LONGEST_VARINT = 10
# Protobuf's wire types.
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class _Field(NamedTuple):
    number: int
    # Offsets in the file: of the key, of the value, and of the next field.
    start: int
    value: int
    end: int


def read_model(file: BinaryIO, size: int) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The model, in which large initializers have no data, and that data by name. Raises DecodeError."""
    model, weights = onnx.ModelProto(), {}
    spill = Spill()
    for graph in _merge_except(file, 0, size, model, onnx.ModelProto.GRAPH_FIELD_NUMBER):
        initializer = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
        for field in _merge_except(file, graph.value, graph.end, model.graph, initializer):
            tensor = model.graph.initializer.add()
            raw_data = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
            for data in list(_merge_except(file, field.value, field.end, tensor, raw_data)):
                content = _read(file, data.value, data.end)
                try:
                    array = np.frombuffer(content, ir.DataType(tensor.data_type).numpy()).reshape(tensor.dims)
                    weights[tensor.name] = spill.keep(array) if size > _LARGEST_IN_MEMORY else array
                except (ValueError, TypeError):  # Packed or faulty, which the usual path deals with.
                    tensor.raw_data = content
    return model, weights


def _merge_except(file: BinaryIO, start: int, end: int, message: Message, number: int) -> Iterator[_Field]:
    """Parse these bytes into the message, but yield the large fields of that number instead."""
    for field in _fields(file, start, end) if end - start >= _SMALLEST_WEIGHT_BYTES else ():
        if field.number == number and field.end - field.value >= _SMALLEST_WEIGHT_BYTES:
            message.MergeFromString(_read(file, start, field.start))
            start = field.end
            yield field
    message.MergeFromString(_read(file, start, end))


def _fields(file: BinaryIO, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        file.seek(position)
        number, wire_type = divmod(_varint(file), 8)
        if wire_type == _VARINT:
            _varint(file)
            length = 0
        elif wire_type == _LENGTH_PREFIXED:
            length = _varint(file)
        elif (length := _FIXED_SIZES.get(wire_type, 0)) == 0:
            raise DecodeError("unknown wire type")
        field = _Field(number, position, file.tell(), file.tell() + length)
        if field.end > end or number == 0:
            raise DecodeError("a field runs past the end")
        yield field
        position = field.end


def _varint(file: BinaryIO) -> int:
    value = 0
    for index in range(_LONGEST_VARINT):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << (7 * index)
        if byte[0] < 0x80:
            return value
    raise DecodeError("unfinished number")


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)
