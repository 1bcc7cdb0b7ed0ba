"""The commands, and the groups of flags that each takes."""

import argparse
import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, get_args

from quantize.calibration.options import CalibrateOptions
from quantize.cli.compare import ReportOptions
from quantize.cli.flags import flags_of
from quantize.data import DataOptions
from quantize.pipeline.gate import GateOptions
from quantize.runtime.devices import DeviceName
from quantize.targets.options import ExportOptions, RewriteOptions
from quantize.training.options import TrainOptions
from rewrites.errors import QuantizeError

_AddArgument = Callable[..., object]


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


def _output(add: _AddArgument) -> None:
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        help="the file to write; `quantize` makes a folder of a folder",
    )
    add("--external-data", action="store_true", help="keep the weights in OUTPUT.data (always so near 2 GB)")


def _plan_output(add: _AddArgument) -> None:
    add("-o", "--output", type=Path, help="write a plan file to edit")


def _data(add: _AddArgument, required: bool) -> None:
    add(
        "--data", type=Path, required=required, help="an .npz or .npy file, a folder of those, images or text"
    )
    add("--threads", type=int, default=0, metavar="N", help="how many to use (one per core)")


def _device(add: _AddArgument) -> None:
    add(
        "--device",
        choices=get_args(DeviceName),
        default="cpu",
        help="where to calibrate and train (%(default)s)",
    )


# The flags that belong to no class of options, by their group.
_OTHER_FLAGS = {"output": _output, "plan file": _plan_output, "device": _device}
_OPTION_FLAGS = list(
    flags_of(
        DataOptions, RewriteOptions, CalibrateOptions, TrainOptions, GateOptions, ExportOptions, ReportOptions
    )
)


@dataclass(frozen=True)
class _Command:
    purpose: str
    # The names of its positional arguments, and the groups of flags that it takes.
    files: Sequence[str]
    groups: Sequence[str]
    # The command's defaults for option fields that have none of their own.
    defaults: Mapping[str, int] = field(default_factory=dict)
    needs_data: bool = True


_TRAINING = ("training", "validation and long runs")
_COMMANDS = {
    "quantize": _Command(
        "calibrate, train and export a float model",
        ["model"],
        ["output", "format", "data", "device", "quantizers", "calibration", "gate", *_TRAINING],
        {"steps": 0},
        needs_data=False,
    ),
    "plan": _Command(
        "show what would be quantized, and why the rest would not", ["model"], ["plan file", "quantizers"]
    ),
    "prepare": _Command("write a float model's training graph", ["model"], ["output", "quantizers"]),
    "calibrate": _Command(
        "set a training graph's ranges from data", ["graph"], ["output", "data", "device", "calibration"]
    ),
    "train": _Command("fine-tune a training graph", ["graph"], ["output", "data", "device", *_TRAINING]),
    "export": _Command("write a training graph as a standard model", ["graph"], ["output", "format"]),
    "compare": _Command(
        "measure a quantized model against the float one", ["float", "quantized"], ["data", "report"]
    ),
}


def _add_arguments(parser: argparse.ArgumentParser, command: _Command) -> None:
    for file in command.files:
        parser.add_argument(file, type=Path, metavar=file.upper(), help="an ONNX file, or a model's folder")
    parser.add_argument("--json", action="store_true", help="print the summary as one JSON object")
    for title in command.groups:
        group = parser.add_argument_group(title)
        if title == "data":
            _data(group.add_argument, command.needs_data)
        elif title in _OTHER_FLAGS:
            _OTHER_FLAGS[title](group.add_argument)
        for option in _OPTION_FLAGS:
            if option.flag.group == title:
                option.add_to(group, command.defaults)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="onnx-qat", description="Make a float ONNX model small and fast.", allow_abbrev=False
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        description = f"{command.purpose[0].upper()}{command.purpose[1:]}."
        # Without abbreviations, a new flag can never break a script.
        own = commands.add_parser(name, help=command.purpose, description=description, allow_abbrev=False)
        _add_arguments(own, command)
    return parser.parse_args(argv)
