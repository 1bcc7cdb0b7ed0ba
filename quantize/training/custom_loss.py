"""A loss that the user gave as an ONNX graph. The names of its inputs say what they are fed."""

import numpy as np
import onnx
import onnx_ir as ir

from quantize.data import Batch, Samples
from quantize.data.signature import LABELS
from quantize.graph.files import open_model
from quantize.graph.roles import Roles
from quantize.optim.objective import LossGraph
from quantize.runtime.backend import Backend
from quantize.training.distillation import mean_of
from quantize.training.options import TrainedLoss, TrainOptions
from quantize.training.teacher import Teacher
from rewrites.autodiff import prepare_for_gradients
from rewrites.autodiff.replay import replay
from rewrites.builder import Builder
from rewrites.editing import prune
from rewrites.errors import QuantizeError, one_line, suggest
from rewrites.passes.opset import with_opset
from rewrites.values import Array, find_values, is_float, name_of, required_inputs

_TEACHER = "teacher/"


class CustomObjective:
    kind: TrainedLoss = "custom"

    def __init__(self, model: ir.Model, samples: Samples, options: TrainOptions, backend: Backend) -> None:
        assert options.loss_graph is not None
        loss = with_opset(open_model(options.loss_graph), model.opset_imports[""])
        self._loss = prepare_for_gradients(loss)
        self.opset = self._loss.opset_imports[""]
        graph, heads = self._loss.graph, Roles.of(model.graph).heads
        if len(graph.outputs) != 1 or not is_float(graph.outputs[0]):
            raise QuantizeError("the loss graph must have one output, a float; remove any others")
        self._inputs = {name_of(value): value for value in required_inputs(graph)}
        self._tensors = {name_of(value): name_of(value) for value in model.graph.inputs}
        self._tensors |= {head.name: head.scores for head in heads}
        self._teacher_heads = [head for head in heads if _TEACHER + head.name in self._inputs]
        self._reads_labels = LABELS in self._inputs and LABELS not in self._tensors
        self.check(samples)
        known = [*(head.name for head in heads), *(_TEACHER + head.name for head in heads), LABELS]
        for name in self._inputs:
            if name not in known and name not in self._tensors:
                raise QuantizeError(f"nothing feeds the loss graph's input '{name}'; {suggest(name, known)}")
        if not any(head.name in self._inputs for head in heads):
            raise QuantizeError(f"the loss graph reads no output of the model; give it an input '{known[0]}'")
        if options.teacher is not None and not self._teacher_heads:
            raise QuantizeError(
                f"the loss graph never reads the teacher; give it an input '{_TEACHER}{known[0]}'"
            )
        self.teacher = None
        if self._teacher_heads:
            self.teacher = Teacher(model, self._teacher_heads, backend, options.teacher, marks_padding=False)
        self._fed = [_TEACHER + head.name for head in self._teacher_heads]
        if self._reads_labels:
            self._fed.append(LABELS)

    def check(self, samples: Samples) -> None:
        if self._reads_labels and not samples.labelled:
            raise QuantizeError("the loss graph reads labels; add the key 'labels' to the data")

    def targets(self, batch: Batch) -> list[Array]:
        arrays = [] if self.teacher is None else list(self.teacher.outputs(batch))
        if self._reads_labels:
            assert batch.labels is not None
            arrays.append(batch.labels)
        return list(map(self._as_declared, self._fed, arrays))

    def _as_declared(self, name: str, array: Array) -> Array:
        dtype, shape = self._inputs[name].dtype, self._inputs[name].shape
        # The data holds one label per sample as a vector, even if the labels came as a column.
        if name == LABELS and array.ndim == 1 and shape is not None and len(shape) == 2:
            array = array[:, None]
        return array if dtype is None else array.astype(dtype.numpy(), copy=False)

    def weights(self, batch: Batch) -> Array:
        return np.array([batch.count], np.float64)

    def add_loss(self, op: Builder) -> LossGraph:
        loss = with_opset(self._loss.clone(), op.opset).graph
        for value in [value for value in loss.inputs if value.is_initializer()]:
            loss.inputs.remove(value)
        prune(loss)
        # Only the ranks are kept, since the declared sizes are those of the batch that the loss was exported with.
        for value in (*loss.inputs, *(value for node in loss.all_nodes() for value in node.outputs)):
            value.shape = None if value.shape is None else ir.Shape([None] * len(value.shape))
        declared = {name_of(value): value for value in loss.inputs}
        fed = {name: op.input(name, like=declared[name]) for name in self._fed}
        arguments = [
            fed.get(name) or op.cast(find_values(op.graph, [self._tensors[name]])[0], like=value)
            for name, value in declared.items()
        ]
        for domain, version in self._loss.opset_imports.items():
            op.graph.opset_imports.setdefault(domain, version)
        try:
            (result,) = replay(op, loss, arguments)
        except onnx.shape_inference.InferenceError as error:
            raise QuantizeError(
                f"the loss graph does not fit the model ({one_line(error)}); check the shapes of its inputs"
            ) from error
        return LossGraph(
            [mean_of(op, op.Cast(result, to=ir.DataType.FLOAT))], list(map(name_of, fed.values()))
        )
