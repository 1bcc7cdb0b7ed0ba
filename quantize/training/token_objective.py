"""The built-in losses for a language model: KL divergence on the logits, and cross-entropy on class indices.

One Scan takes the tokens one at a time, and gives each one's loss together with its gradient. So no softmax, and
no label in one-hot form, is ever held for a whole batch. A GPU takes all tokens at once instead, as a Scan would
start its kernels anew for each token, and WebGPU's runs on the host.
"""

import numpy as np
import onnx_ir as ir

from quantize.data import Batch, Samples
from quantize.data.next_tokens import IGNORED_LABEL
from quantize.graph.roles import Roles
from quantize.optim.objective import LossGraph
from quantize.runtime.backend import Backend
from quantize.training.options import TrainedLoss, TrainOptions
from quantize.training.teacher import Teacher
from rewrites.autodiff import mark_gradient_as_output
from rewrites.builder import Builder
from rewrites.errors import QuantizeError
from rewrites.layers import MASK_MAGNITUDE
from rewrites.values import Array, find_values, name_of

_LABEL_WEIGHT = 0.1


def _vector(dtype: ir.DataType, *shape: int | ir.SymbolicDim | None) -> ir.Value:
    return ir.val("", dtype, ir.Shape(shape))


class TokenObjective:
    def __init__(self, model: ir.Model, samples: Samples, options: TrainOptions, backend: Backend) -> None:
        self.kind: TrainedLoss = options.loss_for(samples.labelled)
        self.opset = model.opset_imports[""]
        self._roles = Roles.of(model.graph)
        self._head = self._roles.heads[0]
        # The logits of a few samples would fill any cache.
        self.teacher = Teacher(
            model, [self._head], backend, options.teacher, marks_padding=False, caches=False
        )
        self._is_on_gpu = backend.settings.device is not None
        self.check(samples)

    def check(self, samples: Samples) -> None:
        if self.kind == "distill":
            return
        batch = next(samples.batches([0], 1))
        if (
            batch.labels is None
            or samples.label_range is None
            or batch.labels.shape != self._real(batch).shape
        ):
            raise QuantizeError(
                f"the loss '{self.kind}' needs a class index for each token as labels; give those, or distill"
            )

    def _real(self, batch: Batch) -> Array:
        assert self._roles.tokens is not None
        ids, real = batch.inputs[self._roles.tokens.ids], self._roles.real_tokens(batch.inputs)
        counted = np.ones(ids.shape, bool) if real is None else real[:, -ids.shape[1] :].copy()
        counted[batch.count :] = False
        return counted

    def _counted(self, batch: Batch) -> Array:
        """Return the tokens over which the loss is a mean."""
        real = self._real(batch)
        return real & (batch.labels != IGNORED_LABEL) if self.kind == "cross-entropy" else real

    def weights(self, batch: Batch) -> Array:
        return np.array([np.count_nonzero(self._counted(batch))], np.float64)

    def targets(self, batch: Batch) -> list[Array]:
        counted = self._counted(batch).ravel()
        shares = (counted / max(np.count_nonzero(counted), 1)).astype(np.float32)
        targets = []
        if self.kind != "cross-entropy":
            (logits,) = self.teacher.outputs(batch)
            # An export may give logits only for the last token.
            is_whole = logits.shape[0] * logits.shape[1] == len(shares)
            own = shares if is_whole else np.full(len(logits), 1 / len(logits), np.float32)
            targets += [logits.reshape(-1, logits.shape[-1]), own]
        if self.kind != "distill" and batch.labels is not None:
            labels, weight = batch.labels.ravel(), np.float32(_LABEL_WEIGHT if targets else 1)
            targets += [np.maximum(labels, 0), shares * (labels != IGNORED_LABEL) * weight]
        return targets

    def add_loss(self, op: Builder) -> LossGraph:
        (logits,) = find_values(op.graph, [self._head.logits])
        logits = logits if logits.dtype == ir.DataType.FLOAT else op.Cast(logits, to=ir.DataType.FLOAT)
        rows = op.Flatten(logits, axis=2)
        return self._all_at_once(op, rows) if self._is_on_gpu else self._token_by_token(op, rows)

    def _all_at_once(self, op: Builder, rows: ir.Value) -> LossGraph:
        count = None if rows.shape is None else rows.shape[0]
        logs, inputs, sums = op.LogSoftmax(op.Max(rows, -MASK_MAGNITUDE)), [], []
        if self.kind != "cross-entropy":
            teacher = op.input("teacher", like=rows)
            shares = op.input("token_shares", like=_vector(ir.DataType.FLOAT, count))
            exact = op.LogSoftmax(op.Max(teacher, -MASK_MAGNITUDE))
            losses = op.reduce("ReduceSum", op.Mul(op.Exp(exact), op.Sub(exact, logs)), [1])
            inputs += [teacher, shares]
            sums.append(op.reduce("ReduceSum", op.Mul(losses, shares)))
        if self.kind != "distill":
            labels = op.input("labels", like=_vector(ir.DataType.INT64, count))
            shares = op.input("label_shares", like=_vector(ir.DataType.FLOAT, count))
            picked = op.Squeeze(op.GatherElements(logs, op.Unsqueeze(labels, [1]), axis=1), [1])
            inputs += [labels, shares]
            sums.append(op.Neg(op.reduce("ReduceSum", op.Mul(picked, shares))))
        return LossGraph([op.Sum(*sums)], list(map(name_of, inputs)))

    def _token_by_token(self, op: Builder, rows: ir.Value) -> LossGraph:
        body, inputs, parts = op.body("token"), [], []
        z = body.input("logits", like=_vector(ir.DataType.FLOAT, None))
        logs = body.LogSoftmax(body.Max(z, -MASK_MAGNITUDE))
        predicted = body.Exp(logs)

        def fed(name: str, dtype: ir.DataType, *shape: None) -> ir.Value:
            inputs.append(op.input(name, like=_vector(dtype, None, *shape)))
            return body.input(f"{name}/row", like=_vector(dtype, *shape))

        if self.kind != "cross-entropy":
            exact = body.LogSoftmax(body.Max(fed("teacher", ir.DataType.FLOAT, None), -MASK_MAGNITUDE))
            wanted = body.Exp(exact)
            loss = body.reduce("ReduceSum", body.Mul(wanted, body.Sub(exact, logs)))
            parts.append((loss, body.Sub(predicted, wanted), fed("token_shares", ir.DataType.FLOAT)))
        if self.kind != "distill":
            label = body.Unsqueeze(fed("labels", ir.DataType.INT64), [0])
            slope = body.ScatterElements(predicted, label, body.Sub(body.Gather(predicted, label), 1.0))
            loss = body.Neg(body.reduce("ReduceSum", body.Gather(logs, label)))
            parts.append((loss, slope, fed("label_shares", ir.DataType.FLOAT)))
        body.output("loss", body.Sum(*(body.Mul(loss, share) for loss, _, share in parts)))
        body.output("slope", body.Sum(*(body.Mul(slope, share) for _, slope, share in parts)))
        scan = op.node("Scan", rows, *inputs, outputs=2, body=body.graph, num_scan_inputs=1 + len(inputs))
        for output in scan.outputs:
            output.dtype = ir.DataType.FLOAT
        scan.outputs[0].shape = ir.Shape([None])
        mark_gradient_as_output(scan)
        return LossGraph([op.reduce("ReduceSum", scan.outputs[0])], list(map(name_of, inputs)))
