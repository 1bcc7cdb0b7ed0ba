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
from rewrites.editing import keep_outputs, prune, replace_value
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


def remove_rounding(op: Builder, keep: Container[Quantizer] = ()) -> None:
    """Let a stateless graph read its biases unrounded, and bypass all quantizers but those to `keep`."""
    for rounded in list(rounded_biases(op.graph)):
        replace_value(op, rounded.rounded, rounded.bias)
    for quantizer in list(quantizers_in(op.graph)):
        if quantizer not in keep:
            replace_value(op, quantizer.y, quantizer.x)


@collector_paused()
def float_model(model: ir.Model, original: bool, outputs: list[str] | None = None) -> ir.Model:
    """A copy without quantization. With `original`, it has the weights from before any training.

    It has the model's outputs, or else one for each tensor named in `outputs`, in that order.
    """
    copy = model.clone()
    graph = copy.graph
    op = Builder(graph, "float")
    if outputs is not None:
        state = set(graph.outputs).difference(model_outputs(graph))
        probes = [op.output("probe", value) for value in find_values(graph, outputs)]
        graph.outputs.clear()
        graph.outputs.extend((*probes, *state))
    leave_training(graph)
    remove_rounding(op)
    if original:
        for name, kept in Record.of(graph).originals.items():
            assign(graph.initializers[name], array_of(graph.initializers[kept]))
    keep_outputs(graph, list(graph.outputs))
    graph.sort()
    return copy
