"""Spell a file's integer operators as QuantizeLinear, a float operator and DequantizeLinear.

The result is only analysed, never run. Its tensors keep their names, so they can be fetched from the file.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantize.diagnosis.row_scales import mark_row_scales
from quantize.diagnosis.stored_tensors import floats_of, sources_of, stored_of
from quantize.graph.qdq import is_qdq_op
from quantize.planning.importing.scaled_weights import spell_as_dequantize
from rewrites.editing import prune
from rewrites.topology import only_reader
from rewrites.values import Array, array_of, assign, attribute, input_of, is_op, optional_input

# A form holds the input index of each operand's (tensor, scale, zero point), of the result's scale and of the bias.
_Form = tuple[Sequence[int], int, int | None]
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid", "Softmax")
_FORMS: dict[str, _Form] = {
    **dict.fromkeys(("QLinearConv", "QLinearConvTranspose"), ((0, 3), 6, 8)),
    **dict.fromkeys(("QLinearMatMul", "QLinearAdd", "QLinearMul"), ((0, 3), 6, None)),
    **{f"QLinear{op_type}": ((0,), 3, None) for op_type in _UNARY},
    "QGemm": ((0, 3), 7, 6),
}


def unfuse(graph: ir.Graph) -> None:
    spell_as_dequantize(graph)
    mark_row_scales(graph)
    for node in list(graph):
        writer = _Writer(graph, node)
        if is_qdq_op(node, "QuantizeLinear", "DequantizeLinear"):
            node.domain = ""
        elif node.op_type in _FORMS:
            writer.static(_FORMS[node.op_type])
        elif node.op_type == "QLinearConcat":
            writer.static((range(2, len(node.inputs), 3), 0, None))
        elif is_op(node, "MatMulInteger", "ConvInteger"):
            writer.dynamic()
        elif node.op_type == "DynamicQuantizeMatMul":
            writer.fused_dynamic()
        elif node.op_type == "MatMulIntegerToFloat":
            writer.to_float()
        elif node.op_type == "MatMulNBits":
            writer.blocked()
    # Only now is every reader of a table's rows a DequantizeLinear.
    for node in list(graph):
        if is_op(node, "Gather") and sources_of(node.inputs[0]):
            _Writer(graph, node).lookup()
        elif is_op(node, "Conv") and sources_of(node.inputs[1]):
            _drop_padded_channels(node)
    prune(graph)
    graph.sort()


def _drop_padded_channels(conv: ir.Node) -> None:
    """Undo the zero-weight input channels that an export may add for a faster kernel."""
    dequantize = input_of(conv, 0).producer()
    pad = input_of(dequantize, 0).producer() if dequantize and is_op(dequantize, "DequantizeLinear") else None
    pads = floats_of(optional_input(pad, 1)) if pad and is_op(pad, "Pad") else None
    if (
        dequantize is None
        or pad is None
        or pads is None
        or np.flatnonzero(pads).tolist() != [len(pads) // 2 + 1]
    ):
        return
    weight, source = stored_of(input_of(conv, 1)).values(), sources_of(conv.inputs[1])[-1]
    kept = weight.shape[1] - int(pads.sum())
    if source.is_initializer() and array_of(source).shape == weight.shape and not weight[:, kept:].any():
        assign(source, array_of(source)[:, :kept])
        dequantize.replace_input_with(0, pad.inputs[0])


class _Writer:
    """Rewrites one node, or leaves it if it is not in the form that quantizers write."""

    def __init__(self, graph: ir.Graph, node: ir.Node) -> None:
        self._graph, self._node = graph, node

    def _add(self, op_type: str, *inputs: ir.Value | None, **attributes: int) -> ir.Value:
        node = ir.node(op_type, inputs, attributes)
        self._graph.append(node)
        return node.outputs[0]

    def _float(self, op_type: str, *inputs: ir.Value | None) -> ir.Value:
        """Add the float operator, under the name of the integer one that it replaces."""
        node = ir.Node("", op_type, inputs, self._node.attributes.values(), name=self._node.name)
        self._graph.append(node)
        return node.outputs[0]

    def _constant(self, array: Array) -> ir.Value:
        value = ir.Value(name="constant")
        assign(value, array)
        return value

    def _given(self, start: int, count: int) -> list[ir.Value | None]:
        return [optional_input(self._node, index) for index in range(start, start + count)]

    def _weight_axis(self) -> int:
        first = self._node.op_type in ("QLinearConv", "ConvInteger") or attribute(self._node, "transB")
        return 0 if first else 1

    def _finish(self, old: ir.Value, new: ir.Value) -> None:
        new.name = old.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def static(self, form: _Form) -> None:
        starts, result, bias_at = form
        operands = [
            self._add("DequantizeLinear", *self._given(i, 3), axis=self._weight_axis()) for i in starts
        ]
        if bias_at is not None and (bias := optional_input(self._node, bias_at)) is not None:
            of_input, of_weight = (floats_of(self._node.inputs[start + 1]) for start in starts)
            if of_input is None or of_weight is None:
                return
            scale = self._constant(of_input * of_weight * np.float32(attribute(self._node, "alpha", 1)))
            operands.append(self._add("DequantizeLinear", bias, scale, axis=-1))
        y = self._float(self._node.op_type.removeprefix("QLinear").removeprefix("Q"), *operands)
        scale_and_zero = self._given(result, 2)
        self._finish(
            self._node.outputs[0], self._add("QuantizeLinear", y, *scale_and_zero) if scale_and_zero[0] else y
        )

    def dynamic(self) -> None:
        """Unfuse MatMulInteger or ConvInteger, whose sums are cast to float and multiplied by both scales."""
        x, weight, _, zero = self._given(0, 4)
        cast = only_reader(self._node.outputs[0])
        scaling = None if cast is None else only_reader(cast.outputs[0])
        if cast is None or scaling is None or not is_op(scaling, "Mul"):
            return
        product = next(each for each in scaling.inputs if each and each is not cast.outputs[0]).producer()
        scale = next(filter(sources_of, product.inputs), None) if product and is_op(product, "Mul") else None
        if scale is not None and sources_of(weight):
            weight = self._add("DequantizeLinear", weight, scale, zero, axis=self._weight_axis())
            self._finish(
                scaling.outputs[0], self._float(self._node.op_type.removesuffix("Integer"), x, weight)
            )

    def fused_dynamic(self) -> None:
        x = self._add("DynamicQuantizeLinear", self._node.inputs[0])
        self._product(x, self._add("DequantizeLinear", *self._given(1, 3), axis=1), bias_at=4)

    def to_float(self) -> None:
        """Unfuse MatMulIntegerToFloat. The input's scale may be dynamic, as only its quantizing node is analysed."""
        x, weight = (self._add("DequantizeLinear", *self._given(side, 5)[::2], axis=1) for side in (0, 1))
        self._product(x, weight, bias_at=6)

    def blocked(self) -> None:
        """Unfuse MatMulNBits, which packs each weight column in blocks, with the first number in the lowest bits."""
        rows, columns, block, bits = (
            attribute(self._node, key, 4) for key in ("K", "N", "block_size", "bits")
        )
        x, packed, scales, zeros, order = self._given(0, 5)
        if (
            packed is None
            or order is not None
            or not all(map(sources_of, filter(None, (packed, scales, zeros))))
        ):
            return

        def unpacked(value: ir.Value, count: int) -> ir.Value:
            numbers = stored_of(value).levels.reshape(columns, -1)
            if numbers.dtype == np.uint8:
                shifts = np.arange(0, 8, bits, dtype=np.uint8)
                numbers = (numbers[..., None] >> shifts & (1 << bits) - 1).reshape(columns, -1)
            return self._constant(numbers[:, :count].T)

        blocks = -(-rows // block)
        zero = unpacked(zeros, blocks) if zeros else self._constant(np.array(1 << bits - 1))
        operands = unpacked(packed, rows), unpacked(input_of(self._node, 2), blocks), zero
        self._product(x, self._add("DequantizeLinear", *operands, axis=0, block_size=block), bias_at=5)

    def _product(self, x: ir.Value | None, weight: ir.Value, bias_at: int) -> None:
        y, bias = self._float("MatMul", x, weight), optional_input(self._node, bias_at)
        self._finish(self._node.outputs[0], y if bias is None else self._add("Add", y, bias))

    def lookup(self) -> None:
        """Move the dequantization of looked-up rows, which may have a scale each, in front of the Gather."""
        table, indices = self._given(0, 2)
        readers = [node for node in self._node.outputs[0].consumers() if is_op(node, "DequantizeLinear")]
        if not readers or (scale := floats_of(readers[0].inputs[1])) is None or scale.size > 1:
            return
        results = [node.outputs[0] for node in readers]
        if (scaling := only_reader(results[0])) is not None and is_op(scaling, "Mul"):
            gather = input_of(scaling, 1).producer()
            if gather and is_op(gather, "Gather") and gather.inputs[1] is indices:
                by_row = floats_of(gather.inputs[0])
                if by_row is not None and by_row.size == len(by_row):
                    scale, results = scale * by_row.ravel(), [scaling.outputs[0]]
        parameters = self._constant(scale), optional_input(readers[0], 2)
        rows = self._float("Gather", self._add("DequantizeLinear", table, *parameters, axis=0), indices)
        for result in results:
            self._finish(result, rows)
