"""Public functions that work on tensors by name."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from quantize.graph.files import LOWEST_OPSET, finished, open_model
from quantize.graph.quantizer import thread_state
from quantize.graph.record import Record, editing_record
from rewrites.autodiff import add_gradients
from rewrites.builder import Builder
from rewrites.editing import hand_over_output
from rewrites.inference import infer_shapes
from rewrites.loading import ModelSource
from rewrites.passes.opset import with_opset
from rewrites.values import find_values, name_of


def insert(model: ModelSource, tensor: str, quantizer: Callable[..., ir.Value], **keywords: Any) -> ir.Model:
    """A copy of the model in which all that read `tensor` read it quantized, a graph output included.

    `quantizer` is one of `quant_ops`, and gets the keywords. `is_training` may name a boolean tensor.
    """
    result = with_opset(open_model(model), LOWEST_OPSET)
    infer_shapes(finished(result))
    graph = result.graph
    (value,) = find_values(graph, [tensor])
    if isinstance(mode := keywords.get("is_training"), str | ir.Value):
        (keywords["is_training"],) = find_values(graph, [mode if isinstance(mode, str) else name_of(mode)])
    readers = tuple(value.uses())
    quantized = quantizer(value, **keywords)
    for reader, index in readers:
        reader.replace_input_with(index, quantized)
    if value.is_graph_output() and not value.is_graph_input():
        hand_over_output(Builder(graph), value, quantized)
    with editing_record(graph) as record:
        thread_state(graph, record)
    return finished(result)


def gradients(
    model: ModelSource, of: str | Sequence[str], wrt: str | Sequence[str], prefix: str = "grad"
) -> ir.Model:
    """A copy of the model that also computes a vector-Jacobian product.

    It gains an input `prefix/y` for each y in `of`, and an output `prefix/x` for each x in `wrt`. Apply it
    to its own result, with another prefix, for second order.
    """
    ys, xs = ([names] if isinstance(names, str) else names for names in (of, wrt))
    return add_gradients(open_model(model), ys, xs, prefix)


def collections(model: ModelSource) -> dict[str, list[str]]:
    """The names of the model's variables, by collection. "variables" lists all the state of a `Session`."""
    return Record.of(open_model(model).graph).collections
