"""Rejects settings and data that training could not use, before the slow calibration starts."""

import logging

import onnx_ir as ir

from quantize.data import Batch, Samples
from quantize.graph.labels import LabelLayout
from quantize.graph.modes import float_model
from quantize.graph.roles import Roles
from quantize.optim.validation import Validator
from quantize.runtime.backend import Backend
from quantize.training.contradiction import contradiction
from quantize.training.custom_loss import CustomObjective
from quantize.training.freezing import frozen_variables, require_free_variables
from quantize.training.options import TrainOptions
from quantize.training.other_teacher import REMEDY
from quantize.training.teacher import Teacher
from rewrites.errors import QuantizeError
from rewrites.program import RunError

logger = logging.getLogger("onnx_qat")


def check_labels(model: ir.Model, samples: Samples, label_output: str | None, backend: Backend) -> None:
    head = Roles.of(model.graph).labelled_head(label_output)
    if head is not None and samples.labelled:
        batch = next(samples.batches([0], 1))
        probe = backend.open(float_model(model, original=False, outputs=[head.scores]))
        (scores,) = probe.run(batch.inputs).values()
        assert batch.labels is not None
        LabelLayout.of(head, scores, batch.labels, samples.label_range)


def check_training(
    model: ir.Model, data: tuple[Samples, Samples | None], options: TrainOptions, backend: Backend
) -> None:
    samples, validation = data
    Roles.of(model.graph).labelled_head(options.label_output)
    frozen = frozen_variables(model, options.freeze)
    if options.steps:
        require_free_variables(model, frozen)
    if options.teacher is not None:
        _check_teacher(model, _some_of(samples), options, backend)
    for each in (samples,) if validation is None else (samples, validation):
        if options.loss_graph is not None:
            _check_loss_graph(model, each, options, backend)
        elif options.loss is None and samples.guessed_key is not None:
            # Training says itself that it leaves them out.
            if not options.steps and (cause := contradiction(model, each, options.label_output, backend)):
                logger.warning("the key '%s' is not used as labels: %s", samples.guessed_key, cause)
        elif (loss := options.loss_for(samples.labelled)) != "distill":
            if not each.labelled:
                raise QuantizeError(
                    f"the loss '{loss}' needs labels in the validation data; add them, or distill"
                )
            # Folders may be there only to keep order. If they do not fit, the default loss leaves them out.
            if options.loss is not None or not each.class_folders:
                check_labels(model, each, options.label_output, backend)


def _some_of(samples: Samples) -> Batch:
    """Return a batch of three samples, which exposes a batch size that is wrongly fixed."""
    return next(samples.batches([0, 0, 0], 3))


def _check_teacher(model: ir.Model, batch: Batch, options: TrainOptions, backend: Backend) -> None:
    if not (heads := Roles.of(model.graph).heads):
        return
    own = Teacher(model, heads, backend).outputs(batch)
    try:
        teacher_outputs = Teacher(model, heads, backend, options.teacher).outputs(batch)
    except RunError as error:
        raise QuantizeError(f"the teacher fails on the data ({error}); {REMEDY}") from error
    for head, ours, theirs in zip(heads, own, teacher_outputs, strict=True):
        if ours.shape != theirs.shape:
            raise QuantizeError(
                f"'{head.name}' has the shape {list(theirs.shape)} in the teacher, and {list(ours.shape)} in the "
                f"model; {REMEDY}"
            )


def _check_loss_graph(model: ir.Model, samples: Samples, options: TrainOptions, backend: Backend) -> None:
    objective = CustomObjective(model, samples, options, backend)
    try:
        Validator(model, objective, backend, ()).loss_on([_some_of(samples)])
    except RunError as error:
        raise QuantizeError(
            f"the loss graph fails on the data ({error}); check the shapes of its inputs, and leave the batch size open"
        ) from error
