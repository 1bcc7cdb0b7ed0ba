"""Progress and warnings go to standard error, and the summary to standard output."""

import contextlib
import json
import logging
import sys
from collections.abc import Iterator

import rich.progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from quantize.report.plan_table import PlanRow
from quantize.report.summary import Summary
from quantize.runtime.progress import QUIET, Progress

# Output that is not read in a terminal is never wrapped.
_PIPE_WIDTH = 1000


def plain_text(text: str) -> str:
    """Return the text as one line, in which a name from a model cannot act as a control sequence."""
    spaced = (" " if each.isspace() else each for each in text)
    return "".join(each if each.isprintable() else "?" for each in spaced)


class _Bars(Progress):
    def __init__(self, bars: rich.progress.Progress) -> None:
        self._bars = bars

    def start(self, description: str, total: int) -> None:
        self._task = self._bars.add_task(description, total=total, remark="")

    def advance(self, amount: int, remark: str = "") -> None:
        self._bars.update(self._task, advance=amount, remark=remark)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"warning: {plain_text(record.getMessage())}", file=sys.stderr)


@contextlib.contextmanager
def watching(prints: bool = True) -> Iterator[Progress]:
    """Show our warnings within this context, and progress bars on a terminal. Only one rank `prints`."""
    ours = _Warnings(logging.WARNING) if prints else logging.NullHandler()
    handlers = {"onnx_qat": ours, "onnx_ir": logging.NullHandler()}
    with contextlib.ExitStack() as stack:
        for name, handler in handlers.items():
            logging.getLogger(name).addHandler(handler)
            stack.callback(logging.getLogger(name).removeHandler, handler)
        if not (prints and sys.stderr.isatty()):
            yield QUIET
            return
        bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}"),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
            rich.progress.TextColumn("{task.fields[remark]}"),
            console=Console(stderr=True),
            redirect_stdout=False,
            refresh_per_second=4,
        )
        yield _Bars(stack.enter_context(bars))


def print_summary(summary: Summary, as_json: bool) -> None:
    if as_json:
        print(json.dumps(summary.as_json(), indent=2))
        return
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    if summary.plan:
        console.print(_plan_table(summary.plan))
    lines = summary.as_lines()
    width = max((len(heading) for heading, _ in lines), default=0)
    for heading, text in lines:
        console.print(Text.assemble((heading.ljust(width + 2), "bold"), plain_text(text)), soft_wrap=True)


def _plan_table(rows: list[PlanRow]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in ("Tensor", "Role", "Range from", "Bits", "Ranges", "Read by", "Note"):
        table.add_column(heading, overflow="fold")
    for row in rows:
        ranges = ("per tensor" if row.axis is None else f"axis {row.axis}") + (
            ", symmetric" if row.symmetric else ""
        )
        cells = (row.tensor, row.role, row.grid, str(row.bits), ranges, ", ".join(row.readers), row.note)
        table.add_row(*(Text(plain_text(cell)) for cell in cells))
    return table
