"""Chooses the spec of each tensor that a rule wants rounded, and notes it in the plan."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantize.graph import dataflow
from quantize.graph.positions import position_encodings
from quantize.graph.roles import Roles
from quantize.operators.grid import FLOAT8, WIDE_BITS, Grid
from quantize.planning.integer_chips import refused_nodes, tensors_around_softmax
from quantize.planning.language import leaves_activations_open
from quantize.planning.plan import Placement, Plan, is_fake_quantizer, is_quantized_already
from quantize.planning.spec import (
    PER_TENSOR,
    DerivedSpec,
    FixedRange,
    Granularity,
    OwnRange,
    QuantizationSpec,
)
from quantize.targets.htp import needs_one_scale
from quantize.targets.options import DEFAULT_BITS
from quantize.targets.saturation import SAFE_WEIGHT_BITS, can_saturate
from quantize.targets.target import Target
from rewrites.layers import BIAS, NORMALIZATIONS, Weight, is_learned, weights_of
from rewrites.topology import upstream, value_flow
from rewrites.values import Array, array_of, attribute, input_of, is_op, optional_input, rank_of, static_shape

_INTERFACE_BITS = 8
_UNEVEN = 16
_LARGEST_FLOAT8_WINDOW = 32


class Planner:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self.options, self.target = plan, plan.options, target
        self.conventions = target.conventions
        self.interface = dataflow.interface_of(plan.graph)
        self.attention = dataflow.attention_products(plan.graph)
        self.position_encodings = position_encodings(plan.graph)
        self.only_weights = plan.options.block_size is not None or leaves_activations_open(
            plan.graph, target, plan.options
        )
        self._has_tables_in_blocks = (
            self.conventions.computes_on_levels and Roles.of(plan.graph).predicts_tokens
        )
        # These nodes must stay float although the target has kernels for their operators.
        self.refused = refused_nodes(plan.graph) if self.conventions.lacks_floats else {}
        self.refused |= _without_float8_kernel(plan.graph) if plan.options.float8 else {}
        self._wide = tensors_around_softmax(plan.graph) if self.conventions.lacks_floats else set()
        # These tensors are quantized for all their readers.
        self.quantized: dict[ir.Value, Placement] = {}
        layers = [node for node in plan.graph if is_op(node, *target.layers) and self._takes_integers(node)]
        flow = value_flow(plan.graph, lambda node: self.can_stay_integer(node) and node not in plan.excluded)
        self._read_by_layers = upstream(
            flow, (input_of(layer, index) for layer in layers for index in (0, 1))
        )
        # The outputs of Convs that an Add reads unrounded.
        in_float = {*plan.excluded, *self.refused}
        ends = dataflow.ends_of_residual_branches(plan.graph, in_float) if target.rounds_skips else ()
        self.residuals = set(ends)

    def _takes_integers(self, layer: ir.Node) -> bool:
        is_float_attention = layer in self.attention and not self.conventions.lacks_floats
        return layer not in self.plan.excluded and (bool(weights_of(layer)) or not is_float_attention)

    def can_stay_integer(self, node: ir.Node) -> bool:
        if self.conventions.needs_fusion_barriers and dataflow.must_not_fuse(node):
            return False
        if node in self.refused:
            return False
        return (
            is_op(node, *self.target.integer_ops)
            or dataflow.only_moves_values(node)
            or bool(dataflow.clamp_bounds(node))
        )

    def wants_integers_from(self, node: ir.Node) -> bool:
        """Whether to use integers here: on the way to a layer, or where floats would leave the accelerator."""
        # A Concat that leads to no layer may join tensors of very different ranges, such as boxes and scores.
        everywhere = self.conventions.integers_everywhere and not is_op(node, "Concat")
        return everywhere or not self._read_by_layers.isdisjoint(node.outputs)

    def activation(self, node: ir.Node, index: int) -> Placement | None:
        """Quantize this input of the node. Returns None if one of the user's quantizers does that already."""
        x = input_of(node, index)
        if x in self.quantized:
            return self.quantized[x]
        if is_fake_quantizer(dataflow.origin_of(x)):
            return None
        return _read_by(self.plan.placements.get(x) or self._place_activation(x), node, index)

    def narrow_operand(self, product: ir.Node) -> None:
        """Quantize the second activation of a product to 8 bits, whatever it has for other readers."""
        x = input_of(product, 1)
        if x not in self.plan.placements:
            placement = self._place_activation(x)
            grid = replace(placement.spec.grid, num_bits=DEFAULT_BITS)
            placement.spec = QuantizationSpec(grid, range=self._range_of(x, grid))
            placement.note = "the second operand of a product has 8 bits"
            _read_by(placement, product, 1)

    def output(self, node: ir.Node) -> None:
        """Let the node write integers. The rounding comes after a Relu or Clip, which it then replaces."""
        y = dataflow.after_clamps(node.outputs[0])
        if not is_quantized_already(y):
            self.quantized[y] = self._place_activation(y)
            self.quantized[y].uses = None

    def _place_activation(self, x: ir.Value) -> Placement:
        asked = self.plan.asked_of(dataflow.neighbours_of(x) if self.plan.settings else ())
        given = asked.activation_bits or self.options.activation_bits
        symmetric = self.options.symmetric if asked.symmetric is None else asked.symmetric
        grid = FLOAT8 if self.options.float8 else Grid(given or DEFAULT_BITS, False, symmetric, "onnx")
        is_free = given is None and self.conventions.mixes_activation_widths and not self.options.float8
        note = ""
        if x in self._wide and grid.num_bits < WIDE_BITS:
            grid, is_free, note = replace(grid, num_bits=WIDE_BITS), False, "a Softmax needs 16 bits"
        spec = QuantizationSpec(grid, range=self._range_of(x, grid), width_is_free=is_free)
        placement = Placement(f"{x.name}/act_quant", x, spec, [], note=note)
        if x in self.interface and grid.num_bits < _INTERFACE_BITS and asked.activation_bits is None:
            placement.spec = spec.with_bits(_INTERFACE_BITS)
            placement.note = "the model's inputs and outputs keep 8 bits"
        return self.plan.add(placement)

    def _range_of(self, x: ir.Value, grid: Grid) -> OwnRange | FixedRange:
        # The HTP imposes the scale of a Sigmoid on a HardSigmoid too.
        is_gate = self.conventions.lacks_floats and is_op(dataflow.origin_of(x), "HardSigmoid")
        if (known := dataflow.KNOWN_RANGES["Sigmoid"] if is_gate else dataflow.known_range(x)) is None:
            return OwnRange()
        if not self.target.binary_fixed_ranges:
            return FixedRange(*known)
        low, high = known
        top = high - (high - (-high if grid.signed else low)) / (1 << grid.num_bits)
        return FixedRange(-top if grid.signed else low, top)

    def weight(self, layer: ir.Node, weight: Weight, x: Grid | None) -> Placement:
        """Quantize a layer's weight, within the limits of all layers that share it. `x` is the input's grid."""
        placement = self.plan.placements.get(weight.value) or self._place_weight(weight)
        spec = placement.spec
        if is_op(layer, *self.target.unsigned_weights):
            spec = replace(spec, grid=Grid(spec.grid.num_bits, rounding="onnx"), granularity=PER_TENSOR)
        if spec.granularity.axis != weight.axis or (self.conventions.lacks_floats and needs_one_scale(layer)):
            spec = replace(spec, granularity=PER_TENSOR)
        if not self._reads_blocks(layer, weight):
            spec = replace(spec, granularity=Granularity(spec.granularity.axis))
        # onnxruntime's kernels for blocks never saturate.
        is_safe = spec.granularity.block_size is not None and self.conventions.runs_in_onnxruntime
        shape = array_of(weight.value).shape
        if self.target.saturates and not is_safe and can_saturate(layer, shape, spec.grid.num_bits, x):
            spec = spec.with_bits(SAFE_WEIGHT_BITS)
            placement.note = "8 bits could saturate on x86 without VNNI"
        placement.spec = spec
        return _read_by(placement, weight.reader, weight.reader_input)

    def _reads_blocks(self, layer: ir.Node, weight: Weight) -> bool:
        if self._has_tables_in_blocks:
            return is_op(layer, "Gather", "Gemm", "MatMul")
        return is_op(layer, "Gemm", "MatMul") and weight.reader is layer

    def _place_weight(self, weight: Weight) -> Placement:
        asked = self.plan.asked_of(dataflow.readers_of_weight(weight.value))
        given = asked.weight_bits or self.options.weight_bits
        is_float8 = self.options.float8 and weight.reader not in self.refused
        grid = FLOAT8 if is_float8 else Grid(given or DEFAULT_BITS, True, True, "onnx")
        granularity, note = self._granularity_of(weight)
        spec = QuantizationSpec(
            grid,
            PER_TENSOR if asked.per_channel is False else granularity,
            width_is_free=given is None and not self.options.float8 and 4 in self.target.weight_bits,
        )
        name = f"{weight.value.name}/weights_quant"
        return self.plan.add(Placement(name, weight.value, spec, [], is_weight=True, note=note))

    def _granularity_of(self, weight: Weight) -> tuple[Granularity, str]:
        """The weight's finest granularity, and a note if blocks were asked for and do not fit."""
        size, shape = self.options.block_size, array_of(weight.value).shape
        if size is None or weight.axis is None or len(shape) != 2:
            return Granularity(weight.axis), ""
        if self.conventions.fills_last_block or shape[1 - weight.axis] % size == 0:
            return Granularity(weight.axis, size), ""
        return Granularity(weight.axis), f"its inputs do not divide into blocks of {size}"

    def constant(self, node: ir.Node, index: int, like: Grid) -> Placement:
        """Let an operator that is no layer read a stored tensor as integers, beside an activation on that grid."""
        x, bits = input_of(node, index), like.num_bits
        if self.conventions.lacks_floats:
            is_factor = is_op(node, "Mul") or (is_op(node, *NORMALIZATIONS) and index == 1)
            bits = WIDE_BITS if is_factor and _is_uneven(array_of(x)) else max(bits, DEFAULT_BITS)
        if is_op(node, "PRelu") or (is_op(node, *NORMALIZATIONS) and not self.conventions.lacks_floats):
            bits = DEFAULT_BITS
        spec = QuantizationSpec(replace(like, num_bits=bits))
        new = Placement(f"{x.name}/weights_quant", x, spec, [], is_weight=True)
        return _read_by(self.plan.placements.get(x) or self.plan.add(new), node, index)

    def bias(self, layer: ir.Node, x: Placement | None, weight: Placement) -> None:
        """Plan the bias at the input's scale times the weight's, as the integer kernel adds it to its accumulator."""
        bias = optional_input(layer, BIAS)
        if x is None or bias is None or not is_learned(bias) or rank_of(bias) != 1:
            return
        # The channels of a grouped ConvTranspose share their weights' scales.
        weight_shape, axis = weight.tensor.shape or (), weight.spec.granularity.axis
        if axis is None or (bias.shape is not None and bias.shape[0] == weight_shape[axis]):
            self.plan.biases[layer] = DerivedSpec(x.tensor, weight.tensor, self.conventions.lacks_floats)


def _without_float8_kernel(graph: ir.Graph) -> dict[ir.Node, str]:
    found = {}
    for conv in (node for node in graph if is_op(node, "Conv", "ConvTranspose")):
        kernel = static_shape(input_of(conv, 1)) or ()
        if attribute(conv, "group", 1) > 1:
            found[conv] = "there is no float8 kernel for a grouped convolution"
        elif math.prod(kernel[2:]) > _LARGEST_FLOAT8_WINDOW:
            found[conv] = f"there is no float8 kernel for a window of over {_LARGEST_FLOAT8_WINDOW} elements"
    return found


def _is_uneven(factors: Array) -> bool:
    """Whether 8 bits would leave some of the factors few levels."""
    sizes = np.abs(factors[factors != 0])
    return bool(sizes.size and sizes.max() > _UNEVEN * sizes.min())


def _read_by(placement: Placement, node: ir.Node, index: int) -> Placement:
    assert placement.uses is not None
    placement.uses.append((node, index))
    return placement
