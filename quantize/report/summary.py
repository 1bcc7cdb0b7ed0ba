"""The summary of a command, as data that prints as text or as JSON."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

from quantize.calibration.options import CalibrationReport, Precision
from quantize.metrics.comparison import Comparison
from quantize.metrics.fidelity import OutputError
from quantize.metrics.latency import Latency
from quantize.pipeline.runtimes.check import Verified
from quantize.report.plan_table import PlanRow
from quantize.training.options import TrainReport
from rewrites.errors import first_few

_PRECISIONS: dict[Precision, str] = {
    "static": "static",
    "rescaled": "static with rescaled channels",
    "dynamic": "dynamic",
    "16-bit": "in 16 bits",
    "float": "in float",
}


class Findings(Protocol):
    """What a command found out about a file, beside the summary's own fields."""

    def as_json(self) -> dict[str, Any]: ...

    def as_lines(self) -> list[tuple[str, str]]: ...


@dataclass
class Summary:
    output: str | None = None
    target: str | None = None
    float_bytes: int | None = None
    output_bytes: int | None = None
    quantizers: int | None = None
    calibration: CalibrationReport | None = None
    training: TrainReport | None = None
    comparison: Comparison | None = None
    # "held-out" if calibration and training did not see the comparison's samples, and otherwise "given".
    # It is "nothing" for an export that was made without data.
    measured_on: str | None = None
    latency: Latency | None = None
    # For a decoder, the time of one more token.
    token_latency: Latency | None = None
    # For an export: the oldest release of onnxruntime that loads it, and the runtimes that it was verified in.
    min_runtime: str | None = None
    verified: list[Verified] | None = None
    # What was measured for each gate that the user gave.
    gates: list[str] = field(default_factory=list)
    # Whether the input was a QDQ model, which then takes the place of float in the other fields.
    quantized_input: bool | None = None
    left_float: dict[str, str] = field(default_factory=dict)
    plan: list[PlanRow] | None = None
    ranks: int = 1
    # For a folder with several models, the summary of each.
    files: "list[Summary] | None" = None
    findings: Findings | None = None
    # The process exits with this status once the summary is printed.
    exit_status: int = 0

    def as_json(self) -> dict[str, Any]:
        fields = asdict(replace(self, findings=None, files=None))
        del fields["exit_status"]
        training = fields.pop("training") or {"steps": 0, "trained_parameters": 0, "resumed_from": 0}
        calibration, comparison = fields.pop("calibration") or {}, fields.pop("comparison") or {}
        known = {key: value for key, value in fields.items() if value is not None}
        latencies = {"latency": self.latency, "token_latency": self.token_latency}
        known |= {key: each.as_json() for key, each in latencies.items() if each is not None}
        if self.files is not None:
            known["files"] = [each.as_json() for each in self.files]
        findings = {} if self.findings is None else self.findings.as_json()
        return known | calibration | training | comparison | findings

    def as_lines(self) -> list[tuple[str, str]]:
        """Return the summary as pairs of a heading and a text."""
        lines = [line for each in self.files or () for line in (*each.as_lines(), ("", ""))]
        reference = "the input" if self.quantized_input else "float"
        if self.output is not None:
            lines.append(("Wrote", self.output))
        if self.output_bytes is not None:
            was = f", {self.output_bytes / self.float_bytes:.0%} of {reference}" if self.float_bytes else ""
            lines.append(("Size", _size(self.output_bytes) + was))
        if self.quantizers is not None:
            lines.append(
                ("Quantizers", f"{self.quantizers}" + (f", for {self.target}" if self.target else ""))
            )
        if self.calibration is not None:
            lines += _calibration_lines(self.calibration)
        if self.training is not None:
            lines += _training_lines(self.training)
        if self.ranks > 1:
            sent = f", each adding {_size(self.training.bytes_per_step)} to a step" if self.training else ""
            lines.append(("Ranks", f"{self.ranks}{sent}"))
        if self.comparison is not None:
            lines += _comparison_lines(self.comparison, self.measured_on, reference)
        elif self.measured_on == "nothing":
            lines.append(("Accuracy", "not measured, as there was no data; `onnx-qat compare` measures it"))
        if self.latency is not None:
            lines.append(("Latency", str(self.latency)))
        if (token := self.token_latency) is not None:
            against = f"{token.ratio:.2f} times float's {token.float_ms:.2f} ms"
            lines.append(("Per token", f"{token.quantized_ms:.2f} ms, {against}"))
        lines += [("Gate", f"passed: {finding}") for finding in self.gates]
        lines += [("Verified", str(each)) for each in self.verified or ()]
        if self.min_runtime is not None:
            lines.append(("Loads in", f"onnxruntime {self.min_runtime} and newer"))
        by_reason = defaultdict(list)
        for node, reason in self.left_float.items():
            by_reason[reason].append(node)
        lines += [("Left float", f"{first_few(nodes)}: {reason}") for reason, nodes in by_reason.items()]
        return lines if self.findings is None else lines + self.findings.as_lines()


def _calibration_lines(report: CalibrationReport) -> list[tuple[str, str]]:
    counts = {"samples": report.calibration_samples, "activations equalized": len(report.equalized)}
    counts |= {"layers corrected": len(report.compensated)}
    done = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    lines = [("Calibration", done)] if done else []
    if (learned := report.reconstruction) is not None:
        blocks = (
            f"{learned.improved_blocks} of {learned.blocks} improved in {learned.steps_per_block} steps each"
        )
        outcome = "that did not lower the held-out error, so the closed form is kept"
        if learned.is_kept:
            share = 1 - learned.error_after / learned.error_before
            outcome = f"with the scales tuned, the held-out error fell by {share:.0%}"
        lines.append(("Blocks", f"{blocks}; {outcome}"))
    if report.narrowed:
        lines.append(("4-bit weights", first_few(report.narrowed)))
    if layers := Counter(report.precision.values()):
        parts = (f"{layers[each]} {words}" for each, words in _PRECISIONS.items() if layers[each])
        lines.append(("Activations", "of the layers, " + ", ".join(parts)))
    return lines


def _training_lines(report: TrainReport) -> list[tuple[str, str]]:
    lines = [
        (
            "Training",
            f"{report.steps} steps on {report.trained_parameters:,} parameters, loss '{report.loss}'",
        ),
        ("", report.verdict()),
    ]
    if report.stopped_early:
        lines.append(("", "stopped early, as validation found no better state"))
    if report.resumed_from:
        lines.append(("Resumed", f"from step {report.resumed_from}"))
    if report.frozen:
        lines.append(("Frozen", f"{first_few(report.frozen)}: no gradient reaches them"))
    return lines


def _comparison_lines(
    comparison: Comparison, measured_on: str | None, reference: str
) -> list[tuple[str, str]]:
    samples = " ".join(filter(None, (str(comparison.samples), measured_on, "samples")))
    caveat = (
        ", which the model was fitted to; new ones will show more error" if measured_on == "given" else ""
    )
    lines = [("Measured on", samples + caveat)]
    if comparison.selections:
        varying = f"the size or order of the outputs varies with {first_few(comparison.selections)}"
        lines.append(("Selection", f"{varying}, which both models took from {reference} for these figures"))
    if comparison.agreement is not None:
        margin = f"give or take {100 * (comparison.agreement_uncertainty or 0):.2f}"
        lines.append(("Agreement", f"{comparison.agreement:.2%} with {reference}, {margin}"))
    if comparison.accuracy is not None:
        lines.append(
            ("Accuracy", f"{comparison.accuracy:.2%} ({reference}: {comparison.float_accuracy:.2%})")
        )
    if comparison.perplexity is not None:
        lines.append(
            ("Perplexity", f"{comparison.perplexity:.2f} ({reference}: {comparison.float_perplexity:.2f})")
        )
    if (long := comparison.long_sequence) is not None:
        cached = f"{long.cached_kl_divergence:.2g} on the last ones, through the cache"
        lines.append(
            ("Long run", f"KL divergence {long.kl_divergence:.2g} on {long.tokens} tokens, and {cached}")
        )
    lines += [("Error", f"{name}: {error_text(error)}") for name, error in comparison.errors.items()]
    for name, decibels in comparison.sqnr_db.items():
        lines.append(("SQNR", f"{name}: " + ("not finite" if decibels is None else f"{decibels:.1f} dB")))
    return lines


def error_text(error: OutputError) -> str:
    verdict = "far from float" if error.is_far else "close to float" if error.is_close else "noticeable"
    text = f"{error.error:.2%} of its variation, give or take {100 * error.uncertainty:.2f}: {verdict}"
    if error.kl_divergence is not None:
        return f"{text} (KL divergence {error.kl_divergence:.2g})"
    return text if error.cosine is None else f"{text} (cosine {error.cosine:.4f})"


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
