"""What to quantize, as plain data. A target fills a plan in; nothing here edits a graph."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from quantize.operators.op_types import FAKE_QUANTIZERS
from quantize.planning.spec import DerivedSpec, ImportedBiasSpec, QuantizationSpec, SharedSpec
from quantize.targets.options import DEFAULT_BITS, LayerSettings, RewriteOptions
from rewrites.builder import DOMAIN

Use = tuple[ir.Node, int]

# This key of node metadata says that the node's outputs have the scale and zero point of its first input.
SHARES_GRID = "onnx_qat.shares_grid"

SKIPPED = "it is to be skipped"
OUT_OF_SCOPE = "it is outside the scope"


@dataclass(eq=False)
class Placement:
    """One planned quantizer: a tensor, its spec, and the nodes that read the result."""

    name: str
    tensor: ir.Value
    spec: QuantizationSpec
    # None stands for every reader, and for the graph's output if the tensor is one.
    uses: list[Use] | None
    is_weight: bool = False
    # The note says why the spec differs from what the options asked for.
    note: str = ""


@dataclass
class Plan:
    graph: ir.Graph
    options: RewriteOptions
    # The nodes that the user's options keep in float, each with the reason.
    excluded: dict[ir.Node, str]
    settings: dict[ir.Node, LayerSettings]
    placements: dict[ir.Value, Placement] = field(default_factory=dict)
    # The key is the layer that has the bias.
    biases: dict[ir.Node, DerivedSpec] = field(default_factory=dict)
    imported_biases: dict[ir.Value, ImportedBiasSpec] = field(default_factory=dict)
    # The key is the node whose outputs share another tensor's scale and zero point.
    sharing: dict[ir.Node, SharedSpec] = field(default_factory=dict)
    # Nodes that the target runs inside the kernel of the layer before them.
    fused: set[ir.Node] = field(default_factory=set)
    left_float: dict[ir.Node, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def defaults(self) -> LayerSettings:
        options = self.options
        widths = (options.weight_bits or DEFAULT_BITS, options.activation_bits or DEFAULT_BITS)
        return LayerSettings(*widths, options.symmetric, per_channel=True, skip=False)

    def asked_of(self, nodes: Iterable[ir.Node | None]) -> LayerSettings:
        """The rules' settings for a tensor that these nodes share. Where they differ, the more precise one wins."""
        given = [self.settings[node] for node in nodes if node in self.settings]
        return LayerSettings(
            max((each.weight_bits for each in given if each.weight_bits), default=None),
            max((each.activation_bits for each in given if each.activation_bits), default=None),
            min((each.symmetric for each in given if each.symmetric is not None), default=None),
            max((each.per_channel for each in given if each.per_channel is not None), default=None),
        )

    def share(self, node: ir.Node, source: Placement) -> None:
        self.sharing[node] = SharedSpec(source.tensor)

    def add(self, placement: Placement) -> Placement:
        self.placements[placement.tensor] = placement
        return placement


def is_fake_quantizer(node: ir.Node | None) -> bool:
    return node is not None and node.domain == DOMAIN and node.op_type in FAKE_QUANTIZERS


def is_quantized_already(tensor: ir.Value) -> bool:
    """Whether a quantizer that the user or an earlier rewrite put there makes or reads the tensor."""
    return is_fake_quantizer(tensor.producer()) or any(map(is_fake_quantizer, tensor.consumers()))
