"""Mends text that an exporter wrote in another encoding than UTF-8. Protobuf returns such text as bytes."""

from collections.abc import Iterator

import onnx
from google.protobuf.message import Message

from rewrites.errors import QuantizeError


def as_text(text: str | bytes) -> str:
    """Escape the bytes that are not UTF-8, so that different names stay different."""
    return text.decode(errors="backslashreplace") if isinstance(text, bytes) else text


def with_valid_text(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model, or a mended copy."""
    if not any(_invalid_fields(model)):
        return model
    for info in (*model.graph.input, *model.graph.output):
        # Callers use these names, so they must not change.
        if info.name != (name := as_text(info.name)):
            raise QuantizeError(f"the name of the model's input or output '{name}' is not UTF-8; rename it")
    mended = onnx.ModelProto()
    mended.CopyFrom(model)
    for message, field in list(_invalid_fields(mended)):
        if isinstance(content := getattr(message, field), bytes):
            setattr(message, field, as_text(content))
        else:
            content[:] = map(as_text, list(content))
    return mended


def _invalid_fields(message: Message) -> Iterator[tuple[Message, str]]:
    if isinstance(message, onnx.TensorProto):
        # Listing all of its fields would copy the weights.
        names = ("name", "doc_string", "external_data", "metadata_props")
        fields = [(message.DESCRIPTOR.fields_by_name[name], getattr(message, name)) for name in names]
    else:
        fields = list(message.ListFields())
    for field, content in fields:
        if field.type == field.TYPE_MESSAGE:
            for each in [content] if isinstance(content, Message) else content:
                yield from _invalid_fields(each)
        elif field.type == field.TYPE_STRING:
            texts = [content] if isinstance(content, str | bytes) else content
            if bytes in map(type, texts):
                yield message, field.name
