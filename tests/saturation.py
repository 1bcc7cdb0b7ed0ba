"""Finds, on any processor, the kernels that could saturate on x86 without VNNI.

It reads onnxruntime's optimized graph, and shares no code with the product.
`end_to_end/test_saturation.py` holds it to an emulated processor.
"""

import numpy as np

from tests.support import initializers, optimized

# For each integer product, the places of its second operand and of that operand's zero point.
SECOND_OPERANDS = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (3, 5)),
    **dict.fromkeys(("MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul"), (1, 3)),
    "MatMulIntegerToFloat": (1, 5),
}
KEEPING_THE_MAXIMUM = ("Transpose", "Reshape", "Flatten", "MaxPool", "Pad", "Gather", "Squeeze", "Unsqueeze")


def saturating_kernels(model):
    """The names of the kernels in which a pair of uint8 x int8 products can exceed 16 bits."""
    proto = optimized(model)
    stored = initializers(proto)
    producers = {y: node for node in proto.graph.node for y in node.output}

    def largest_level(name):
        node = producers.get(name)
        if node is not None and node.op_type == "Clip" and node.input[-1] in stored and len(node.input) == 3:
            return min(int(stored[node.input[2]]), largest_level(node.input[0]))
        return largest_level(node.input[0]) if node and node.op_type in KEEPING_THE_MAXIMUM else 255

    def saturates(node):
        operand, zero_point = (
            stored.get(node.input[place]) if place < len(node.input) else None
            for place in SECOND_OPERANDS[node.op_type]
        )
        if next(each for each in (operand, zero_point, np.int8(0)) if each is not None).dtype != np.int8:
            return False
        groups = next((each.i for each in node.attribute if each.name == "group"), 1)
        if operand is not None and groups > 1 and operand.shape[:2] == (groups, 1):
            return False  # The depthwise kernel multiplies in 32 bits.
        peak = 128 if operand is None else np.abs(operand.astype(int)).max()
        return 2 * largest_level(node.input[0]) * peak > np.iinfo(np.int16).max

    return [node.name for node in proto.graph.node if node.op_type in SECOND_OPERANDS and saturates(node)]
