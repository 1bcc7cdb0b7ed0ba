"""What operators do to their input's values, as far as that decides where quantizers go."""

from collections.abc import Container, Iterable, Iterator

import onnx_ir as ir

from quantize.graph.quantizer import Quantizer, is_quantizer
from rewrites.layers import ARITHMETIC_OPS, NORMALIZATIONS, weights_of
from rewrites.topology import bodies_of, depths_in, downstream, only_reader, reads, upstream, value_flow
from rewrites.values import attribute, constant_of, input_of, is_float, is_op, optional_input

KNOWN_RANGES = {"Sigmoid": (0.0, 1.0), "Softmax": (0.0, 1.0), "Tanh": (-1.0, 1.0)}

MOVING_OPS = (
    *("DepthToSpace", "Expand", "Flatten", "Gather", "GlobalMaxPool", "Identity", "MaxPool", "Reshape"),
    *("Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
    # These two only move values in some of their forms.
    *("Pad", "Resize"),
)


def only_moves_values(node: ir.Node | None) -> bool:
    """Whether each output element is an element of the first input, or 0."""
    if node is None:
        return False
    if is_op(node, "Resize"):
        extrapolates = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        return attribute(node, "mode", "nearest") == "nearest" and not extrapolates
    if is_op(node, "Pad"):
        filler = optional_input(node, 2)
        if filler is None:
            return True
        constant = constant_of(filler)
        return constant is not None and not constant.any()
    return is_op(node, *MOVING_OPS)


def data_positions(node: ir.Node) -> list[int]:
    """The inputs that the node's integer kernel reads, each with its own scale and zero point."""
    if is_op(node, "Where"):
        return [1, 2]
    reads_all = is_op(node, *ARITHMETIC_OPS, "Concat", "Max", "Min", "PRelu", *NORMALIZATIONS)
    return [index for index, x in enumerate(node.inputs) if x is not None] if reads_all else [0]


def data_inputs(node: ir.Node) -> list[ir.Value]:
    return [input_of(node, index) for index in data_positions(node)]


def must_not_fuse(node: ir.Node) -> bool:
    """Whether the node is an AveragePool that onnxruntime's integer kernel refuses or computes differently."""
    counts_overhang = attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    return is_op(node, "AveragePool") and bool(counts_overhang or attribute(node, "dilations"))


def clamp_bounds(node: ir.Node | None) -> tuple[float, float] | None:
    """The bounds of a Relu, or of a Clip that has constant ones."""
    if node is None or not is_op(node, "Relu", "Clip"):
        return None
    bounds = [0.0 if node.op_type == "Relu" else float("-inf"), float("inf")]
    for position in (0, 1):
        if (given := optional_input(node, position + 1)) is not None:
            if (constant := constant_of(given)) is None:
                return None
            bounds[position] = float(constant.item())
    return (bounds[0], bounds[1]) if bounds[0] <= bounds[1] else None


def after_clamps(value: ir.Value) -> ir.Value:
    """The end of the chain of Relu and Clip nodes that alone read this value."""
    while (reader := only_reader(value)) is not None and clamp_bounds(reader):
        value = reader.outputs[0]
    return value


def origin_of(value: ir.Value) -> ir.Node | None:
    """The node that computed the numbers in this value, however they were moved since."""
    while (node := value.producer()) is not None and only_moves_values(node):
        value = input_of(node, 0)
    return node


def quantizer_behind(value: ir.Value) -> Quantizer | None:
    """The quantizer that rounded the value, if any. A Relu keeps values rounded, as 0 is always exact."""
    while (node := origin_of(value)) is not None and is_op(node, "Relu"):
        value = input_of(node, 0)
    return Quantizer(node) if node is not None and is_quantizer(node) else None


def neighbours_of(value: ir.Value) -> list[ir.Node]:
    """The nodes that write and read a value, also through clamps before it and moves after it."""
    nodes, pending = [], [value]
    while (writer := value.producer()) is not None:
        nodes.append(writer)
        if not clamp_bounds(writer):
            break
        value = input_of(writer, 0)
    for each in pending:
        nodes += each.consumers()
        pending += [
            y for node, index in each.uses() if index == 0 and only_moves_values(node) for y in node.outputs
        ]
    return nodes


def readers_of_weight(value: ir.Value) -> list[ir.Node]:
    """The nodes that read a weight, directly or through a Transpose."""
    direct = value.consumers()
    return [
        *direct,
        *(layer for node in direct if is_op(node, "Transpose") for layer in node.outputs[0].consumers()),
    ]


def known_range(value: ir.Value) -> tuple[float, float] | None:
    origin = origin_of(value)
    return KNOWN_RANGES[origin.op_type] if origin is not None and is_op(origin, *KNOWN_RANGES) else None


def interface_of(graph: ir.Graph) -> set[ir.Value]:
    """The model's inputs and outputs, and the tensors that are reshaped, normalized or logit forms of them."""

    def prepares_input(node: ir.Node) -> bool:
        with_constant = is_op(node, "Add", "Sub", "Mul", "Div") and any(
            v and v.is_initializer() for v in node.inputs
        )
        return with_constant or is_op(node, "Cast") or (only_moves_values(node) and not is_op(node, "Gather"))

    def presents_output(node: ir.Node) -> bool:
        return only_moves_values(node) or is_op(node, "Cast", "Concat", "LogSoftmax", *KNOWN_RANGES)

    inputs = downstream(value_flow(graph, prepares_input), graph.inputs)
    return inputs | upstream(value_flow(graph, presents_output), graph.outputs)


def adjusts_scores(node: ir.Node) -> bool:
    """Whether the node may stand between a product and its Softmax: a scale, a mask, a cap or a move."""
    return only_moves_values(node) or is_op(node, *ARITHMETIC_OPS, "Where", "Cast", "Tanh")


def softmax_scores(graph: ir.Graph) -> set[ir.Value]:
    """The input of each Softmax, and all that was adjusted to become it."""
    inputs = (input_of(node, 0) for node in graph if is_op(node, "Softmax"))
    return upstream(value_flow(graph, adjusts_scores), inputs)


def attention_products(graph: ir.Graph) -> set[ir.Node]:
    """The MatMul nodes that make a Softmax's scores or apply its weights."""
    scores, flow = softmax_scores(graph), value_flow(graph, adjusts_scores)
    weights = downstream(flow, (node.outputs[0] for node in graph if is_op(node, "Softmax")))
    products = (node for node in graph if is_op(node, "MatMul"))
    return {node for node in products if node.outputs[0] in scores or weights.intersection(node.inputs)}


def ends_of_residual_branches(graph: ir.Graph, excluded: Container[ir.Node]) -> Iterator[ir.Value]:
    """For each Add of two activations, the input from a Conv that nothing else reads; the deeper if both are."""
    depths = depths_in(graph)

    def comes_from_layer(x: ir.Value) -> bool:
        conv = x.producer()
        is_layer = (
            conv is not None and is_op(conv, "Conv") and conv not in excluded and bool(weights_of(conv))
        )
        return is_layer and only_reader(x) is not None

    for node in graph:
        inputs = data_inputs(node) if is_op(node, "Add") and node not in excluded else []
        candidates = list(filter(comes_from_layer, inputs))
        if candidates and not any(x.is_initializer() for x in inputs):
            yield max(candidates, key=depths.__getitem__)


def computed_from(graph: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    """The sources, and the values that depend on their elements rather than on their shapes alone."""
    found = set(sources)
    for node in graph.all_nodes():
        if not found.isdisjoint(reads(node)) and not is_op(node, "Shape", "Size"):
            found.update(node.outputs, *(body.inputs for body in bodies_of(node)))
    return found


def near_poles(graph: ir.Graph) -> set[ir.Value]:
    """The operands of roots, logarithms and divisions, with the sums and squares behind them."""

    def has_one_operand(node: ir.Node) -> bool:
        computed = {x for x in node.inputs if x is not None and constant_of(x) is None and is_float(x)}
        sums = is_op(node, "ReduceMean", "ReduceSum", "Abs", "Clip", "Max", *ARITHMETIC_OPS)
        return (sums or only_moves_values(node)) and len(computed) == 1

    operands = (node.inputs[-1] for node in graph if is_op(node, "Div", "Log", "Reciprocal", "Sqrt"))
    return upstream(value_flow(graph, has_one_operand), filter(None, operands))
