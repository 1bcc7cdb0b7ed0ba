"""Which layers can overflow on x86 without VNNI.

There, the kernels for uint8 inputs and int8 weights add each pair of products in 16 bits, and saturate.
2 * 255 * 64 fits, and so does 2 * 127 * 128, but 2 * 255 * 127 does not. Those for uint8 weights use 32 bits.
"""

import functools
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from quantize.operators.grid import Grid
from rewrites.layers import is_depthwise
from rewrites.program import Program, SessionSettings
from rewrites.values import is_op

SAFE_WEIGHT_BITS = 7
# This grid is assumed for an input whose quantizer is not in the plan.
ANY_BYTES = Grid(8)


def can_saturate(layer: ir.Node, weight_shape: Sequence[int], weight_bits: int, x: Grid | None) -> bool:
    """Whether a layer with int8 weights of that width can overflow. `x` is its input's grid, or None for floats."""
    if weight_bits <= SAFE_WEIGHT_BITS or is_depthwise(layer, weight_shape):
        return False
    if x is None:
        # onnxruntime may round the input of a matrix product itself.
        return is_op(layer, "Gemm", "MatMul")
    # Signed inputs are shifted by 128 for the kernel, so they are large whatever their width.
    return x.num_bits == 8 or (x.signed and x.num_bits < 8)


@functools.cache
def processor_saturates() -> bool:
    """Whether onnxruntime's kernels saturate on this machine."""
    model = onnx.parser.parse_model(
        '<ir_version: 7, opset_import: ["": 13]> g (uint8[4, 4] x, int8[4, 4] w) => (int32[4, 4] y) '
        "{ y = MatMulInteger (x, w) }"
    )
    x, w = np.full((4, 4), 255, np.uint8), np.full((4, 4), 127, np.int8)
    y = Program(ir.from_proto(model), SessionSettings(threads=1)).run({"x": x, "w": w})["y"]
    return bool(np.any(y != x.astype(np.int32) @ w))
