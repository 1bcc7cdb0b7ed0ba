"""Progress and warnings go to standard error, and the summary to standard output."""

import contextlib
import io
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import TextIO

import rich.progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from quantize.report.plan_table import PlanRow
from quantize.report.summary import Summary
from quantize.runtime.progress import QUIET, Progress
from rewrites.errors import QuantizeError

# Output that is not read in a terminal is never wrapped.
_PIPE_WIDTH = 1000
_SECONDS_BETWEEN_LINES = 30.0


def plain_text(text: str) -> str:
    """Return the text as one line, in which a name from a model cannot act as a control sequence."""
    spaced = (" " if each.isspace() else each for each in text)
    return "".join(each if each.isprintable() else "?" for each in spaced)


def print_message(line: str) -> None:
    """Print to standard error. A message that cannot be shown must not end the work."""
    with contextlib.suppress(OSError):
        _write(sys.stderr, line + "\n")


def print_result(text: str) -> None:
    """Print to standard output. A reader such as `head` may leave early."""
    try:
        _write(sys.stdout, text)
    except BrokenPipeError:
        pass
    except OSError as error:
        raise QuantizeError(f"cannot write to standard output ({error.strerror}); make room") from None


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError:
        # Otherwise Python would try again when it exits, and change the status.
        os.dup2(nowhere := os.open(os.devnull, os.O_WRONLY), stream.fileno())
        os.close(nowhere)
        raise


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


class _Lines(Progress):
    """Prints a line now and then, for a log file or for a CI service that ends a silent job."""

    def __init__(self) -> None:
        self._state = "Preparing"

    def start(self, description: str, total: int) -> None:
        self._description, self._done, self._total = description, 0, total
        self.advance(0)

    def advance(self, amount: int, remark: str = "") -> None:
        self._done += amount
        self._state = f"{self._description} {self._done}/{self._total} {remark}".strip()

    @contextlib.contextmanager
    def printing(self) -> Iterator[Progress]:
        """A thread prints, since one layer or one step may take minutes."""
        began, is_over = time.monotonic(), threading.Event()

        def keep_printing() -> None:
            while not is_over.wait(_SECONDS_BETWEEN_LINES):
                print_message(f"[{timedelta(seconds=round(time.monotonic() - began))}] {self._state}")

        printer = threading.Thread(target=keep_printing, daemon=True)
        printer.start()
        try:
            yield self
        finally:
            is_over.set()
            printer.join()


class _Bars(Progress):
    def __init__(self, bars: rich.progress.Progress) -> None:
        self._bars = bars

    def start(self, description: str, total: int) -> None:
        self._task = self._bars.add_task(description, total=total, remark="")

    def advance(self, amount: int, remark: str = "") -> None:
        self._bars.update(self._task, advance=amount, remark=remark)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(f"warning: {plain_text(record.getMessage())}")


@contextlib.contextmanager
def watching(prints: bool = True) -> Iterator[Progress]:
    """Show our warnings and the progress within this context. Only one rank `prints`."""
    ours = _Warnings(logging.WARNING) if prints else logging.NullHandler()
    handlers = {"onnx_qat": ours, "onnx_ir": logging.NullHandler()}
    with contextlib.ExitStack() as stack:
        for name, handler in handlers.items():
            logging.getLogger(name).addHandler(handler)
            stack.callback(logging.getLogger(name).removeHandler, handler)
        if not (prints and _is_terminal(sys.stderr)):
            yield stack.enter_context(_Lines().printing()) if prints else QUIET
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


def summary_text(summary: Summary, as_json: bool) -> str:
    if as_json:
        return json.dumps(summary.as_json(), indent=2) + "\n"
    # On a closed pipe, a console that writes to it would exit with status 1.
    text, is_terminal = io.StringIO(), _is_terminal(sys.stdout)
    console = Console(
        file=text, force_terminal=is_terminal or None, width=None if is_terminal else _PIPE_WIDTH
    )
    if summary.plan:
        console.print(_plan_table(summary.plan))
    lines = summary.as_lines()
    width = max((len(heading) for heading, _ in lines), default=0)
    for heading, line in lines:
        console.print(Text.assemble((heading.ljust(width + 2), "bold"), plain_text(line)), soft_wrap=True)
    return text.getvalue()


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
