"""Internal: the `onnx-qat` command."""

import atexit
import contextlib
import gc
import io
import logging
import signal
import threading
import traceback
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import NoReturn

from quantize.cli.arguments import parse_arguments
from quantize.cli.commands import is_shared, run_command
from quantize.cli.terminal import plain_text, print_message, print_result, summary_text, watching
from quantize.pipeline.gate import AccuracyError
from quantize.runtime.launch import Launch
from rewrites.errors import QuantizeError

_GATE_MISSED, _BAD_INPUT, _DEFECT = 1, 2, 3
_INTERRUPTED, _TERMINATED = 128 + signal.SIGINT, 128 + signal.SIGTERM

logger = logging.getLogger("onnx_qat")


class _Terminated(KeyboardInterrupt):
    """Raised on SIGTERM. It unwinds as Ctrl-C does, so that temporary files are removed."""


def main(argv: Sequence[str] | None = None) -> int:
    # Python would else free a large graph node by node, seconds before the process ends anyway.
    atexit.register(gc.freeze)
    launch = Launch()
    try:
        return _run(argv, launch)
    except AccuracyError as error:
        status, message = _GATE_MISSED, f"error: {plain_text(str(error))}"
    except (QuantizeError, OSError) as error:
        status, message = _BAD_INPUT, f"error: {plain_text(str(error))}"
    except MemoryError:
        status = _BAD_INPUT
        message = (
            "error: out of memory; use a smaller --batch-size or --micro-batch-size, or a larger machine"
        )
    except _Terminated:
        status, message = _TERMINATED, "terminated"
    except KeyboardInterrupt:
        status, message = _INTERRUPTED, "interrupted"
    except Exception:
        # Python would exit with 1, which a script would take for a missed gate.
        lines = "\n".join(map(plain_text, traceback.format_exc().splitlines()))
        status, message = _DEFECT, f"{lines}\nerror: that is a defect of onnx-qat; please report it"
    if launch.prints:
        print_message(message)
    return status


def _run(argv: Sequence[str] | None, launch: Launch) -> int:
    arguments: Namespace | QuantizeError
    try:
        with contextlib.redirect_stdout(io.StringIO()) as answer:
            arguments = parse_arguments(argv)
    except SystemExit:  # --help and --version
        if launch.prints:
            print_result(answer.getvalue())
        raise
    except QuantizeError as error:
        arguments = error
    ranks = launch.join(shares_work=isinstance(arguments, Namespace) and is_shared(arguments))
    if ranks is None:
        return 0
    with ranks.together():
        # This comes after joining, or the ranks with good arguments would wait for this one.
        if isinstance(arguments, QuantizeError):
            raise arguments
    with _raising_on_sigterm(), watching(launch.prints) as progress:
        if launch.is_used_up and is_shared(arguments):
            logger.warning(
                "rank 0 works alone, as an earlier program has used MPI; give each its own mpiexec"
            )
        summary = run_command(arguments, progress, ranks)
    if launch.prints:
        print_result(summary_text(summary, as_json=arguments.json))
    return summary.exit_status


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
