"""The flags that decide where a model is rounded, and how."""

import argparse
from pathlib import Path
from typing import get_args

from quantize.targets.built_in import BUILT_IN
from quantize.targets.options import BatchNormMode, ExportFormat, RewriteOptions


def rewriting_flags(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument_group("quantizers").add_argument, RewriteOptions()
    add(
        "--target",
        default=default.target,
        metavar="NAME",
        help=f"where the model will run: {', '.join(BUILT_IN)} (%(default)s)",
    )
    add(
        "--weight-bits",
        type=int,
        default=default.weight_bits,
        metavar="N",
        help="for every weight (8)",
    )
    add(
        "--activation-bits",
        type=int,
        default=default.activation_bits,
        metavar="N",
        help="for activations (8, and 16 for a few that need it)",
    )
    add("--block-size", type=int, metavar="N", help="quantize only weights, with a scale for each N inputs")
    add("--float8", action="store_true", help="use float8 E4M3 in place of integers (tensorrt)")
    add("--symmetric", action="store_true", help="balance the activations' ranges around 0")
    add(
        "--skip",
        action="append",
        default=[],
        metavar="GLOB",
        help="leave matching nodes float; may be repeated",
    )
    add("--plan", type=Path, metavar="FILE", help="settings by layer, which override the flags")
    add("--scope", metavar="PREFIX", help="quantize only the nodes in this scope")
    add("--quant-delay", type=int, default=0, metavar="N", help="train in float before step N")
    add(
        "--batch-norm",
        choices=get_args(BatchNormMode),
        default=default.batch_norm,
        help="'live' trains the statistics",
    )
    add("--freeze-bn-delay", type=int, metavar="N", help="freeze live statistics from step N on")


def format_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=get_args(ExportFormat),
        default="qdq",
        help="'qoperator' writes onnxruntime's integer operators (%(default)s)",
    )
