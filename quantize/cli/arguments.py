"""The flags. Each command takes the groups that concern it."""

import argparse
import importlib.metadata
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, get_args

from quantize.calibration.options import DEFAULT_SAMPLE_LIMIT, Calibrator
from quantize.cli.compare import compare_flags
from quantize.cli.target_flags import format_flags, rewriting_flags
from quantize.optim.settings import Optimizer, Schedule
from quantize.training.options import DEFAULT_BATCH_SIZE, Loss
from rewrites.errors import QuantizeError

_Group = Callable[[argparse.ArgumentParser], None]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise QuantizeError(f"{message}; see '{self.prog} --help'")


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> NoReturn:
        try:
            print(parser.prog, importlib.metadata.version("onnx-qat"))
        except importlib.metadata.PackageNotFoundError:
            raise QuantizeError("this copy is not installed, so it has no version; pip install it") from None
        parser.exit()


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in re.split(r"[,\s]+", text.strip(" []()"))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a list such as 0.485,0.456,0.406") from None


def _output(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", type=Path, required=True, help="the file to write")
    add("--external-data", action="store_true", help="keep the weights in OUTPUT.data (always so near 2 GB)")


def _plan_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, help="write a plan file to edit")


def _data(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--data", type=Path, required=True, help="an .npz or .npy file, a folder of those, or images")
    add("--mean", type=_numbers, metavar="R,G,B", help="for images: subtracted after dividing by 255")
    add("--std", type=_numbers, metavar="R,G,B", help="for images: the divisor after that")
    add("--label-output", metavar="NAME", help="the output that labels belong to (the first)")
    add("--seed", type=int, default=0, metavar="N", help="decides every random choice (%(default)s)")
    add("--threads", type=int, default=0, metavar="N", help="how many to use (one per core)")


def _calibration(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("calibration").add_argument
    add(
        "--calibrator",
        choices=get_args(Calibrator),
        default="auto",
        help="only 'auto' also corrects the weights",
    )
    add("--average-bits", type=float, metavar="X", help="mix 4-bit and 8-bit weights to this average")
    add("--reconstruct", action="store_true", help="fit each layer anew; slower, and best below 7 bits")
    add(
        "--calibration-samples",
        type=int,
        default=DEFAULT_SAMPLE_LIMIT,
        metavar="N",
        help="at most (%(default)s)",
    )


def _training(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("training").add_argument
    add(
        "--steps",
        type=int,
        default=0,
        required=parser.prog.endswith("train"),
        metavar="N",
        help="how many updates",
    )
    add(
        "--batch-size",
        type=int,
        default=DEFAULT_BATCH_SIZE,
        metavar="N",
        help="samples per update, over all ranks (%(default)s)",
    )
    add("--loss", choices=get_args(Loss), help="by default 'both' with labels, and else 'distill'")
    add("--optimizer", choices=get_args(Optimizer), default="adam", help="(%(default)s)")
    add(
        "--learning-rate",
        type=float,
        metavar="X",
        help="one rate for all parameters (each channel gets its own)",
    )
    add("--schedule", choices=get_args(Schedule), default="cosine", help="of the learning rate (%(default)s)")
    add("--teacher", type=Path, metavar="FLOAT", help="follow this float model, not the graph's own weights")
    add("--loss-graph", type=Path, metavar="FILE", help="an ONNX model that computes the loss")
    add("--freeze", action="append", default=[], metavar="GLOB", help="do not train these; may be repeated")
    add("--micro-batch-size", type=int, metavar="N", help="accumulate gradients, N samples at a time")
    add("--max-gradient-norm", type=float, metavar="X", help="clip the gradients to this length")


def _long_runs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("validation and long runs").add_argument
    add("--validation-data", type=Path, metavar="DATA", help="picks the best state (a tenth of --data)")
    add("--validate-every", type=int, metavar="N", help="steps between validations (2 to 10 in all)")
    add("--patience", type=int, metavar="N", help="stop after N validations without a gain")
    add("--checkpoint", type=Path, metavar="FILE", help="keep the state here; the same command resumes")
    add("--log", type=Path, metavar="FILE", help="write a line of JSON for each step")


# For each command: its help, its positional arguments and its groups of flags.
_COMMANDS: dict[str, tuple[str, list[str], list[_Group]]] = {
    "quantize": (
        "calibrate, train and export a float model",
        ["model"],
        [_output, format_flags, _data, rewriting_flags, _calibration, _training, _long_runs],
    ),
    "plan": (
        "show what would be quantized, and why the rest would not",
        ["model"],
        [_plan_output, rewriting_flags],
    ),
    "prepare": ("write a float model's training graph", ["model"], [_output, rewriting_flags]),
    "calibrate": ("set a training graph's ranges from data", ["graph"], [_output, _data, _calibration]),
    "train": ("fine-tune a training graph", ["graph"], [_output, _data, _training, _long_runs]),
    "export": ("write a training graph as a standard model", ["graph"], [_output, format_flags]),
    "compare": (
        "measure a quantized model against the float one",
        ["float", "quantized"],
        [_data, compare_flags],
    ),
}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="onnx-qat", description="Make a float ONNX model small and fast.", allow_abbrev=False
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (purpose, files, groups) in _COMMANDS.items():
        # Without abbreviations, a new flag can never break a script.
        command = commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
        )
        for file in files:
            command.add_argument(file, type=Path, metavar=file.upper(), help="an ONNX file")
        command.add_argument("--json", action="store_true", help="print the summary as one JSON object")
        for add_group in groups:
            add_group(command)
    return parser.parse_args(argv)
