"""Change a model's opset, keeping the weights and the metadata that ONNX's converter would copy or drop."""

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from rewrites.bodies import detach_bodies
from rewrites.errors import QuantizeError, one_line
from rewrites.skeleton import large_initializers, skeleton_of


def with_opset(model: ir.Model, at_least: int) -> ir.Model:
    """The model itself if its opset is new enough. Otherwise a converted one, and the given one must not be used."""
    current = model.opset_imports.setdefault("", at_least)
    if current >= at_least:
        return model
    # The converter does not look inside functions.
    detach_bodies(model)
    InlinePass()(model)
    try:
        proto = onnx.version_converter.convert_version(skeleton_of(model), at_least)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise QuantizeError(
            f"cannot convert the model from opset {current} to {at_least} ({one_line(error)}); "
            f"export it again with opset {at_least} or newer"
        ) from error
    converted = ir.serde.deserialize_model(proto)
    converted.ir_version = max(
        model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", at_least)])
    )
    _restore_weights(converted.graph, model.graph)
    _restore_annotations(converted.graph, model.graph)
    return converted


def cap_opset(model: ir.Model, at_most: int) -> None:
    """Lower the opset in place, if that changes no operator but for the element types that it allows."""
    current = model.opset_imports[""]
    if current <= at_most:
        return
    for op_type in {node.op_type for node in model.graph.all_nodes() if not node.domain}:
        if _interface(op_type, current) != _interface(op_type, at_most):
            raise QuantizeError(
                f"{op_type} of opset {current} cannot be quantized yet; export the model with opset {at_most} or older"
            )
    model.opset_imports[""] = at_most


def _interface(op_type: str, opset: int) -> tuple[list[str], ...] | None:
    if not onnx.defs.has(op_type, opset):
        return None
    schema = onnx.defs.get_schema(op_type, opset)
    return (
        sorted(schema.attributes),
        [each.name for each in schema.inputs],
        [each.name for each in schema.outputs],
    )


def _restore_weights(graph: ir.Graph, original: ir.Graph) -> None:
    large = large_initializers(original)
    listed = {value.name for value in original.inputs}
    for value in list(graph.inputs):
        if value.name in large:
            value.const_value = large[value.name]
            graph.register_initializer(value)
        if value.name not in listed:
            graph.inputs.remove(value)


def _restore_annotations(graph: ir.Graph, original: ir.Graph) -> None:
    graph.metadata_props.update(original.metadata_props)
    by_output = {node.outputs[0].name: node for node in original.all_nodes()}
    for node in graph.all_nodes():
        if (before := by_output.get(node.outputs[0].name)) is not None:
            node.metadata_props.update(before.metadata_props)
    # The converter's shape inference invents names for free dimensions.
    for output, declared in zip(graph.outputs, original.outputs, strict=True):
        if declared.shape is not None:
            output.shape = declared.shape.copy()
