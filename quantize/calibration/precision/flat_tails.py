"""Finds where the function that reads an activation is flat, so that no range need reach further.

The function is run rather than recognized, which covers HardSwish, SiLU, Gelu and Sigmoid in any spelling.
"""

import numpy as np
import onnx_ir as ir

from quantize.graph.quantizer import Quantizer, is_quantizer
from quantize.runtime.backend import Backend
from rewrites.builder import Builder
from rewrites.values import Array, constant_of, is_op

_ELEMENTWISE_OPS = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Clip", "Relu", "Max", "Min", "Erf", "Tanh", "Softplus"),
    *("Elu", "Gelu", "HardSigmoid", "HardSwish", "Mish", "Sigmoid", "Swish"),
)
_MOST_NODES = 24
_POINTS = np.array([-1000, *np.linspace(-16, 16, 513), 1000], np.float32)
# This is about the error of an 8-bit grid from 0 to 1.
_FLAT = 0.003


def flat_tails(model: ir.Model, x: ir.Value, backend: Backend) -> tuple[float, float]:
    """Return the bounds to which x can be clipped without changing what its readers compute."""
    results = _evaluate(model, x, backend)
    if results is None:
        return -np.inf, np.inf
    is_low, is_high = (np.abs(results - results[:, [end]]).max(axis=0) <= _FLAT for end in (0, -1))
    # The index of the first point from either end at which some result has changed.
    first, last = int(np.argmin(is_low)), len(_POINTS) - 1 - int(np.argmin(is_high[::-1]))
    low = float(_POINTS[first - 1]) if first > 1 else -np.inf
    high = float(_POINTS[last + 1]) if last < len(_POINTS) - 2 else np.inf
    return (low, high) if low < high else (-np.inf, np.inf)


def _evaluate(model: ir.Model, x: ir.Value, backend: Backend) -> Array | None:
    """Return a row for each value that leaves the elementwise nodes after x. None if x itself does."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": model.opset_imports[""]}, name="tails")
    op = Builder(graph)
    copies = {x: op.input("x", like=ir.val("", ir.DataType.FLOAT, _POINTS.shape))}
    pending, taken = list(x.consumers()), set[ir.Node]()
    for node in pending:
        if node not in taken and len(taken) < _MOST_NODES and (copy := _copy(op, node, copies)) is not None:
            taken.add(node)
            copies[node.outputs[0]] = copy
            pending += node.outputs[0].consumers()
    leaving = [
        value for value in copies if value.is_graph_output() or not taken.issuperset(value.consumers())
    ]
    if x in leaving or not leaving:
        return None
    for value in leaving:
        op.output("y", copies[value])
    return np.stack(list(backend.open(ir.Model(graph, ir_version=10)).run({"x": _POINTS}).values()))


def _copy(op: Builder, node: ir.Node, copies: dict[ir.Value, ir.Value]) -> ir.Value | None:
    """Repeat the node on the copies, if all it reads are those and scalars."""
    if is_quantizer(node):
        return copies.get(Quantizer(node).x)
    if not is_op(node, *_ELEMENTWISE_OPS):
        return None
    operands: list[ir.Value | Array | None] = []
    for value in node.inputs:
        if value is None or value in copies:
            operands.append(value and copies[value])
        elif (constant := constant_of(value)) is not None and constant.size == 1:
            operands.append(constant.reshape(()))
        else:
            return None
    attributes = {name: each.value for name, each in node.attributes.items()}
    return op.node(node.op_type, *operands, **attributes).outputs[0]
