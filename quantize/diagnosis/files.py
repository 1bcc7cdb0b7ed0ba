"""Opens the two models in the forms that the diagnosis reads."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes import common

from quantize.diagnosis.unfusing import unfuse
from quantize.graph.files import LOWEST_OPSET, open_model
from quantize.graph.roles import Roles
from quantize.metrics.comparison import open_session
from rewrites.builder import Builder
from rewrites.editing import keep_outputs
from rewrites.enclosures import OpenEnclosuresPass
from rewrites.loading import ModelSource, load_model
from rewrites.passes.fold_constants import fold_constants
from rewrites.passes.nibbles import UnpackNibblesPass
from rewrites.passes.normalize import flatten
from rewrites.saving import save_model
from rewrites.values import constant_of, is_op, values_by_name


@dataclass
class FloatModel:
    """The float model, flattened as for quantizing, so that its nodes have the names that a plan uses."""

    model: ir.Model
    # This maps each output's name to the Identity that returns its scores.
    results: dict[str, ir.Node]
    # Its heads have the names of the original outputs.
    roles: Roles


def _spell_clamps_as_clips(graph: ir.Graph) -> None:
    """Rewrite Max and Min with a constant as Clip, since the other model may have a Relu or a Clip there."""
    for node in graph:
        bound = constant_of(node.inputs[1]) if is_op(node, "Max", "Min") and len(node.inputs) == 2 else None
        if bound is not None and bound.ndim == 0 and bound.dtype == np.float32:
            if is_op(node, "Min"):
                node.resize_inputs(3)
                node.replace_input_with(2, node.inputs[1])
                node.replace_input_with(1, None)
            node.op_type = "Clip"


def open_float(source: ModelSource) -> FloatModel:
    model = flatten(open_model(source), LOWEST_OPSET)
    fold_constants(model, keep_qdq=True)
    _spell_clamps_as_clips(model.graph)
    op = Builder(model.graph, "result")
    values, roles = values_by_name(model.graph), Roles.of(model.graph)
    outputs = {head.name: op.output("result", values[head.scores]) for head in roles.heads}
    keep_outputs(model.graph, list(outputs.values()))
    results = {name: node for name, value in outputs.items() if (node := value.producer())}
    return FloatModel(model, results, roles)


class QuantizedFile:
    """A quantized model. `graph` is an unfused copy for analysis, and sessions run the original."""

    def __init__(self, source: ModelSource) -> None:
        self._model = load_model(source)
        common.InlinePass()(self._model)
        OpenEnclosuresPass()(self._model)
        common.NameFixPass()(self._model)
        self._values = values_by_name(self._model.graph)
        readable = self._model.clone()
        common.RemoveInitializersFromInputsPass()(readable)
        UnpackNibblesPass()(readable)
        unfuse(readable.graph)
        _spell_clamps_as_clips(readable.graph)
        self.graph = readable.graph

    def has(self, value: ir.Value) -> bool:
        """Whether the file computes this tensor of `graph`."""
        return value.name in self._values

    def session(self, options: ort.SessionOptions, tensors: Iterable[str] = ()) -> ort.InferenceSession:
        """Open a session on the file, with these tensors as additional outputs."""
        outputs = self._model.graph.outputs
        count = len(outputs)
        outputs.extend(
            dict.fromkeys(v for name in tensors if not (v := self._values[name]).is_graph_output())
        )
        try:
            with tempfile.TemporaryDirectory(prefix="onnx-qat-") as folder:
                save_model(self._model, path := Path(folder, "quantized.onnx"))
                return open_session(path, options)
        finally:
            while len(outputs) > count:
                outputs.pop()
