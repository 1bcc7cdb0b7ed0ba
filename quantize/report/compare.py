"""All that `compare` says beyond the summary's own fields, as JSON and as lines of text."""

from dataclasses import asdict, dataclass
from typing import Any

from quantize.diagnosis.advice import Advice
from quantize.diagnosis.findings import Diagnosis, LayerFindings
from quantize.metrics.latency import Latency
from quantize.training.history import History
from rewrites.errors import quoted

_LAYER_KEYS = (
    *("name", "op_type", "weight_bits", "activation_bits", "integer", "kernel", "rescaled"),
    *("sqnr_db", "clipped", "damage_db", "damage_share"),
)
# A longer table is cut down to the layers that do most damage.
_MOST_ROWS, _ROWS_WHEN_CUT = 40, 20


def decibels(value: float | None) -> str:
    if value is None:
        return "-"
    return "exact" if value >= 150 else f"{value:.1f} dB"


def percent(share: float | None, digits: int = 1) -> str:
    return "-" if share is None else f"{share:.{digits}%}"


@dataclass
class CompareReport:
    latency: Latency | None
    training: History | None
    diagnosis: Diagnosis | None = None
    advice: Advice | None = None
    # The least agreement that was asked for, and whether the file has it.
    gate: tuple[float, bool] | None = None
    page: str | None = None

    def as_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"latency": self.latency and self.latency.as_json()}
        if self.diagnosis is not None and self.advice is not None:
            layers = [{key: getattr(each, key) for key in _LAYER_KEYS} for each in self.diagnosis.layers]
            fields |= {"layer_samples": self.diagnosis.samples, "layers": layers}
            fields |= {"unmatched": self.diagnosis.unmatched, "advice": asdict(self.advice)}
        if self.gate is not None:
            fields["min_agreement"], fields["passed"] = self.gate
        return fields | ({} if self.page is None else {"html": self.page})

    def as_lines(self) -> list[tuple[str, str]]:
        lines = []
        if self.latency is not None:
            lines.append(("Latency", str(self.latency)))
        if self.gate is not None:
            verdict = (
                "passed: the agreement is at least" if self.gate[1] else "FAILED: the agreement is below"
            )
            lines.append(("Gate", f"{verdict} {self.gate[0]:.2%}"))
        if self.page is not None:
            lines.append(("Wrote", self.page))
        if self.diagnosis is not None and self.diagnosis.layers:
            lines += _headed("Layers", _table(self.diagnosis))
        if self.diagnosis is not None and self.diagnosis.unmatched:
            lines.append(
                ("No match", f"{quoted(self.diagnosis.unmatched)}: no counterpart in the float model")
            )
        if self.advice is not None:
            lines += _headed("Advice", self.advice.reasons)
            lines += _headed("Add flags", [" ".join(self.advice.flags)] if self.advice.flags else [])
            if self.advice.plan:
                lines += _headed("Add rules", ["to a file for --plan:", *self.advice.plan.splitlines()])
        return lines


def _headed(heading: str, texts: list[str]) -> list[tuple[str, str]]:
    return [("" if number else heading, text) for number, text in enumerate(texts)]


def _table(found: Diagnosis) -> list[str]:
    shown, title = found.layers, f"{len(found.layers)}, measured on {found.samples} samples"
    if len(shown) > _MOST_ROWS:
        shown = found.by_damage()[:_ROWS_WHEN_CUT]
        title += f"; here are the {len(shown)} that do most damage, and --json and --html have all"
    rows = [("SQNR", "Clipped", "Alone", "Damage", "Bits", "Runs in", "Layer"), *map(_cells, shown)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = (str.rjust,) * 4 + (str.ljust,) * 3
    return [title] + [
        "  ".join(
            align(cell, width) for align, cell, width in zip(aligned, row, widths, strict=True)
        ).rstrip()
        for row in rows
    ]


def _cells(each: LayerFindings) -> tuple[str, ...]:
    """Return the layer's row. The name comes last, as it may be of any length."""
    figures = (
        decibels(each.sqnr_db),
        percent(each.clipped, 2),
        decibels(each.damage_db),
        percent(each.damage_share),
    )
    return *figures, each.widths, each.runs_in, f"{each.name} ({each.op_type})"
