"""Finds the channels that a tool rescaled, so that this is not taken for error.

Equalization multiplies a tensor's channels by s in the layers that write it, and divides by s in those that
read it: `quantized weight = float weight * s_out / s_in`. A factor that no reader undoes is error after all.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from quantize.diagnosis.layers import FoldedLayer
from quantize.diagnosis.matching import Matching
from quantize.diagnosis.stored_tensors import sources_of
from quantize.graph.regions import Region, may_commute_with_scaling, regions_in, scaled_inputs
from rewrites.values import Array, is_op

_ROWS, _COLUMNS = (2, 3), (1, 3)
# Factors count if they reduce the residual this many times more than chance would, and some |log| is this large.
_SIGNIFICANT, _LEAST_LOG_FACTOR = 4, 0.1
_WIDEST_FACTOR = 1e6
# Where no writer confirms the factors, they must leave at most this share of the residual, over this many rows.
_UNCONFIRMED_RESIDUAL, _FEWEST_ROWS = 0.25, 8


def _may_pass_factors(node: ir.Node) -> bool:
    """Whether channel factors may pass the node. A constant addend stops them, even behind a DequantizeLinear."""
    return may_commute_with_scaling(node) and not any(map(sources_of, scaled_inputs(node)))


def _fit(got: Array, wanted: Array, axes: tuple[int, int]) -> Array:
    """Return the least-squares factor for each row or column that brings `wanted` nearest to `got`."""
    with np.errstate(all="ignore"):
        factors = (got * wanted).sum(axes, keepdims=True) / np.square(wanted).sum(axes, keepdims=True)
    return np.where((factors > 1 / _WIDEST_FACTOR) & (factors < _WIDEST_FACTOR), factors, np.float32(1))


def _residual(got: Array, wanted: Array) -> float:
    return float(np.square(got - wanted).sum(dtype=np.float64))


def _repeated(factors: Array, count: int) -> Array:
    """Repeat each channel's factor for the features that flattening makes of it. All ones if they do not divide."""
    return np.ones(count, np.float32) if count % len(factors) else factors.repeat(count // len(factors))


class Rescaling:
    """For each float tensor, the per-channel factors by which its quantized counterpart is larger."""

    def __init__(self, graph: ir.Graph, matching: Matching) -> None:
        self._matching = matching
        layers = {
            node: layer
            for node, layer in matching.layers.items()
            if node in matching.twin_layers and not layer.is_table
        }
        ends = {layer.end for layer in layers.values()}
        readers = {*layers, *(node for node in graph if is_op(node, "Shape"))}
        regions = regions_in(graph, _may_pass_factors, ends, readers)
        self._regions = {tensor: region for region in regions for tensor in region.tensors}
        self._readers: dict[Region, list[FoldedLayer]] = {region: [] for region in regions}
        for layer in layers.values():
            self._readers[self._regions[layer.data]].append(layer)
        self._decided: set[Region] = set()
        # Each entry holds the factors and the channel axis.
        self._factors: dict[ir.Value, tuple[Array, int]] = {}
        for layer in layers.values():
            self._decide_input(layer)
            self._decide_output(layer)

    def of_tensor(self, tensor: ir.Value, shape: tuple[int, ...]) -> Array:
        """Return the tensor's factors, shaped to broadcast against it."""
        if tensor not in self._factors or len(shape) < 2:
            return np.ones((), np.float32)
        factors, axis = self._factors[tensor]
        return _repeated(factors, shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))

    def touches(self, layer: FoldedLayer) -> bool:
        twin = self._matching.twin_layers.get(layer.node)
        has_own_mul = layer.node in self._matching.factors or bool(twin and twin.restoring)
        return has_own_mul or layer.data in self._factors or layer.end in self._factors

    def weight_factors(self, layer: FoldedLayer) -> Array:
        """Return the expected ratio of the quantized weight to the float one. It is 0 where any weight would do."""
        if layer.is_table:
            return np.ones((), np.float32)
        ours, theirs = (each.gain_and_bias()[0] for each in (layer, self._matching.twin_layers[layer.node]))
        gain = np.divide(ours, theirs, out=np.zeros_like(ours), where=theirs != 0)
        factors: Array = layer.by_row(gain * self._of_output(layer)) / layer.by_column(self._of_input(layer))
        return factors

    def bias_error(self, layer: FoldedLayer) -> Array:
        """By how much the quantized layer's bias exceeds the float one's, in the float model's units."""
        ours, theirs = (each.gain_and_bias()[1] for each in (layer, self._matching.twin_layers[layer.node]))
        error: Array = theirs / self._of_output(layer) - ours
        return error.reshape(layer.channel_shape)

    def bias_step(self, layer: FoldedLayer) -> Array:
        """The step to which the quantized layer's bias is rounded, in the float model's units."""
        step: Array = self._matching.twin_layers[layer.node].bias_step() / self._of_output(layer)
        return step.reshape(layer.channel_shape)

    def _vector(self, tensor: ir.Value, count: int) -> Array:
        return _repeated(
            self._factors[tensor][0] if tensor in self._factors else np.ones(1, np.float32), count
        )

    def _of_output(self, layer: FoldedLayer) -> Array:
        return self._vector(layer.end, layer.channel_shape[0])

    def _of_input(self, layer: FoldedLayer) -> Array:
        groups, _, inputs, _ = layer.shape
        factor = self._matching.factors.get(layer.node, np.ones(1, np.float32))
        factors: Array = self._vector(layer.data, groups * inputs) * _repeated(
            factor.ravel(), groups * inputs
        )
        return factors

    def _weights(self, layer: FoldedLayer) -> tuple[Array, Array]:
        """Return the quantized weight and its expected value under the factors so far, with normalized rows."""
        got = self._matching.twin_layers[layer.node].stored().values()
        sizes = np.abs(got).max(_ROWS, keepdims=True)
        sizes[sizes == 0] = np.inf
        return got / sizes, layer.stored().values() * (self.weight_factors(layer) / sizes)

    def _set(self, tensors: Iterable[ir.Value], factors: Array, layer: FoldedLayer) -> None:
        self._factors.update(dict.fromkeys(tensors, (factors.ravel(), 1 if layer.is_spatial else -1)))

    def _decide_input(self, layer: FoldedLayer) -> None:
        """Fit the layer's input factors from its weight alone, as they may have been folded into a normalization."""
        if (
            self._regions[layer.data].is_closed
            or layer.data in self._factors
            or layer.data.producer() is None
        ):
            return
        got, wanted = self._weights(layer)
        factors = _fit(got, wanted, _COLUMNS)
        # The columns would also take up the common part of factors on the rows, if the result may have those.
        rival = wanted * _fit(got, wanted, _ROWS) if self._regions[layer.end].is_closed else wanted
        decisive = _residual(got, wanted * factors) < _UNCONFIRMED_RESIDUAL * _residual(got, rival)
        if decisive and layer.shape[1] >= _FEWEST_ROWS and _explains(got, wanted, factors):
            self._set({layer.data}, 1 / factors, layer)

    def _decide_output(self, writer: FoldedLayer) -> None:
        region = self._regions[writer.end]
        if region.is_closed and region not in self._decided:
            self._decided.add(region)
            got, wanted = self._weights(writer)
            factors = _fit(got, wanted, _ROWS)
            agreed = (
                self._agreed(region, factors.ravel(), writer) if _explains(got, wanted, factors) else None
            )
            if agreed is not None:
                self._set(region.tensors, agreed, writer)
        if writer.tail and writer.end in self._factors:
            self._factors[writer.node.outputs[0]] = self._factors[writer.end]

    def _agreed(self, region: Region, factors: Array, writer: FoldedLayer) -> Array | None:
        """Return the factors if the readers undo them, as estimated from the layer with most weights per channel."""
        most = writer.shape[2] * writer.shape[3]
        for reader in self._readers[region]:
            groups, outputs, inputs, taps = reader.shape
            if inputs == 1:  # This layer's own rows absorb any factor, so the next region decides.
                if not self._regions[reader.end].is_closed:
                    got, wanted = self._weights(reader)
                    undone = wanted / reader.by_column(_repeated(factors, groups))
                    return factors if _residual(got, undone) < _residual(got, wanted) else None
                continue
            got, wanted = self._weights(reader)
            undone = wanted / reader.by_column(_repeated(factors, groups * inputs))
            plain, undone = (each * _fit(got, each, _ROWS) for each in (wanted, undone))
            if _residual(got, undone) >= _residual(got, plain):
                return None
            if groups * inputs == len(factors) and outputs * taps > most:
                most, factors = outputs * taps, factors / _fit(got, undone, _COLUMNS).ravel()
        return factors


def _explains(got: Array, wanted: Array, factors: Array) -> bool:
    before, after = _residual(got, wanted), _residual(got, wanted * factors)
    significant = (before - after) * max(got.size - factors.size, 1) > _SIGNIFICANT * after * factors.size
    return significant and np.abs(np.log(factors)).max() > _LEAST_LOG_FACTOR
