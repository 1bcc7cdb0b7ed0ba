"""Map types, which sklearn-onnx gives its outputs and onnx-ir cannot hold.

In memory such a value has no type, and its metadata keeps the one that it gets back in a file.
"""

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf import text_format

_KEY = "onnx_qat.type"


def _holds_map(kind: onnx.TypeProto) -> bool:
    field = kind.WhichOneof("value")
    if field in ("sequence_type", "optional_type"):
        return _holds_map(getattr(kind, field).elem_type)
    return kind.HasField("map_type")


def _declarations(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    bodies = (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
    return [
        *graph.input,
        *graph.output,
        *graph.value_info,
        *(i for body in bodies for i in _declarations(body)),
    ]


def has_map_types(graph: onnx.GraphProto) -> bool:
    return any(_holds_map(info.type) for info in (*graph.input, *graph.output, *graph.value_info))


def hide_map_types(graph: onnx.GraphProto) -> None:
    for info in _declarations(graph) if has_map_types(graph) else ():
        if _holds_map(info.type):
            if all(entry.key != _KEY for entry in info.metadata_props):
                info.metadata_props.add(key=_KEY, value=text_format.MessageToString(info.type))
            info.ClearField("type")


def restore_map_types(graph: onnx.GraphProto) -> None:
    for info in _declarations(graph):
        for entry in [entry for entry in info.metadata_props if entry.key == _KEY]:
            if not info.type.WhichOneof("value"):
                text_format.Parse(entry.value, info.type)
            info.metadata_props.remove(entry)


def is_map(value: ir.Value) -> bool:
    return value.type is None and _KEY in value.metadata_props


def restore_map_types_in_file(model: ir.Model, path: Path) -> None:
    """Mend the file that onnx-ir wrote for this model."""
    if any(map(is_map, (*model.graph.inputs, *model.graph.outputs))):
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        restore_map_types(proto.graph)
        path.write_bytes(proto.SerializeToString())
