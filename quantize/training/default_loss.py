"""The loss that training takes when none was asked for."""

from dataclasses import replace

import onnx_ir as ir

from quantize.data import Samples
from quantize.graph.quantizer import quantizers_in
from quantize.runtime.backend import Backend
from quantize.runtime.ranks import Ranks
from quantize.training.contradiction import contradiction
from quantize.training.options import TrainOptions


def with_loss_for_import(model: ir.Model, samples: Samples, options: TrainOptions) -> TrainOptions:
    """Default to the labels for a QDQ model, since distilling from its own weights would only keep it as it is."""
    undecided = options.loss is None and options.teacher is None and options.loss_graph is None
    has_labels = samples.labelled and samples.guessed_key is None
    if undecided and has_labels and any(q.imported for q in quantizers_in(model.graph)):
        return replace(options, loss="cross-entropy")
    return options


def reason_to_distill(
    model: ir.Model,
    data: tuple[Samples, Samples | None],
    options: TrainOptions,
    backend: Backend,
    ranks: Ranks,
) -> str | None:
    """Say why the default loss must leave out the labels. None if it need not, or if a loss was asked for."""
    samples, validation = data
    if options.loss is not None or options.loss_graph is not None or not samples.labelled:
        return None
    if samples.guessed_key is not None:
        return f"the key '{samples.guessed_key}' need not mean labels, as the key 'labels' does"
    cause = None
    # One rank decides, since another processor may round a prediction the other way.
    if ranks.leads:
        cause = contradiction(model, samples, options.label_output, backend, options.teacher)
        if cause is None and validation is not None:
            cause = contradiction(model, validation, options.label_output, backend, options.teacher)
            cause = cause and f"in the validation data, {cause}"
    return ranks.broadcast(cause)
