"""Which inputs of a node are learned, and how a layer's weight is laid out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from rewrites.values import Array, array_of, attribute, constant_tensor, input_of, is_op, optional_input

LINEAR_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
RECURRENT_OPS = ("LSTM", "GRU", "RNN")
# `weights_of` finds weights only in these operators.
WEIGHTED_OPS = (*LINEAR_OPS, *RECURRENT_OPS, "Einsum", "Gather")
NORMALIZATIONS = ("InstanceNormalization", "LayerNormalization", "RMSNormalization")
BIAS = 2
# A number at least this large is a mask value, and was not learned.
MASK_MAGNITUDE = 1e8

# A narrower table holds coordinates or coefficients rather than embeddings.
_NARROWEST_EMBEDDING = 8
ARITHMETIC_OPS = ("Add", "Div", "Mul", "Sub")
_RESHAPES = ("Expand", "Flatten", "Gather", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze")
_OTHER_PARAMETERS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), (BIAS,)),
    **dict.fromkeys(RECURRENT_OPS, (3,)),
    **dict.fromkeys(("BatchNormalization", "GroupNormalization", "InstanceNormalization"), (1, 2)),
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1,),
    "PRelu": (1,),
}


@dataclass(frozen=True)
class Weight:
    """One layer's use of a weight."""

    # The stored tensor, and the node that reads it: the layer, or a Transpose before the layer.
    value: ir.Value
    reader: ir.Node
    reader_input: int
    # The layer's input that it becomes, and the stored tensor's axis of output channels, if it has one.
    layer_input: int
    axis: int | None


def weights_of(node: ir.Node) -> list[Weight]:
    if is_op(node, "Conv", "ConvTranspose"):
        candidates = [1]
    elif is_op(node, "Gemm", "MatMul"):
        candidates = [0, 1]
    elif is_op(node, *RECURRENT_OPS):
        candidates = [1, 2]
    elif is_op(node, "Einsum") and len(node.inputs) > 1:
        candidates = list(range(len(node.inputs)))
    else:
        candidates = [0] if _is_embedding(node) else []
    return [weight for index in candidates if (weight := _weight_at(node, index)) is not None]


def stored_behind(layer: ir.Node) -> list[Weight]:
    """The stored tensors from which a layer's weight is computed in each run, as in a modulated convolution."""
    found, pending = [], [input_of(layer, 1)] if is_op(layer, *LINEAR_OPS) and not weights_of(layer) else []
    for value in pending:
        node = value.producer()
        if node is None or not is_op(node, *ARITHMETIC_OPS, *_RESHAPES):
            continue
        for index, x in enumerate(node.inputs if is_op(node, *ARITHMETIC_OPS) else node.inputs[:1]):
            if x is not None and _is_matrix(x) and is_learned(x):
                # A stored table may also scale a whole activation, as positions do the keys of an attention.
                others = (each for each in node.inputs if each is not x and is_op(node, *ARITHMETIC_OPS))
                if is_op(layer, "Conv", "ConvTranspose") or all(map(_is_vector, others)):
                    axis = next(axis for axis, size in enumerate(array_of(x).shape) if size > 1)
                    found.append(Weight(x, node, index, 1, axis))
            elif x is not None and x not in pending:
                pending.append(x)
    return found


def _is_matrix(value: ir.Value) -> bool:
    return value.shape is not None and sum(size != 1 for size in value.shape) > 1


def _is_vector(value: ir.Value | None) -> bool:
    return value is not None and value.shape is not None and sum(size != 1 for size in value.shape[-2:]) < 2


def _is_embedding(node: ir.Node) -> bool:
    if not is_op(node, "Gather") or attribute(node, "axis", 0) != 0:
        return False
    table = constant_tensor(node.inputs[0])
    return table is not None and table.shape.rank() == 2 and table.shape.numpy()[1] >= _NARROWEST_EMBEDDING


def is_parameter(value: ir.Value | None) -> bool:
    tensor = constant_tensor(value) if value is not None and value.is_initializer() else None
    return tensor is not None and tensor.dtype == ir.DataType.FLOAT and tensor.size > 0


def is_learned(value: ir.Value | None) -> bool:
    """Whether the value is a float parameter, such as a bias or a scale, that holds no mask value."""
    return value is not None and is_parameter(value) and bool(np.abs(array_of(value)).max() < MASK_MAGNITUDE)


def _weight_at(node: ir.Node, index: int) -> Weight | None:
    value = input_of(node, index)
    if is_parameter(value):
        return Weight(value, node, index, index, _channel_axis(node, index, len(value.shape or ())))
    transpose = value.producer()
    if transpose is None or not is_op(transpose, "Transpose") or not is_parameter(transpose.inputs[0]):
        return None
    stored = input_of(transpose, 0)
    rank = len(stored.shape or ())
    axis, order = _channel_axis(node, index, rank), attribute(transpose, "perm", range(rank)[::-1])
    return Weight(stored, transpose, 0, index, None if axis is None else order[axis])


def _channel_axis(node: ir.Node, index: int, rank: int) -> int | None:
    match node.op_type:
        case "Conv" | "Gather":
            return 0
        case "ConvTranspose" | "LSTM" | "GRU" | "RNN":
            return 1
        case "Gemm" if index == 1:
            return 0 if attribute(node, "transB") else 1
        case "MatMul" if index == 1 and rank == 2:
            return 1
    return None


@dataclass(frozen=True)
class MatrixLayout:
    """A layer's weight as matrices: [groups, outputs of a group, inputs of a group, positions in the kernel]."""

    weight_shape: tuple[int, ...]
    # The weight reshaped to those four axes, in the order in which it stores them.
    grouped: tuple[int, int, int, int]
    # Which of the four holds the outputs: 1 or 2.
    output_axis: int

    @classmethod
    def of(cls, node: ir.Node, weight_shape: Sequence[int]) -> Self:
        """The layout for a convolution, for a Gemm or MatMul whose second input is a matrix, or for a table."""
        groups, (rows, columns, *kernel) = attribute(node, "group", 1), weight_shape
        grouped = groups, rows // groups, columns, math.prod(kernel)
        return cls(tuple(weight_shape), grouped, 1 if _channel_axis(node, 1, 2) == 0 else 2)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        groups, rows, columns, taps = self.grouped
        return self.grouped if self.output_axis == 1 else (groups, columns, rows, taps)

    @property
    def output_channels(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def input_channels(self) -> int:
        return self.shape[0] * self.shape[2]

    @property
    def per_output(self) -> tuple[int, ...]:
        """The shape in which a vector over the output channels broadcasts against `grouped`."""
        return tuple(size if axis in (0, self.output_axis) else 1 for axis, size in enumerate(self.grouped))

    def as_matrices(self, weight: Array) -> Array:
        """The weight in the form of `shape`. The result is a view if the array is contiguous."""
        return weight.reshape(self.grouped).swapaxes(1, self.output_axis)

    def as_weight(self, matrices: Array) -> Array:
        """The reverse of `as_matrices`."""
        grouped = matrices.reshape(self.shape).swapaxes(1, self.output_axis)
        return np.ascontiguousarray(grouped.reshape(self.weight_shape), np.float32)


def is_depthwise(node: ir.Node, weight_shape: Sequence[int]) -> bool:
    """Whether each channel of a Conv's output is made from just the same channel of its input."""
    groups = attribute(node, "group", 1)
    return is_op(node, "Conv") and groups > 1 and tuple(weight_shape[:2]) == (groups, 1)


def parameters_of(graph: ir.Graph) -> list[ir.Value]:
    """The initializers that a model has learned, which excludes epsilons, exponents and masks."""
    uses: dict[ir.Value, set[tuple[ir.Node, int]]] = {}
    for node in graph.all_nodes():
        for weight in weights_of(node) or stored_behind(node):
            uses.setdefault(weight.value, set()).add((weight.reader, weight.reader_input))
        for index in _OTHER_PARAMETERS.get(node.op_type, ()) if node.domain == "" else ():
            if is_learned(optional_input(node, index)):
                uses.setdefault(input_of(node, index), set()).add((node, index))
        if (index_of_bias := added_bias(node)) is not None:
            uses.setdefault(input_of(node, index_of_bias), set()).add((node, index_of_bias))
    # A tensor that also serves another purpose must keep its value.
    return [value for value, known in uses.items() if all(tuple(use) in known for use in value.uses())]


def added_bias(node: ir.Node) -> int | None:
    """For an Add of a vector to a layer's output, the vector's position among the inputs."""
    if not is_op(node, "Add"):
        return None
    for index in (1, 0):
        layer, vector = input_of(node, 1 - index).producer(), input_of(node, index)
        if layer is not None and is_op(layer, *LINEAR_OPS) and weights_of(layer) and is_learned(vector):
            return index if sum(size != 1 for size in vector.shape or ()) <= 1 else None
    return None
