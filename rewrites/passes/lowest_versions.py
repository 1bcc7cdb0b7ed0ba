"""Declare the oldest opset and IR version that keep the model's meaning, so that older runtimes load it."""

import onnx
import onnx_ir as ir

from rewrites.inference import schema_of

# Since opset 13, these gained only element types, and attributes or inputs that may be left out.
_ONLY_EXTENDED = frozenset(
    {
        *("Add", "Sub", "Mul", "Div", "Pow", "Equal", "GreaterOrEqual", "LessOrEqual", "Where", "CumSum"),
        *("Cast", "CastLike", "Constant", "ConstantOfShape", "Identity", "Shape", "Size"),
        *("Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Split", "TopK", "Pad"),
        *("Conv", "ConvTranspose", "GlobalAveragePool", "GlobalMaxPool", "InstanceNormalization"),
        *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "HardSigmoid", "HardSwish", "Mish", "Softplus"),
        *("Sin", "Cos", "Round", "GRU", "LSTM", "RNN", "MaxPool", "AveragePool"),
        *("If", "Loop", "Scan", "Softsign", "Tan", "Atan", "ThresholdedRelu", "LpNormalization"),
        *("QuantizeLinear", "DequantizeLinear", "QLinearMatMul"),
    }
)
_FIRST_IR_VERSIONS = {
    "FLOAT8E8M0": 12,
    "FLOAT8": 9,
    "FLOAT4": 11,
    "INT4": 10,
    "UINT4": 10,
    "INT2": 13,
    "UINT2": 13,
}


def use_lowest_versions(model: ir.Model, at_least: int) -> None:
    """Lower the versions in place. A node whose values have unknown types may keep its version."""
    current, nodes = model.opset_imports[""], list(model.graph.all_nodes())
    if not model.functions:
        needed = (
            first_opset(node, current, at_least)
            for node in nodes
            if not node.domain and onnx.defs.has(node.op_type, current)
        )
        model.opset_imports[""] = max(needed, default=min(at_least, current))
    opset = onnx.helper.make_opsetid("", model.opset_imports[""])
    types = {
        value.dtype for node in nodes for value in (*node.inputs, *node.outputs) if value and value.dtype
    }
    for_functions = model.ir_version if model.functions else 0
    model.ir_version = max(
        onnx.helper.find_min_ir_version_for([opset]), for_functions, *map(_first_ir_version, types), 0
    )


def _first_ir_version(dtype: ir.DataType) -> int:
    return next((version for name, version in _FIRST_IR_VERSIONS.items() if dtype.name.startswith(name)), 0)


def first_opset(node: ir.Node, current: int, at_least: int) -> int:
    """The oldest opset, from `at_least` on, in which the node means what it does in the `current` one."""
    first = schema_of(node.op_type, current).since_version
    # Opset 22 changed where such a pool's last window may start, and 19 added this mode of padding.
    changed = node.attributes.get_int("ceil_mode") or node.attributes.get_string("mode") == "wrap"
    extended = node.op_type in _ONLY_EXTENDED and not changed
    while extended and first > at_least and onnx.defs.has(node.op_type, first - 1):
        older = schema_of(node.op_type, first - 1)
        if not _fits(node, older, schema_of(node.op_type, first)):
            break
        first = older.since_version
    return max(first, min(at_least, current))


def _fits(node: ir.Node, schema: onnx.defs.OpSchema, newer: onnx.defs.OpSchema) -> bool:
    if not set(node.attributes) <= set(schema.attributes) or len(node.inputs) > schema.max_input:
        return False
    pairs = ((node.inputs, schema.inputs, newer.inputs), (node.outputs, schema.outputs, newer.outputs))
    for values, formal, newer_formal in pairs:
        for index, value in enumerate(values):
            old, new = (each[min(index, len(each) - 1)].types for each in (formal, newer_formal))
            if value is not None and not (
                _type_name(value.dtype) in old if _is_tensor(value) else new <= old
            ):
                return False
    return True


def _is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def _type_name(dtype: ir.DataType | None) -> str:
    return f"tensor({dtype.name.lower() if dtype else ''})"
