"""Which release of onnxruntime first loads what. A release is its minor number: 17 stands for 1.17."""

import re
from collections.abc import Iterator

import onnx_ir as ir

from rewrites.errors import QuantizeError
from rewrites.fused.registry import lacks_schema
from rewrites.passes.lowest_versions import first_opset
from rewrites.passes.nibbles import NIBBLE_TYPES
from rewrites.values import attribute, constant_tensor, is_op

# Nothing older was tried.
OLDEST_RELEASE = 17
WIDE_TYPES_RELEASE, BLOCKS_RELEASE, NIBBLE_CAST_RELEASE = 18, 19, 23

_BY_OPSET = {21: 18, 22: 21, 23: 23, 24: 24, 25: 24, 26: 25, 27: 28}
_BY_IR_VERSION = {10: 18, 11: 23, 12: 24, 13: 24}
# These got their kernels for the CPU later than their opsets.
_BY_OPERATOR = {
    ("", "DeformConv"): 25,
    ("", "TensorScatter"): 25,
    ("com.microsoft", "GroupQueryAttention"): 18,
    ("com.microsoft", "SparseAttention"): 19,
    ("com.microsoft", "GatherBlockQuantized"): 20,
    ("com.microsoft", "QMoE"): 23,
    ("com.microsoft", "MoE"): 24,
}


def parse_release(text: object) -> int:
    # As a number, 1.20 could not be told from 1.2.
    found = re.fullmatch(r"v?1\.([0-9]{1,3})(\.[0-9]+)?", text.strip()) if isinstance(text, str) else None
    if found is None or int(found[1]) < OLDEST_RELEASE:
        raise QuantizeError(
            f"the oldest runtime is {text!r}; pass a release of onnxruntime from '1.{OLDEST_RELEASE}' on, as text"
        )
    return int(found[1])


def oldest_release(model: ir.Model) -> tuple[int, str]:
    """The first release that loads the model, and what it is needed for."""
    return max(_needs(model), key=lambda need: need[0])


def _needs(model: ir.Model) -> Iterator[tuple[int, str]]:
    yield OLDEST_RELEASE, "anything"
    opset = model.opset_imports[""]
    for node in model.graph.all_nodes():
        yield _BY_OPERATOR.get((node.domain, node.op_type), 0), node.op_type
        if not node.domain and not lacks_schema(node, opset) and first_opset(node, opset, 1) == opset:
            yield _BY_OPSET.get(opset, 0), f"{node.op_type} of opset {opset}"
        if is_op(node, "DequantizeLinear") and attribute(node, "block_size"):
            yield BLOCKS_RELEASE, "weights in blocks"
        if is_op(node, "Cast", "DequantizeLinear") and _is_nibbles(node.inputs[0]):
            yield NIBBLE_CAST_RELEASE if is_op(node, "Cast") else BLOCKS_RELEASE, "integers of 4 bits"
    yield _BY_OPSET.get(opset, 0), f"opset {opset}"
    yield _BY_IR_VERSION.get(model.ir_version, 0), f"IR version {model.ir_version}"


def _is_nibbles(value: ir.Value | None) -> bool:
    return (tensor := constant_tensor(value)) is not None and tensor.dtype in NIBBLE_TYPES


def require_release(model: ir.Model, release: int) -> None:
    needed, cause = oldest_release(model)
    if needed > release:
        raise QuantizeError(f"the export needs onnxruntime 1.{needed} for {cause}; raise --min-runtime")
