"""What `compare` finds: as an object, as JSON and as lines of text."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from quantize.diagnosis.advice import Advice
from quantize.diagnosis.findings import Diagnosis, LayerFindings
from quantize.metrics.comparison import Comparison
from quantize.metrics.latency import Latency
from quantize.report.summary import Summary
from quantize.training.history import History
from rewrites.errors import quoted

Verdict = Literal["close", "noticeable", "far"]

_LAYER_KEYS = (
    *("name", "op_type", "weight_bits", "activation_bits", "integer", "kernel", "rescaled"),
    *("dynamic", "corrected"),
    *("sqnr_db", "clipped", "damage", "damage_db", "damage_share"),
)
# A longer table is cut down to the layers that do most damage.
_MOST_ROWS, _ROWS_WHEN_CUT = 40, 20


def decibels(value: float | None) -> str:
    if value is None:
        return "-"
    return "exact" if value >= 150 else f"{value:.1f} dB"


def percent(share: float | None, digits: int = 1) -> str:
    return "-" if share is None else f"{share:.{digits}%}"


@dataclass(kw_only=True)
class CompareReport(Comparison):
    """What `compare` measured. Each attribute has the name of its key in the command's JSON; see docs/compare.md.

    Attributes:
        samples: How many samples the outputs were compared on.
        agreement: The share of top-1 predictions that equal the float model's. None without classes.
        agreement_uncertainty: Its standard error.
        cosine: The mean cosine of the first output that is an embedding, if there is one.
        accuracy: The share of right predictions. None without labels that can be used.
        float_accuracy: The same for the float model.
        labels_ignored: Why the data's labels were not used, if they were not.
        errors: For each output, its `kind`, its `error` relative to its variation, and that `uncertainty`.
        sqnr_db: For each float output, the signal-to-quantization-noise ratio. None if it is not finite.
        float_bytes: The size of the float model's files.
        output_bytes: The size of the quantized model's files.
        latency: `float_ms`, `quantized_ms` and their `ratio`, for a batch of `batch_size`.
        token_latency: For a decoder with caches, the same for one more token.
        perplexity: For a language model, that of the quantized model; `float_perplexity` is the float one's.
        long_sequence: For a decoder with caches, the `kl_divergence` on one sequence of so many `tokens`, and the
            `cached_kl_divergence` on its last ones, which came one by one.
        advice: What to change. None if the layers were not examined.
        min_agreement: The least agreement that was asked for.
        passed: Whether the model has it. None if none was asked for.
        html: The page that was written.
    """

    float_bytes: int
    output_bytes: int
    labels_ignored: str | None = None
    latency: Latency | None = None
    token_latency: Latency | None = None
    advice: Advice | None = None
    min_agreement: float | None = None
    passed: bool | None = None
    html: str | None = None
    # These two are internal. The page draws its charts from them.
    diagnosis: Diagnosis | None = field(default=None, repr=False, compare=False)
    training: History | None = field(default=None, repr=False)

    @property
    def verdict(self) -> Verdict | None:
        """How the worst output stands to float. None if no output can be measured."""
        if not self.errors:
            return None
        if self.far_outputs:
            return "far"
        return "close" if all(each.is_close for each in self.errors.values()) else "noticeable"

    @property
    def layers(self) -> list[LayerFindings]:
        """The figures of each layer, in the order of the float model. Empty if the layers were not examined."""
        return [] if self.diagnosis is None else self.diagnosis.layers

    @property
    def layer_samples(self) -> int:
        """How many samples those figures are from."""
        return 0 if self.diagnosis is None else self.diagnosis.samples

    @property
    def unmatched(self) -> list[str]:
        """The quantized model's nodes that have no counterpart in the float model."""
        return [] if self.diagnosis is None else self.diagnosis.unmatched

    def as_json(self) -> dict[str, Any]:
        """What `onnx-qat compare --json` prints."""
        return self.as_summary().as_json()

    def as_summary(self) -> Summary:
        comparison = Comparison(**{each.name: getattr(self, each.name) for each in fields(Comparison)})
        return Summary(
            float_bytes=self.float_bytes,
            output_bytes=self.output_bytes,
            comparison=comparison,
            token_latency=self.token_latency,
            findings=_Findings(self),
        )


@dataclass
class _Findings:
    """All that a report says beyond the summary's own fields."""

    report: CompareReport

    def as_json(self) -> dict[str, Any]:
        report = self.report
        keys: dict[str, Any] = {"verdict": report.verdict, "labels_ignored": report.labels_ignored}
        keys["latency"] = report.latency and report.latency.as_json()
        if report.advice is not None:
            layers = [{key: getattr(each, key) for key in _LAYER_KEYS} for each in report.layers]
            keys |= {"layer_samples": report.layer_samples, "layers": layers}
            keys |= {"unmatched": report.unmatched, "advice": asdict(report.advice)}
        if report.passed is not None:
            keys |= {"min_agreement": report.min_agreement, "passed": report.passed}
        return keys | ({} if report.html is None else {"html": report.html})

    def as_lines(self) -> list[tuple[str, str]]:
        report, lines = self.report, []
        if report.labels_ignored is not None:
            lines.append(("Accuracy", f"not measured, as {report.labels_ignored}"))
        if report.latency is not None:
            lines.append(("Latency", str(report.latency)))
        if report.passed is not None:
            outcome = (
                "passed: the agreement is at least" if report.passed else "FAILED: the agreement is below"
            )
            lines.append(("Gate", f"{outcome} {report.min_agreement:.2%}"))
        if report.html is not None:
            lines.append(("Wrote", report.html))
        if report.diagnosis is not None and report.layers:
            lines += _headed("Layers", _table(report.diagnosis))
        if report.unmatched:
            lines.append(("No match", f"{quoted(report.unmatched)}: no counterpart in the float model"))
        return lines if report.advice is None else lines + _advice_lines(report.advice)


def _advice_lines(advice: Advice) -> list[tuple[str, str]]:
    lines = _headed("Advice", advice.reasons)
    if advice.remove_flags:
        lines.append(("Leave out", " ".join(advice.remove_flags)))
    if advice.flags:
        lines.append(("Add flags", " ".join(advice.flags)))
    if advice.plan:
        lines += _headed("Add rules", ["to a file for --plan:", *advice.plan.splitlines()])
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
