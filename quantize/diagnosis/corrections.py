"""Tells a layer's own rounding from what calibration or training changed in it to make up for other layers.

A corrected bias cancels the mean error of all layers before it, and refitted weights cancel more. Alone in the
float model, where there is nothing to cancel, they would be errors. So such a layer is ablated with the file's
weights or the nearest levels, whichever suit exact inputs better, and with the bias that cancels its own error.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantize.data import Batch
from quantize.diagnosis.files import FloatModel
from quantize.diagnosis.layers import FoldedLayer
from quantize.diagnosis.parts import Part
from quantize.diagnosis.rescaling import Rescaling
from quantize.diagnosis.rounding import Shapes, round_in_turn
from quantize.diagnosis.stored_tensors import stored_of
from quantize.runtime.backend import Backend
from rewrites.builder import Builder
from rewrites.editing import keep_outputs
from rewrites.values import Array, input_of, name_of

# Weights that lie this many steps from the float ones, with this share of their energy, are simply other weights.
_MOST_STEPS, _MOST_ENERGY = 1.5, 0.1
# Ties, and the error of the estimated factors, move up to this share of the weights off their nearest level.
_STRAY_LEVELS = 0.05
# Folding a normalization in float32 moves a bias by less than this share of the largest.
_FLOAT_ERROR = 1e-4


@dataclass(frozen=True)
class Correction:
    """What the ablation of a corrected layer uses in place of the file's parameters."""

    nearest_levels: bool
    bias_error: Array


def weight_for(part: Part, rescaling: Rescaling, nearest_levels: bool) -> Array:
    """Return the file's weight, or the nearest levels on its grid, in the float model's layout and units."""
    assert part.layer is not None
    assert part.twin_layer is not None
    stored, factors = part.twin_layer.stored(), rescaling.weight_factors(part.layer)
    weight = stored_of(input_of(part.node, part.layer.weight_index)).values().copy()
    matrices = part.layer.layout.as_matrices(weight)
    theirs = stored.nearest(matrices * factors) if nearest_levels else stored
    np.divide(theirs.values(), factors, out=matrices, where=factors != 0)
    return weight


def find_corrections(
    reference: FloatModel,
    parts: list[Part],
    rescaling: Rescaling,
    shapes: Shapes,
    batches: list[Batch],
    threads: int,
) -> dict[Part, Correction]:
    """Return an entry for each layer whose weights or bias differ from float by more than their rounding."""
    candidates = {part: found for part in parts if (found := _candidates(part, rescaling))}
    if not candidates:
        return {}
    copy = reference.model.clone()
    op, copies = Builder(copy.graph, "alone"), dict(zip(reference.model.graph, copy.graph, strict=True))
    errors = {
        (part, nearest): _add_own_error(op, part, copies[part.node], nearest, rescaling, shapes)
        for part, choices in candidates.items()
        for nearest in choices
    }
    keep_outputs(copy.graph, list(errors.values()))
    copy.graph.sort()
    program, moments = Backend(threads).open(copy), {key: _Moments() for key in errors}
    for batch in batches:
        results = program.run(batch.inputs)
        for key, value in errors.items():
            error = results[name_of(value)]
            moments[key].add(error, key[0], reference.roles.real_positions(batch.inputs, error))
    return {part: _best(part, moments, choices, rescaling) for part, choices in candidates.items()}


def _candidates(part: Part, rescaling: Rescaling) -> list[bool]:
    """Return the values of `nearest_levels` to try. There are none if the layer is not corrected."""
    layer, twin = part.layer, part.twin_layer
    if layer is None or twin is None or layer.is_table:
        return []
    stored, exact = twin.stored(), layer.stored().values() * rescaling.weight_factors(layer)
    residual = np.square(stored.values() - exact)
    steps = np.inf if stored.scale is None else np.sqrt(np.mean(residual / np.square(stored.scale)))
    if not (steps <= _MOST_STEPS or residual.sum() <= _MOST_ENERGY * np.square(exact).sum()):
        return []
    if np.mean(stored.nearest(exact).levels != stored.levels) > _STRAY_LEVELS:
        return [False, True]
    return [False] if _has_other_bias(layer, twin, rescaling) else []


def _has_other_bias(layer: FoldedLayer, twin: FoldedLayer, rescaling: Rescaling) -> bool:
    slack = rescaling.bias_step(layer) + _FLOAT_ERROR * np.abs(layer.gain_and_bias()[1]).max()
    return twin.has_bias and bool((np.abs(rescaling.bias_error(layer)) > slack).any())


def _add_own_error(
    op: Builder, part: Part, node: ir.Node, nearest_levels: bool, rescaling: Rescaling, shapes: Shapes
) -> ir.Value:
    """Add an output with the error that the layer makes on exact inputs. `node` is its copy in that graph."""
    x, chain = input_of(node, 0), part.chains.get((part.node, 0))
    if chain:
        x = round_in_turn(op, x, input_of(part.node, 0), chain, rescaling, shapes)
    weight = op.initializer("weight", weight_for(part, rescaling, nearest_levels))
    attributes = {name: each.value for name, each in node.attributes.items()}
    alone = op.node(node.op_type, x, weight, *node.inputs[2:], **attributes).outputs[0]
    return op.output("error", op.Sub(alone, node.outputs[0]))


class _Moments:
    """The sum of an error for each channel, and the sum of its squares."""

    def __init__(self) -> None:
        self.count, self.sums, self.energy = 0, np.zeros(()), 0.0

    def add(self, error: Array, part: Part, real: Array | None) -> None:
        assert part.layer is not None
        if part.layer.is_spatial:
            error = np.moveaxis(error, 1, -1)
        elif real is not None:
            error = error[real[..., 0]]
        axes = tuple(range(error.ndim - 1))
        self.count += error.size // error.shape[-1]
        self.sums = self.sums + error.sum(axes, dtype=np.float64)
        self.energy += float(np.square(error).sum(dtype=np.float64))

    def mean(self) -> Array:
        # The mean of one row would be its whole error.
        return self.sums / self.count if self.count > 1 else np.zeros_like(self.sums)


def _best(
    part: Part, moments: Mapping[tuple[Part, bool], _Moments], choices: list[bool], rescaling: Rescaling
) -> Correction:
    layer, twin = part.layer, part.twin_layer
    assert layer is not None
    assert twin is not None
    centres = _has_other_bias(layer, twin, rescaling)

    def left(nearest: bool) -> float:
        found = moments[part, nearest]
        return found.energy - centres * found.count * float(np.square(found.mean()).sum())

    nearest = min(choices, key=left)
    if not centres:
        return Correction(nearest, rescaling.bias_error(layer))
    error = -moments[part, nearest].mean() * layer.tail_gain()
    return Correction(nearest, error.astype(np.float32).reshape(layer.channel_shape))
