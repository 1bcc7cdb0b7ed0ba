"""The rewriter's options."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Literal, get_args

from quantize.targets.releases import parse_release
from rewrites.options import Flag, check_choice, check_count

BatchNormMode = Literal["fold", "live"]
ExportFormat = Literal["qdq", "qoperator"]

DEFAULT_BITS = 8
_flag = partial(Flag, "quantizers")


def _check_widths(weight_bits: int | None, activation_bits: int | None) -> None:
    for role, bits in (("weight", weight_bits), ("activation", activation_bits)):
        if bits is not None:
            check_count(f"the number of {role} bits", bits, 2)


@dataclass(frozen=True)
class LayerSettings:
    """What a plan file says about a node. None leaves a setting as it is."""

    weight_bits: int | None = None
    activation_bits: int | None = None
    symmetric: bool | None = None
    per_channel: bool | None = None
    skip: bool | None = None

    def __post_init__(self) -> None:
        _check_widths(self.weight_bits, self.activation_bits)


@dataclass(frozen=True)
class PlanRule:
    match: str | None
    op_type: str | None
    settings: LayerSettings


@dataclass(frozen=True)
class RewriteOptions:
    """The rewriter's options, which `create_training_graph` documents."""

    target: Annotated[str, _flag("where the model will run: {targets}", "NAME")] = "ort-cpu"
    weight_bits: Annotated[int | None, _flag("for every weight (8)")] = None
    activation_bits: Annotated[int | None, _flag("for every activation (chosen layer by layer)")] = None
    symmetric: Annotated[bool, _flag("balance the activations' ranges around 0")] = False
    quant_delay: Annotated[int | None, _flag("train in float before step N")] = 0
    freeze_bn_delay: Annotated[int | None, _flag("freeze live statistics from step N on")] = None
    scope: Annotated[str | None, _flag("quantize only the nodes in this scope", "PREFIX")] = None
    skip: Annotated[Sequence[str], _flag("leave matching nodes float; may be repeated", "GLOB")] = ()
    batch_norm: Annotated[BatchNormMode, _flag("'live' trains the statistics")] = "fold"
    block_size: Annotated[int | None, _flag("quantize only weights, with a scale for each N inputs")] = None
    float8: Annotated[bool, _flag("use float8 E4M3 in place of integers (tensorrt)")] = False
    # `with_plan_file` reads it into `rules` and the fields above, so a checkpoint need not agree on its path.
    plan: Annotated[str | os.PathLike[str] | None, _flag("settings by layer, which override the flags")] = (
        field(default=None, compare=False)
    )
    rules: Sequence[PlanRule] = ()
    # The format does not affect the training graph. It is here so that a bad one is refused before any work.
    format: ExportFormat = field(default="qdq", compare=False)

    def __post_init__(self) -> None:
        _check_widths(self.weight_bits, self.activation_bits)
        for name in ("quant_delay", "freeze_bn_delay", "block_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 0)
        check_choice("batch_norm", self.batch_norm, get_args(BatchNormMode))
        if isinstance(self.skip, str):
            object.__setattr__(self, "skip", (self.skip,))

    @property
    def gives_widths(self) -> bool:
        """Whether the user chose a bit width or a number format, for the whole model or for any layer."""
        settings = [
            LayerSettings(self.weight_bits, self.activation_bits),
            *(rule.settings for rule in self.rules),
        ]
        has_bits = any((each.weight_bits, each.activation_bits) != (None, None) for each in settings)
        return has_bits or self.float8


@dataclass(frozen=True)
class ExportOptions:
    """The options of the export, which `quantize.export` documents."""

    format: Annotated[ExportFormat, Flag("format", "'qoperator' writes onnxruntime's integer operators")] = (
        "qdq"
    )
    min_runtime: Annotated[
        str | None, Flag("format", "write a file that this onnxruntime loads, such as 1.17", "RELEASE")
    ] = None
    skip_runtime_check: Annotated[
        bool, Flag("format", "do not verify the file in OpenVINO, TensorRT or the HTP's simulator")
    ] = False

    def __post_init__(self) -> None:
        if self.min_runtime is not None:
            parse_release(self.min_runtime)

    @property
    def release(self) -> int | None:
        return None if self.min_runtime is None else parse_release(self.min_runtime)
