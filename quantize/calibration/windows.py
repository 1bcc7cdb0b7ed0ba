"""The rows of a layer's input that its correction samples. They are lists of pixels, and are not copied out."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from quantize.calibration.layers import CorrectableLayer
from quantize.graph.roles import positions_in
from quantize.runtime.cpu.backend import CpuBackend
from rewrites.builder import Builder
from rewrites.program import Program
from rewrites.values import Array

# A batch of a layer's inputs in the float and in the quantized model, and which of its tokens are real.
LayerInputs = tuple[Array, Array, Array | None]

# Batches with fewer pixels are joined, as adding to a covariance would take longer than computing what to add.
_PIXELS_AT_ONCE = 1024
_ELEMENTS_IN_CACHE = 1 << 18
_OPSET, _IR_VERSION = 17, 8


@dataclass(frozen=True)
class Windows:
    """Row i holds the pixels `places[i]`, channel by channel. The pixel at -1 is padding."""

    pixels: Array
    places: Array

    def __len__(self) -> int:
        return len(self.places)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        starts = np.cumsum([0, *(len(each.pixels) for each in parts[:-1])])
        offsets = np.repeat(starts, [len(each) for each in parts])[:, None]
        places = _shifted(np.concatenate([each.places for each in parts]), offsets)
        return cls(np.concatenate([each.pixels for each in parts]), places)

    def every(self, stride: int) -> Self:
        return replace(self, places=self.places[::stride])

    def _taps(self) -> Array:
        taps: Array = self.pixels.take(self.places, axis=0)
        taps[self.places < 0] = 0
        return taps

    def rows(self, groups: int) -> Array:
        """Copy them out as [groups, rows, inputs]."""
        by_group = self._taps().reshape(*self.places.shape, groups, -1).transpose(2, 0, 3, 1)
        return np.ascontiguousarray(by_group).reshape(groups, len(self), -1)

    def outputs(self, weights: Array) -> Array:
        """Return their products with weights of shape [groups, outputs, inputs], as [groups, rows, outputs]."""
        if weights.shape[:2] != (self.pixels.shape[1], 1):
            return self.rows(len(weights)) @ weights.mT
        # A depthwise layer is several times faster in the layout that the pixels have, and within the cache.
        by_tap = np.ascontiguousarray(weights[:, 0].T)
        step = max(_ELEMENTS_IN_CACHE // by_tap.size, 1)
        parts = (replace(self, places=self.places[row : row + step]) for row in range(0, len(self), step))
        return np.concatenate([np.einsum("rtg,tg->rg", each._taps(), by_tap) for each in parts]).T[..., None]

    def moments_about(self, origin: Array, threads: int, products: Array | None = None) -> Array:
        """Return the sums of the rows less `origin`, both [groups, inputs], and add their products in place.

        docs/operators.md has the layout of the products, under AddWindowMoments.
        """
        sums = np.zeros(origin.shape)
        products = np.zeros((len(origin), 0, 0, 0), np.float32) if products is None else products
        assert products.flags.c_contiguous
        by_tap = origin.reshape(-1, self.places.shape[1]).T
        feeds = {"pixels": self.pixels, "places": self.places, "origin": by_tap}
        _moments_program(threads).run(feeds | {"sums": sums, "products": products})
        return sums


def _shifted(places: Array, offsets: Array) -> Array:
    return np.where(places < 0, -1, places + offsets)


@functools.cache
def _moments_program(threads: int) -> Program:
    types = dict.fromkeys(("pixels", "places", "origin", "sums", "products"), ir.DataType.FLOAT)
    types |= {"places": ir.DataType.INT64, "sums": ir.DataType.DOUBLE}
    inputs = [ir.val(name, dtype) for name, dtype in types.items()]
    op = Builder(ir.Graph(inputs, [], nodes=[], opset_imports={"": _OPSET}, name="moments"))
    op.graph.outputs.extend(op.custom("AddWindowMoments", *inputs, like=inputs[:1]).outputs)
    return CpuBackend(threads).open(ir.Model(op.graph, ir_version=_IR_VERSION))


def sampled_windows(
    layer: CorrectableLayer, batches: Iterable[LayerInputs], quota: int, rng: np.random.Generator
) -> Iterator[tuple[Windows, Windows, int]]:
    """Yield the same random rows of both models, at most `quota` of each batch, and how many batches they span."""
    waiting: list[tuple[Windows, Windows]] = []
    places_for = functools.lru_cache(1)(layer.places)
    for exact, rounded, mask in batches:
        if not exact.size:
            continue
        pixels, places = layer.pixels(exact), places_for(exact.shape)
        # A product's rows count as samples of one pixel.
        per_sample = math.prod(exact.shape[2:]) if layer.is_conv else 1
        real = None if layer.is_conv else positions_in(exact, mask)
        picked = np.arange(len(pixels) // per_sample * len(places)) if real is None else np.flatnonzero(real)
        if len(picked) > quota:
            picked = np.sort(rng.choice(picked, quota, replace=False, shuffle=False))
        if len(picked):
            samples, positions = np.divmod(picked, len(places))
            chosen = _shifted(places[positions], samples[:, None] * per_sample)
            waiting.append((Windows(pixels, chosen), Windows(layer.pixels(rounded), chosen)))
        if sum(len(each.pixels) for each, _ in waiting) >= _PIXELS_AT_ONCE:
            yield _joined_pairs(waiting)
            waiting = []
    if waiting:
        yield _joined_pairs(waiting)


def _joined_pairs(pairs: list[tuple[Windows, Windows]]) -> tuple[Windows, Windows, int]:
    exact, rounded = zip(*pairs, strict=True)
    return Windows.joined(exact), Windows.joined(rounded), len(pairs)
