"""The command `compare`."""

from argparse import Namespace

from quantize.api.comparing import ReportOptions, run_comparison
from quantize.report.summary import Summary
from quantize.runtime.progress import Progress

__all__ = ["ReportOptions", "compare"]

_GATE_MISSED = 1


def compare(arguments: Namespace, progress: Progress) -> Summary:
    report = run_comparison(arguments.float, arguments.quantized, arguments.data, vars(arguments), progress)
    summary = report.as_summary()
    summary.exit_status = _GATE_MISSED if report.passed is False else 0
    return summary
