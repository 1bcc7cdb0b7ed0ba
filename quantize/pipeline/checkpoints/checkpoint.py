"""What a checkpoint holds, and when it is written."""

import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from quantize.calibration.options import CalibrationReport, ReconstructionReport
from quantize.optim.fit import FitState
from quantize.pipeline.checkpoints import container
from quantize.pipeline.checkpoints.fingerprint import Fingerprint, difference
from quantize.pipeline.checkpoints.packing import PackedModel
from quantize.reconstruction.stage import Reconstruction
from quantize.training.run import Snapshot
from rewrites.errors import QuantizeError
from rewrites.saving import WriteError
from rewrites.values import Array

_LEAST_SECONDS_APART = 5.0
# The time between saves is this multiple of the last save's, so saving takes under 5% of the time.
_WORK_PER_SAVING = 20


@dataclass(frozen=True)
class Checkpoint:
    fingerprint: Fingerprint
    # The graph as it was before the first step.
    graph: PackedModel
    calibration: CalibrationReport | None
    training: Snapshot | None = None
    # While this is unfinished, the graph is that of the closed form.
    reconstruction: Reconstruction | None = None

    @classmethod
    def read(cls, path: Path, fingerprint: Fingerprint) -> Self:
        """Read a checkpoint, and refuse it if it belongs to another run."""
        try:
            facts, arrays = container.read(path)
            if (other := difference(facts["fingerprint"], fingerprint)) is not None:
                raise QuantizeError(
                    f"the checkpoint '{path}' was made with {other}; "
                    "repeat that command, or name another checkpoint to start again"
                )
            graph = PackedModel(arrays["graph"]["skeleton"], arrays.get("weights", {}), **facts["graph"])
            calibration = facts["calibration"] and _calibration_from(facts["calibration"])
            training = None if facts["training"] is None else _snapshot_from(facts["training"], arrays)
            reconstruction = None
            if (improved := facts.get("improved_blocks")) is not None:
                reconstruction = Reconstruction(
                    arrays.get("uncorrected", {}), arrays.get("learned", {}), improved
                )
        except QuantizeError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise container.damaged(path) from error
        return cls(fingerprint, graph, calibration, training, reconstruction)

    def write(self, path: Path) -> None:
        graph = self.graph
        facts: dict[str, Any] = {
            "fingerprint": self.fingerprint,
            "graph": {"inputs": graph.inputs, "initializers": graph.initializers},
            "calibration": self.calibration and asdict(self.calibration),
            "training": None,
        }
        arrays = {"graph": {"skeleton": graph.skeleton}, "weights": graph.weights}
        if self.training is not None:
            state = self.training.state
            facts["training"] = {
                "step": state.step,
                "best_step": state.best_step,
                "losses": state.losses,
                "contradiction": self.training.contradiction,
                "is_migrated": self.training.is_migrated,
            }
            arrays |= _sections_of(self.training)
        if self.reconstruction is not None:
            facts["improved_blocks"] = self.reconstruction.improved
            arrays |= {"uncorrected": self.reconstruction.uncorrected, "learned": self.reconstruction.learned}
        try:
            container.write(path, facts, arrays)
        except WriteError as error:
            kept = ", and it will go on from the last checkpoint" if path.exists() else ""
            raise QuantizeError(
                f"cannot write the checkpoint '{path}' ({error.reason}); make room and run again{kept}"
            ) from None


def _calibration_from(facts: dict[str, Any]) -> CalibrationReport:
    learned = facts.pop("reconstruction", None)
    return CalibrationReport(**facts, reconstruction=learned and ReconstructionReport(**learned))


def _sections_of(snapshot: Snapshot) -> dict[str, dict[str, Array]]:
    """Return the snapshot's arrays, under the section names of docs/formats.md."""
    return {
        "variables": snapshot.variables,
        "best": snapshot.state.best,
        "split": {"training": snapshot.training, "judging": snapshot.validation},
        "taught": snapshot.teacher_outputs,
    }


def _snapshot_from(facts: dict[str, Any], sections: dict[str, dict[str, Array]]) -> Snapshot:
    losses = {int(step): loss for step, loss in facts["losses"].items()}
    state = FitState(facts["step"], facts["best_step"], losses, sections.get("best", {}))
    indices = sections["split"]["training"], sections["split"]["judging"]
    # Version 1 lacks both keys.
    history = facts.get("contradiction"), facts.get("is_migrated", True)
    return Snapshot(state, sections["variables"], *indices, sections.get("taught", {}), *history)


class CheckpointWriter:
    """Writes a run's checkpoints. The first one is due at once."""

    def __init__(self, path: Path, start: Checkpoint) -> None:
        self.path, self._start = path, start
        self._due = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def save_calibration(self) -> None:
        self._start.write(self.path)

    def save(self, training: Snapshot) -> None:
        self._write(replace(self._start, training=training))

    def save_if_due(self, reconstruction: Reconstruction) -> None:
        if self.is_due:
            self._write(replace(self._start, reconstruction=reconstruction))

    def _write(self, checkpoint: Checkpoint) -> None:
        start = time.monotonic()
        checkpoint.write(self.path)
        end = time.monotonic()
        self._due = end + max(_LEAST_SECONDS_APART, _WORK_PER_SAVING * (end - start))
