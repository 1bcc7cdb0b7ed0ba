"""Undo `widen_floats` for a runtime that computes in the types that a file declares."""

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.editing import hand_over_output, prune, replace_uses
from rewrites.inference import infer_node, schema_of
from rewrites.passes.simplify import remove_no_ops
from rewrites.passes.widen_floats import WAS_FLOAT32
from rewrites.topology import bodies_of, captured_by
from rewrites.values import Array, attribute, constant_of, is_op

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
# The first opset whose QuantizeLinear and DequantizeLinear take float16.
HALF_PAIRS_OPSET = 19


class NarrowFloatsPass(ir.passes.InPlacePass):
    """Let each node compute in float16 that did so before. The graph must be sorted, and its values have types."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        op, narrow = Builder(graph, "float16"), _nodes_to_narrow(graph)
        floats = {x for node in graph for x in (*node.inputs, *node.outputs) if x and x.dtype == _FLOAT}
        outputs = [y for y in graph.outputs if y in floats]
        converted: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

        def as_type(x: ir.Value, dtype: ir.DataType) -> ir.Value:
            if x.dtype != dtype and (x, dtype) not in converted:
                constant = constant_of(x) if dtype == _HALF else None
                converted[x, dtype] = (
                    op.Cast(x, to=dtype)
                    if constant is None
                    else op.initializer(f"{x.name}/half", _halves(constant))
                )
            return converted.get((x, dtype), x)

        for node in list(graph):
            inner = {each for body in bodies_of(node) for each in body.all_nodes()}
            for outer in (each for each in captured_by(node) if each in floats):
                replace_uses([use for use in outer.uses() if use.node in inner], as_type(outer, _FLOAT))
            for index, x in enumerate(node.inputs):
                if x is not None and x in floats and not is_op(node, "Cast", "Shape", "Size"):
                    takes_half = node in narrow and _takes_half(node, index, op.opset)
                    node.replace_input_with(index, as_type(x, _HALF if takes_half else _FLOAT))
            if node in narrow:
                _narrow_outputs(node, op.opset)
        for y in (y for y in outputs if y.dtype != _FLOAT):
            hand_over_output(op, y, wide := op.Cast(y, to=_FLOAT))
            wide.dtype = _FLOAT
        graph.sort()
        remove_no_ops(graph, keep_identities=True)
        prune(graph)
        return ir.passes.PassResult(model, bool(narrow))


def _nodes_to_narrow(graph: ir.Graph) -> set[ir.Node]:
    """A pair takes the type of its readers, as a Cast between them would keep the runtime from fusing them."""
    found: set[ir.Node] = set()
    for node in reversed(graph):
        if is_op(node, "QuantizeLinear", "DequantizeLinear"):
            readers = node.outputs[0].consumers()
            is_narrow = not readers or not found.isdisjoint(readers)
        else:
            is_narrow = not (node.domain or bodies_of(node) or WAS_FLOAT32 in node.metadata_props)
        if is_narrow and all(y.type is None or isinstance(y.type, ir.TensorType) for y in node.outputs):
            found.add(node)
    return found


def _takes_half(node: ir.Node, index: int, opset: int) -> bool:
    formal = schema_of(node.op_type, opset).inputs
    return "tensor(float16)" in formal[min(index, len(formal) - 1)].types


def _narrow_outputs(node: ir.Node, opset: int) -> None:
    for name in ("to", "dtype", "output_dtype"):
        if attribute(node, name) == _FLOAT:
            node.attributes[name] = ir.AttrInt64(name, _HALF)
    if is_op(node, "Constant", "ConstantOfShape") and node.outputs[0].dtype == _FLOAT:
        given = attribute(node, "value")
        value = np.zeros(1, np.float32) if given is None else given.numpy()
        node.attributes["value"] = ir.AttrTensor("value", ir.tensor(_halves(value)))
    shapes = [y.shape for y in node.outputs]
    infer_node(node, opset)
    for y, shape in zip(node.outputs, shapes, strict=True):
        y.shape = shape


def _halves(array: Array) -> Array:
    """A finite number stays finite, and one that is not 0, such as a scale or an epsilon, does not become 0."""
    limits = np.finfo(np.float16)
    sizes = np.where(
        np.isfinite(array), np.abs(array).clip(limits.smallest_subnormal, limits.max), np.abs(array)
    )
    return np.asarray(np.sign(array) * sizes, np.float16)
