"""Internal: the `onnx-qat` command."""

import sys
from collections.abc import Sequence

from quantize.cli.arguments import parse_arguments
from quantize.cli.commands import COMMANDS
from quantize.cli.terminal import plain_text, print_summary, watching
from rewrites.errors import QuantizeError

_BAD_INPUT = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = parse_arguments(argv)
        with watching() as progress:
            summary = COMMANDS[arguments.command](arguments, progress)
    except QuantizeError as error:
        print(f"error: {plain_text(str(error))}", file=sys.stderr)
        return _BAD_INPUT
    except MemoryError:
        print("error: out of memory; use a smaller --batch-size, or a larger machine", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED
    print_summary(summary, as_json=arguments.json)
    return summary.exit_status
