"""Internal: the `onnx-qat` command."""

import contextlib
import io
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import NoReturn

from quantize.cli.arguments import parse_arguments
from quantize.cli.commands import run_command
from quantize.cli.terminal import plain_text, print_summary, watching
from quantize.pipeline.gate import AccuracyError
from quantize.runtime.mpi import is_first_on_its_machine, launched_ranks
from rewrites.errors import QuantizeError

_GATE_MISSED, _BAD_INPUT = 1, 2
_INTERRUPTED, _TERMINATED = 128 + signal.SIGINT, 128 + signal.SIGTERM


class _Terminated(KeyboardInterrupt):
    """Raised on SIGTERM. It unwinds as Ctrl-C does, so that temporary files are removed."""


def main(argv: Sequence[str] | None = None) -> int:
    prints = True
    try:
        try:
            ranks = launched_ranks()
        except QuantizeError:
            prints = is_first_on_its_machine()
            raise
        prints = ranks.leads
        with ranks.together(), contextlib.redirect_stdout(sys.stdout if prints else io.StringIO()):
            arguments = parse_arguments(argv)
        with _raising_on_sigterm(), watching(prints) as progress:
            summary = run_command(arguments, progress, ranks)
    except QuantizeError as error:
        status = _GATE_MISSED if isinstance(error, AccuracyError) else _BAD_INPUT
        message = f"error: {plain_text(str(error))}"
    except MemoryError:
        status = _BAD_INPUT
        message = (
            "error: out of memory; use a smaller --batch-size or --micro-batch-size, or a larger machine"
        )
    except _Terminated:
        status, message = _TERMINATED, "terminated"
    except KeyboardInterrupt:
        status, message = _INTERRUPTED, "interrupted"
    else:
        if prints:
            print_summary(summary, as_json=arguments.json)
        return summary.exit_status
    if prints:
        print(message, file=sys.stderr)
    return status


@contextlib.contextmanager
def _raising_on_sigterm() -> Iterator[None]:
    def terminate(*_: object) -> NoReturn:
        # `timeout` sends SIGTERM twice, and the second must not interrupt the cleanup.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise _Terminated

    is_ours = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        if is_ours and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, terminate))
        yield
