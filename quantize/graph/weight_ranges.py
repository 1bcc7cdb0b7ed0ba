"""The weights that quantizers read, and their ranges."""

from collections.abc import Container, Iterator

import numpy as np
import onnx_ir as ir

from quantize.graph.modes import float_model
from quantize.graph.quantizer import Quantizer, quantizers_in
from quantize.operators.grid import NUMPY
from quantize.operators.op_types import LAST_VALUE
from quantize.runtime.backend import Backend
from rewrites.errors import QuantizeError
from rewrites.values import Array, array_of, name_of


def quantized_weights(
    model: ir.Model, only: Container[Quantizer] | None = None
) -> Iterator[tuple[Quantizer, Array]]:
    """Each weight quantizer that has variables, with the numbers that it reads."""
    quantizers = [q for q in quantizers_in(model.graph) if q.is_weight and not q.is_fixed]
    quantizers = [q for q in quantizers if only is None or q in only]
    results: dict[ir.Value, Array] = {}
    if computed := [q.source for q in quantizers if not q.source.is_initializer()]:
        constants = float_model(model, original=False, outputs=list(map(name_of, computed)))
        constants.graph.inputs.clear()
        results = dict(zip(computed, Backend().open(constants).run({}).values(), strict=True))
    for quantizer in quantizers:
        weight = results[quantizer.source] if quantizer.source in results else array_of(quantizer.source)
        yield quantizer, weight if (blocks := quantizer.blocks) is None else blocks.rows(weight)


def by_channel(array: Array, axis: int | None) -> Array:
    """The array with a row for each channel."""
    return (
        array.reshape(1, -1) if axis is None else np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
    )


def full_range(quantizer: Quantizer, weight: Array) -> tuple[Array, Array]:
    """The range that the quantizer would observe, as vectors."""
    others = tuple(
        a for a in range(weight.ndim) if quantizer.axis is None or a != quantizer.axis % weight.ndim
    )
    least, greatest = (np.atleast_1d(reduce(weight, others, initial=0)) for reduce in (np.min, np.max))
    if not (np.isfinite(least).all() and np.isfinite(greatest).all()):
        raise QuantizeError(f"the weight '{quantizer.x.name}' holds NaN or infinity; repair the float model")
    return quantizer.grid.covering(NUMPY, least, greatest)


def refresh_weight_ranges(model: ir.Model) -> None:
    """Store the current range of each observed weight. The range from a training step predates its update."""
    observed = {q for q in quantizers_in(model.graph) if q.is_observed and q.node.op_type == LAST_VALUE}
    for quantizer, weight in quantized_weights(model, observed):
        quantizer.set_range(*full_range(quantizer, weight))
