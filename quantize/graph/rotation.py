"""Rotates the inputs of a matrix product, so that no channel of them or of its weight stands out.

    x @ w = ((x / factors) @ H) @ (H' @ (factors * w))

H is block diagonal, and its blocks are Hadamard matrices. The weight takes its half in advance. The input's
half costs 32 products for each element, where the layer has hundreds or thousands.
"""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from quantize.graph.dataflow import readers_of_weight
from quantize.graph.quantizer import Quantizer
from rewrites.builder import Builder
from rewrites.editing import replace_uses
from rewrites.mapped import Spill, release_pages
from rewrites.values import Array, array_of, assign, attribute, input_of, is_op, rank_of

_LARGEST_BLOCK = 32
# The name of the initializer that holds a block starts with this.
_HADAMARD = "rotation/hadamard"


def is_rotated(graph: ir.Graph) -> bool:
    return any(name.startswith(_HADAMARD) for name in graph.initializers)


def can_rotate(weight: Quantizer) -> bool:
    """Whether products read the weight with the same axis for their inputs, and all other readers look up rows."""
    channel_axis = _channel_axis(weight)
    if channel_axis is None or not weight.source.is_initializer() or len(weight.source.uses()) > 1:
        return False
    readers = _readers(weight)

    def fits(node: ir.Node) -> bool:
        if is_op(node, "Gather"):
            return node.inputs[0] is weight.result and channel_axis == attribute(node, "axis", 0) == 0
        if not is_op(node, "Gemm", "MatMul") or attribute(node, "transA") or node.inputs[0] is weight.result:
            return False
        is_transposed = bool(attribute(node, "transB")) != (node.inputs[1] is not weight.result)
        return is_transposed == (channel_axis == 0)

    is_matrix = rank_of(weight.source) == 2
    return is_matrix and all(map(fits, readers)) and not all(is_op(node, "Gather") for node in readers)


def _channel_axis(weight: Quantizer) -> int | None:
    return weight.axis if (blocks := weight.blocks) is None else blocks.channel_axis


def _readers(weight: Quantizer) -> list[ir.Node]:
    return [node for node in readers_of_weight(weight.result) if not is_op(node, "Transpose")]


def _hadamard(inputs: int) -> Array:
    """Return the largest block that divides the inputs. It is its own inverse."""
    size = math.gcd(inputs, _LARGEST_BLOCK)
    signs = 1 - 2.0 * (np.bitwise_count(np.arange(size)[:, None] & np.arange(size)) % 2)
    return np.asarray(signs / math.sqrt(size), np.float32)


def rotate(op: Builder, factors: Mapping[Quantizer, Array], spill: Spill) -> None:
    """Rotate these weights and the inputs of their products, which leaves the float result as it is."""
    rotated: dict[tuple[ir.Value, bytes], ir.Value] = {}
    blocks: dict[int, ir.Value] = {}

    def turned(op: Builder, x: ir.Value, inputs: int) -> ir.Value:
        block, rank = _hadamard(inputs), rank_of(x)
        if len(block) not in blocks:
            blocks[len(block)] = main.initializer(_HADAMARD, block)
        if rank is None:
            return op.Reshape(op.MatMul(op.Reshape(x, [-1, len(block)]), blocks[len(block)]), op.Shape(x))
        kept = [0] * (rank - 1)
        pieces = op.Reshape(x, [*kept, inputs // len(block), len(block)])
        return op.Reshape(op.MatMul(pieces, blocks[len(block)]), [*kept, inputs])

    main = op
    for weight, scaling in factors.items():
        assign(weight.source, spill.keep(_rotated(array_of(weight.source), _channel_axis(weight), scaling)))
        release_pages()
        for node in _readers(weight):
            with main.beside(node) as op, op.scope(f"{node.name}/rotate"):
                if is_op(node, "Gather"):
                    uses, rows = tuple(node.outputs[0].uses()), turned(op, node.outputs[0], len(scaling))
                    replace_uses(uses, op.Mul(rows, main.initializer(f"{node.name}/factors", 1 / scaling)))
                    continue
                key = input_of(node, 0), scaling.tobytes()
                if key not in rotated or rotated[key].graph is not node.graph:
                    scaled = op.Mul(key[0], main.initializer(f"{node.name}/factors", 1 / scaling))
                    rotated[key] = turned(op, scaled, len(scaling))
                node.replace_input_with(0, rotated[key])
    main.graph.sort()


def _rotated(weight: Array, channel_axis: int | None, factors: Array) -> Array:
    block = _hadamard(len(factors))
    if channel_axis == 0:
        return np.asarray((weight * factors).reshape(-1, len(block)) @ block).reshape(weight.shape)
    pieces = (weight * factors[:, None]).reshape(-1, len(block), weight.shape[1])
    return np.asarray(block @ pieces).reshape(weight.shape)
