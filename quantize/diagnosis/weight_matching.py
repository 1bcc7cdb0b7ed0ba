"""Finds the float layer that a quantized one came from. Names help, but the weights decide."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from quantize.diagnosis.layers import FoldedLayer
from rewrites.values import Array

_CORNER = (slice(32), slice(32), slice(64), slice(9))
# Tools keep the order of layers, roughly, so a large model needs no search among all.
_MOST_CANDIDATES = 256
# A matching name or input adds this much to the correlation of the weights. Either is enough alone.
_SAME_NAME, _SAME_INPUT, _ENOUGH = 0.6, 0.6, 0.45


def same_name(quantized: ir.Node, original: ir.Node) -> bool:
    """Whether the names match, apart from the suffix that onnxruntime's quantizer adds."""
    return (quantized.name or "").removesuffix("_quant").removesuffix("_Q4") == original.name


def _kind(layer: FoldedLayer) -> tuple[object, ...]:
    return layer.node.op_type.replace("Gemm", "MatMul"), layer.shape


def _unit_signs(corner: Array) -> Array:
    """Return the weights' signs as a unit vector. Neither rescaling channels nor rounding flips a sign."""
    signs = np.sign(np.nan_to_num(corner)).ravel()
    unit: Array = signs / (np.linalg.norm(signs) or 1)
    return unit


def _corner(layer: FoldedLayer) -> Array:
    return layer.stored().rearranged(lambda array: array[_CORNER]).values()


class WeightMatcher:
    """Matches quantized layers to float layers, each float layer at most once."""

    def __init__(self, layers: Iterable[FoldedLayer]) -> None:
        self._by_kind: dict[tuple[object, ...], dict[ir.Node, FoldedLayer]] = defaultdict(dict)
        self._signs: dict[FoldedLayer, Array] = {}
        for layer in layers:
            self._by_kind[_kind(layer)][layer.node] = layer
            corner, gain = _corner(layer), layer.by_row(layer.gain_and_bias()[0])[_CORNER]
            # Folding a batch normalization may flip rows.
            self._signs[layer] = np.stack([_unit_signs(corner), _unit_signs(corner * gain)])

    def claim(self, quantized: FoldedLayer, readers: Collection[ir.Node]) -> FoldedLayer | None:
        """Take the best matching float layer, if any. `readers` are the float nodes known to read the same tensor."""
        waiting, signs = self._by_kind[_kind(quantized)], _unit_signs(_corner(quantized))

        def score(node: ir.Node) -> float:
            clues = _SAME_NAME * same_name(quantized.node, node) + _SAME_INPUT * (node in readers)
            return float((self._signs[waiting[node]] @ signs).max()) + clues

        candidates = [
            *(node for node in readers if node in waiting),
            *itertools.islice(waiting, _MOST_CANDIDATES),
        ]
        best = max(candidates, key=score, default=None)
        return waiting.pop(best) if best is not None and score(best) >= _ENOUGH else None
