"""The training curve, which travels in the model's `metadata_props` from the training graph to the export."""

import json
import math
from dataclasses import asdict, dataclass

import onnx_ir as ir

from quantize.training.options import TrainReport

_KEY = "onnx_qat.training"


@dataclass(frozen=True)
class History:
    loss: str
    # The loss by step, on samples that were or were not `held_out`.
    losses: dict[int, float]
    held_out: bool
    best_step: int


def remember_training(model: ir.Model, report: TrainReport) -> None:
    """Record the latest training run in the model's metadata."""
    history = History(report.loss, report.losses, report.held_out, report.best_step)
    model.metadata_props[_KEY] = json.dumps(asdict(history))


def recall_training(model: ir.Model) -> History | None:
    """Return the recorded history. None if it is missing or damaged, as nothing depends on it."""
    try:
        noted = json.loads(model.metadata_props[_KEY])
        losses = dict(sorted((int(step), float(loss)) for step, loss in noted["losses"].items()))
        history = History(str(noted["loss"]), losses, bool(noted["held_out"]), int(noted["best_step"]))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
        return None
    sane = all(0 <= step < 2**63 and math.isfinite(loss) for step, loss in losses.items())
    return history if sane and history.best_step in losses else None
