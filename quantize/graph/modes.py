"""One training graph holds three models: the training model, the eval model and the float model.

What only training needs sits in the first branch of marked Where nodes, so the other two models are made
by removing nodes.
"""

from collections.abc import Callable, Container, Iterable

import numpy as np
import onnx_ir as ir

from quantize.graph.bias import rounded_biases
from quantize.graph.quantizer import Quantizer, quantizers_in, thread_state, unthread_state
from quantize.graph.record import GLOBAL_VARIABLES, Record, editing_record, model_outputs
from rewrites.builder import Builder
from rewrites.collector import collector_paused
from rewrites.copying import copy_behind, followed
from rewrites.editing import prune, replace_value
from rewrites.values import array_of, assign, find_values, input_of, name_of

STEP_VARIABLE = "fake_quantization_step"
_MARK = "onnx_qat.training_only"


def in_training_only(op: Builder, condition: ir.Value, special: ir.Value, usual: ir.Value) -> ir.Value:
    """Select `special` while the condition holds in training, and `usual` otherwise."""
    node = op.node("Where", condition, special, usual)
    node.metadata_props[_MARK] = "1"
    return node.outputs[0]


def has_training_only_parts(graph: ir.Graph) -> bool:
    return any(_MARK in node.metadata_props for node in graph)


def add_update(op: Builder, record: Record, variable: ir.Value, following: ir.Value) -> None:
    record.add_to(GLOBAL_VARIABLES, name_of(variable))
    record.updates[name_of(variable)] = name_of(op.output(f"{variable.name}/next", following))


def before_step(op: Builder, record: Record, step: int) -> ir.Value:
    """Whether this run comes before that step. The first run is step 1."""
    if STEP_VARIABLE not in record.updates:
        counter = op.initializer(STEP_VARIABLE, np.int64(0))
        add_update(op, record, counter, op.Add(counter, 1))
    return op.Less(op.graph.initializers[STEP_VARIABLE], int(step) - 1)


def leave_training(graph: ir.Graph, still_observes: Callable[[Quantizer], bool] = lambda _: False) -> None:
    """Make the graph stateless, in place. Ranges are frozen, except where `still_observes` is true."""
    op = Builder(graph)
    with editing_record(graph) as record:
        outputs = model_outputs(graph)
        unthread_state(graph, record)
        record.updates.clear()
        graph.outputs.clear()
        graph.outputs.extend(outputs)
        for node in list(graph):
            if _MARK in node.metadata_props:
                choice, usual = node.outputs[0], input_of(node, 2)
                if not choice.is_graph_output():
                    choice.name, usual.name = usual.name, choice.name
                replace_value(op, choice, usual)
        for quantizer in quantizers_in(graph):
            if not still_observes(quantizer):
                quantizer.freeze()
        prune(graph, keep=record.originals.values())
    graph.sort()


def freeze_ranges(graph: ir.Graph, quantizers: Iterable[Quantizer]) -> None:
    """Let these quantizers stop observing. The others go on."""
    with editing_record(graph) as record:
        unthread_state(graph, record)
        for quantizer in quantizers:
            quantizer.freeze()
        thread_state(graph, record)
        prune(graph, keep=record.originals.values())


def rounding_bypasses(graph: ir.Graph, keep: Container[Quantizer] = ()) -> dict[ir.Value, ir.Value]:
    """Map each rounded bias, and the result of each quantizer but those to `keep`, to what was rounded."""
    bypasses = {each.rounded: each.bias for each in rounded_biases(graph)}
    return bypasses | {each.y: each.x for each in quantizers_in(graph) if each not in keep}


def remove_rounding(op: Builder) -> None:
    """Let a stateless graph read its biases unrounded, and bypass all its quantizers."""
    bypasses = rounding_bypasses(op.graph)
    for rounded in bypasses:
        replace_value(op, rounded, followed(rounded, bypasses))


@collector_paused()
def float_model(model: ir.Model, original: bool, outputs: list[str] | None = None) -> ir.Model:
    """A copy without quantization. With `original`, it has the weights from before any training.

    It has the model's outputs, or else one for each tensor named in `outputs`, in that order.
    """
    graph, record = model.graph, Record.of(model.graph)
    bypasses = rounding_bypasses(graph)
    bypasses |= {node.outputs[0]: input_of(node, 2) for node in graph if _MARK in node.metadata_props}
    if outputs is None:
        copy = copy_behind(model, model_outputs(graph), bypasses)
    else:
        copy = copy_behind(model, [followed(x, bypasses) for x in find_values(graph, outputs)], bypasses)
        op, values = Builder(copy.graph, "float"), list(copy.graph.outputs)
        copy.graph.outputs.clear()
        for value in values:
            op.output("probe", value)
    for name, kept in record.originals.items() if original else ():
        if name in copy.graph.initializers:
            assign(copy.graph.initializers[name], array_of(graph.initializers[kept]))
    record.updates.clear()
    record.forget_missing(copy.graph)
    record.store(copy.graph)
    return copy
