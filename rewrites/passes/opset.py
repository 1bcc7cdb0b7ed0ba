"""Change a model's opset, keeping the weights and the metadata that ONNX's converter would copy or drop."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from rewrites.bodies import detach_bodies
from rewrites.builder import Builder
from rewrites.editing import replace_node
from rewrites.errors import QuantizeError, one_line
from rewrites.fused.registry import lacks_schema
from rewrites.inference import infer_shapes
from rewrites.map_types import hide_map_types
from rewrites.passes.old_operators import SETTLED_OPSET, UPGRADES
from rewrites.skeleton import large_initializers, skeleton_of
from rewrites.values import attribute, copy_type, input_of, is_op, name_of, producer_of

_WITHHELD = "onnx_qat.withheld"


def with_opset(model: ir.Model, at_least: int) -> ir.Model:
    """The model itself if its opset is new enough. Otherwise a converted one, and the given one must not be used."""
    current = model.opset_imports.setdefault("", at_least)
    if current >= at_least:
        return model
    # The converter does not look inside functions.
    detach_bodies(model)
    InlinePass()(model)
    withheld = _withhold(model, current)
    try:
        proto = onnx.version_converter.convert_version(skeleton_of(model), at_least)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise QuantizeError(
            f"cannot convert the model from opset {current} to {at_least} ({one_line(error)}); "
            f"export it again with opset {at_least} or newer"
        ) from error
    hide_map_types(proto.graph)
    converted = ir.serde.deserialize_model(proto)
    converted.ir_version = max(
        model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", at_least)])
    )
    _restore_weights(converted.graph, model.graph)
    _restore_annotations(converted.graph, model.graph)
    if withheld:
        _take_back(converted, withheld, current)
    return converted


def _withhold(model: ir.Model, opset: int) -> dict[str, ir.Node]:
    """Move the nodes that the converter would refuse or change to another domain. Return them by first output."""

    def is_old(node: ir.Node) -> bool:
        return opset < SETTLED_OPSET and is_op(node, *UPGRADES)

    nodes = [
        node
        for node in model.graph.all_nodes()
        if is_old(node) or lacks_schema(node, opset) or _may_drop_a_window(node)
    ]
    if any(map(is_old, nodes)):
        infer_shapes(model)
    for node in nodes:
        node.domain = _WITHHELD
        model.opset_imports[_WITHHELD] = 1
    return {name_of(node.outputs[0]): node for node in nodes}


def _take_back(model: ir.Model, withheld: dict[str, ir.Node], opset: int) -> None:
    op = Builder(model.graph)
    del model.opset_imports[_WITHHELD]
    for node in [node for node in model.graph.all_nodes() if node.domain == _WITHHELD]:
        node.domain = ""
        if node.op_type in UPGRADES:
            # The converter's own inference stops at these nodes.
            copy_type(input_of(node, 0), input_of(withheld[name_of(node.outputs[0])], 0))
            with op.beside(node) as inner:
                y = UPGRADES[node.op_type](inner, node, opset)
                replace_node(inner, node, [y])
            if is_op(producer_of(y), node.op_type, "Resize"):
                producer_of(y).name = node.name
    model.graph.sort()


def opset_for_shapes(graph: ir.Graph) -> int:
    """The opset from which ONNX infers the shapes that runtimes give."""
    return 22 if any(map(_may_drop_a_window, graph.all_nodes())) else 1


def _may_drop_a_window(node: ir.Node) -> bool:
    """With ceil_mode, runtimes drop a pool's last window if it starts beyond the input. ONNX does from opset 22."""
    if not is_op(node, "AveragePool", "LpPool", "MaxPool") or not attribute(node, "ceil_mode"):
        return False
    kernel = np.array(attribute(node, "kernel_shape"))
    spans = (kernel - 1) * np.array(attribute(node, "dilations", 1)) + 1
    end_pads = np.array(attribute(node, "pads", [0] * 2 * len(kernel))[len(kernel) :])
    return bool((end_pads + np.array(attribute(node, "strides", 1)) > spans).any())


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
        output.metadata_props.update(declared.metadata_props)
