"""Matches a quantized graph to the float one, and records how each float node's inputs are quantized."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from quantize.diagnosis.layers import FoldedLayer, folded_layers
from quantize.diagnosis.row_scales import SCALE_ROWS
from quantize.diagnosis.stored_tensors import ActivationRounding, floats_of, sources_of, stored_of
from quantize.diagnosis.weight_matching import WeightMatcher, same_name
from quantize.graph.dataflow import clamp_bounds, only_moves_values
from quantize.planning.plan import Use
from rewrites.layers import BIAS
from rewrites.values import Array, attribute, input_of, is_op, optional_input, values_by_name

Chain = tuple[ActivationRounding, ...]

# Tools add and drop these freely, so they are looked through in both models and never matched.
_TRANSPARENT_OPS = ("Relu", "Clip", "Cast", "Identity", "QuantizeLinear", "DequantizeLinear")
_RESHAPING_OPS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


@dataclass
class Matching:
    """The correspondence of the two models. All keys belong to the float model, and twins to the quantized one."""

    layers: dict[ir.Node, FoldedLayer]
    twin_layers: dict[ir.Node, FoldedLayer] = field(default_factory=dict)
    twin_nodes: dict[ir.Node, ir.Node] = field(default_factory=dict)
    chains: dict[Use, Chain] = field(default_factory=dict)
    # For each layer, the factor of a Mul on its input that only the quantized model has.
    factors: dict[ir.Node, Array] = field(default_factory=dict)
    # The quantized model's nodes whose weights or rounded inputs have no place in the float model.
    unmatched: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Trace:
    """A tensor of the quantized model: its float counterpart, and the roundings, factor and clamp applied to that."""

    twin: ir.Value | None = None
    chain: Chain = ()
    factor: Array | None = None
    bounds: tuple[float, float] = (-np.inf, np.inf)
    shift: Array | None = None
    per_row: bool = False

    def rounded(self, rounding: ActivationRounding) -> "_Trace":
        if self.chain and self.chain[-1].key == rounding.key and self.chain[-1].factor is self.factor:
            return self
        added = replace(
            rounding.between(*self.bounds), factor=self.factor, shift=self.shift, per_row=self.per_row
        )
        return replace(self, chain=(*self.chain, added), bounds=(-np.inf, np.inf))


def before_transparent_ops(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and is_op(node, *_TRANSPARENT_OPS):
        value = input_of(node, 0)
    return value


def _uses_of(value: ir.Value | None) -> list[Use]:
    uses = [] if value is None else [(node, index) for node, index in value.uses()]
    for node, index in uses:
        if index == 0 and is_op(node, *_TRANSPARENT_OPS):
            uses += [(reader, place) for reader, place in node.outputs[0].uses()]
    return [(node, index) for node, index in uses if not is_op(node, *_TRANSPARENT_OPS)]


def match(original: ir.Graph, quantized: ir.Graph, results: dict[str, ir.Node]) -> Matching:
    """Match the graphs. `results` maps each compared output's name to the Identity that ends the float graph."""
    matcher = _Matcher(original, quantized)
    for node in quantized:
        if not sources_of(node.outputs[0]):
            matcher.visit(node)
    for value in quantized.outputs:
        if (result := results.get(value.name or "")) is not None:
            matcher.end(value, result)
    return matcher.finish()


class _Matcher:
    def __init__(self, original: ir.Graph, quantized: ir.Graph) -> None:
        self._found = Matching(folded_layers(original))
        self._layers, self._weight_matcher = (
            folded_layers(quantized),
            WeightMatcher(self._found.layers.values()),
        )
        self._named = values_by_name(original)
        self._traces = {value: _Trace(self._named.get(value.name or "")) for value in quantized.inputs}
        # For each node in a quantized layer's tail, this holds its input index, the matching float use, and the
        # float counterpart of its output.
        self._tails: dict[ir.Node, tuple[int, Use | None, ir.Value]] = {}
        # For each node that undoes a rescaling, this holds its input index. The rounding passes it.
        self._restoring: dict[ir.Node, int] = {}
        self._loose: list[tuple[ir.Node, _Trace]] = []

    def _trace(self, value: ir.Value | None) -> _Trace:
        return self._traces.get(value, _Trace()) if value is not None else _Trace()

    def _read(self, use: Use | None, value: ir.Value | None) -> None:
        if use is not None and (chain := self._trace(value).chain):
            self._found.chains[use] = chain

    def visit(self, node: ir.Node) -> None:
        if node in self._restoring:
            trace = self._trace(node.inputs[self._restoring[node]])
            self._traces[node.outputs[0]] = _Trace(trace.twin, trace.chain)
        elif node in self._tails:
            index, use, twin = self._tails[node]
            self._read(use, node.inputs[index])
            self._traces[node.outputs[0]] = _Trace(twin)
        elif (passed := self._passed_on(node)) is not None:
            self._traces[node.outputs[0]] = passed
        elif not is_op(node, "Shape", "Size", "ArgMax") and not (
            self._visit_layer(self._layers[node]) if node in self._layers else self._visit_other(node)
        ):
            self._visit_unmatched(node)

    def _passed_on(self, node: ir.Node) -> _Trace | None:
        trace = self._trace(optional_input(node, 0))
        if is_op(node, SCALE_ROWS):
            return replace(trace, per_row=True)
        if is_op(node, "DynamicQuantizeLinear"):
            return trace.rounded(ActivationRounding())
        if is_op(node, "QuantizeLinear"):
            return None if (rounding := ActivationRounding.of(node)) is None else trace.rounded(rounding)
        if is_op(node, "Clip") and (bounds := clamp_bounds(node)) is not None:
            if not trace.chain:
                return replace(trace, bounds=bounds)
            on_levels = any(stored_of(bound).dtype.is_integer() for bound in node.inputs[1:] if bound)
            *before, last = trace.chain
            return replace(
                trace, chain=(*before, (last.between_levels if on_levels else last.between)(*bounds))
            )
        if is_op(node, "Cast") and not ir.DataType(attribute(node, "to")).is_floating_point():
            return _Trace(trace.twin)
        hides = is_op(node, "Dropout", *_TRANSPARENT_OPS) or (is_op(node, "Sum") and len(node.inputs) == 1)
        return trace if hides else None

    def _visit_layer(self, layer: FoldedLayer) -> bool:
        trace = self._trace(layer.data)
        original = self._weight_matcher.claim(layer, [node for node, _ in _uses_of(trace.twin)])
        if original is None:
            return False
        self._found.twin_layers[original.node], self._found.twin_nodes[original.node] = layer, layer.node
        self._read((original.node, 1 - original.weight_index), layer.data)
        if trace.factor is not None:
            self._found.factors[original.node] = trace.factor
        self._pair_tails(layer, original)
        return True

    def _pair_tails(self, layer: FoldedLayer, original: FoldedLayer) -> None:
        """Match the layers' tails. A tool may fold one away or split a bias off; other nodes are cut from the tail."""
        allowed = Counter(affine.node.op_type for affine in original.tail)
        if optional_input(layer.node, BIAS) is None:
            allowed["Add"] += bool(optional_input(original.node, BIAS) or allowed["BatchNormalization"])
        layer.restoring = _restoring_nodes(layer, allowed)
        for count, affine in enumerate(layer.tail[layer.restoring :], layer.restoring):
            allowed[affine.node.op_type] -= 1
            if allowed[affine.node.op_type] < 0:
                del layer.tail[count:]
        restoring, rest = layer.tail[: layer.restoring], layer.tail[layer.restoring :]
        trace = _Trace(original.end)
        if restoring:
            factor = (1 / restoring[0].gain).reshape(layer.channel_shape)
            shift = -restoring[-1].shift.reshape(-1, *factor.shape[1:]) * factor
            trace = _Trace(original.end, factor=factor, shift=shift)
        self._traces[layer.node.outputs[0]] = trace
        self._restoring |= {affine.node: affine.position for affine in restoring}
        likes = original.tail
        if not any(is_op(affine.node, "BatchNormalization") for affine in rest):
            likes = [affine for affine in likes if not is_op(affine.node, "BatchNormalization")]
        for count, affine in enumerate(rest):
            like = likes[count] if count < len(likes) else None
            use = (like.node, like.position) if like and like.node.op_type == affine.node.op_type else None
            self._tails[affine.node] = affine.position, use, original.end

    def _visit_other(self, node: ir.Node) -> bool:
        twins = [self._trace(value).twin for value in node.inputs]
        named = self._named_like(node.outputs[0])
        near = [reader for twin in twins for reader, _ in _uses_of(twin)]
        fitting = [each for each in (*near, named and named.producer()) if each and self._fits(node, each)]
        original = next((each for each in fitting if same_name(node, each)), None) or next(
            (each for each in fitting if _reads(each, twins)), None
        )
        if original is None:
            return False
        self._found.twin_nodes[original] = node
        chain = self._trace(node.inputs[0]).chain if node.inputs else ()
        # Rounding commutes with moving values, so it is attributed to the next node that computes with them.
        carried = only_moves_values(original) and all(
            each.factor is None and each.per_tensor is not None for each in chain
        )
        for index, value in enumerate(node.inputs[: len(original.inputs)]):
            self._read(None if carried else (original, index), value)
        for value, twin in zip(node.outputs, original.outputs, strict=False):
            self._traces[value] = _Trace(twin, chain if carried else ())
        return True

    def _fits(self, node: ir.Node, original: ir.Node) -> bool:
        if original in self._found.twin_nodes or original in self._found.layers:
            return False
        # The number of inputs may differ, as a newer opset may have made an attribute an input.
        if node.op_type != original.op_type:
            return False
        return not is_op(node, "Mul") or all(map(_same_constant, node.inputs, original.inputs))

    def _named_like(self, value: ir.Value) -> ir.Value | None:
        return self._named.get((value.name or "").removesuffix("_quantized"))

    def _visit_unmatched(self, node: ir.Node) -> None:
        trace, y = self._trace(optional_input(node, 0)), node.outputs[0]
        if is_op(node, *_RESHAPING_OPS):
            self._traces[y] = trace
        elif (
            is_op(node, "Mul", "Div")
            and (constant := floats_of(node.inputs[1])) is not None
            and (constant > 0).all()
        ):
            factor = constant if is_op(node, "Mul") else 1 / constant
            self._traces[y] = _Trace(
                trace.twin, trace.chain, factor * (1 if trace.factor is None else trace.factor)
            )
        else:
            self._loose += [(node, each) for each in map(self._trace, node.inputs) if each.chain]
            if node in self._layers:
                self._found.unmatched.append(node.name or "")
            twin = self._named_like(y)
            self._traces[y] = _Trace(twin and before_transparent_ops(twin))

    def end(self, value: ir.Value, result: ir.Node) -> None:
        while (
            not self._trace(value).chain
            and (node := value.producer())
            and is_op(node, "ArgMax", *_TRANSPARENT_OPS)
        ):
            value = input_of(node, 0)
        self._read((result, 0), value)

    def finish(self) -> Matching:
        """Return the matching. A fused or split node has no twin, so it gets the roundings of what replaced it."""
        found = self._found
        for node, trace in self._loose:
            uses = [use for use in _uses_of(trace.twin) if use[0] not in found.twin_nodes]
            uses = [use for use in uses if use[0].graph is (trace.twin and trace.twin.graph)]
            found.chains |= {use: trace.chain for use in uses if not is_op(use[0], "Shape", "Size")}
            if not uses:
                found.unmatched.append(node.name or "")
        found.unmatched = list(dict.fromkeys(found.unmatched))
        return found


def _restoring_nodes(layer: FoldedLayer, allowed: Counter[str]) -> int:
    """Count the Mul and the Add, if the float model has no such, that follow a convolution's quantized result."""
    if not layer.is_spatial or not layer.tail:
        return 0
    kinds, first = [affine.node.op_type for affine in layer.tail], layer.tail[0]
    is_rounded = is_op(input_of(first.node, first.position).producer(), "DequantizeLinear")
    by_channel = first.gain.size == layer.channel_shape[0] and (first.gain > 0).all()
    if not (is_rounded and by_channel and kinds[0] == "Mul" and kinds.count("Mul") > allowed["Mul"]):
        return 0
    return 2 if kinds[1:2] == ["Add"] and kinds.count("Add") > allowed["Add"] else 1


def _reads(original: ir.Node, twins: list[ir.Value | None]) -> bool:
    pairs = zip(twins, original.inputs, strict=False)
    agree = [
        value is not None and before_transparent_ops(value) is twin
        for twin, value in pairs
        if twin is not None
    ]
    return bool(agree) and all(agree)


def _same_constant(first: ir.Value | None, second: ir.Value | None) -> bool:
    a, b = floats_of(first), floats_of(second)
    if a is None or b is None:
        return a is b
    return a.size == b.size and np.allclose(a.ravel(), b.ravel(), atol=0.1 * np.abs(b).max(initial=0))
