"""Finds the few samples that are far larger than the rest, such as one with a marker for a missing value."""

import logging
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantize.calibration.source import Source
from quantize.graph.modes import float_model
from rewrites.builder import Builder
from rewrites.editing import keep_outputs
from rewrites.errors import first_few
from rewrites.layers import LINEAR_OPS
from rewrites.topology import reads
from rewrites.values import input_of, is_op, name_of, required_inputs

logger = logging.getLogger("onnx_qat")

# An outlier is this many times as large as all samples but two, or but this share. More are part of the data.
_FACTOR, _SHARE = 4, 0.01
_FEWEST_SAMPLES = 10
# An odd input shows in what the first layers read, and the rest of the model need not run.
_DEPTH = 1


def without_outliers(model: ir.Model, source: Source) -> Source:
    """Return the source without them, as one would set the ranges and the corrections for all other samples."""
    tensors = _early_layer_inputs(model.graph)
    if len(source.indices) < _FEWEST_SAMPLES or not tensors:
        return source
    probe = float_model(model, original=False, outputs=tensors)
    op = Builder(probe.graph, "peak")
    keep_outputs(probe.graph, [op.reduce("ReduceMax", op.Abs(x)) for x in probe.graph.outputs])
    program = source.backend.open(probe)
    own = [
        list(program.run(next(source.samples.batches([index], 1)).inputs).values())
        for index in source.ranks.share_of(source.indices)
    ]
    peaks = np.array([row for rows in source.ranks.gather(own) for row in rows], np.float64)
    usual = np.sort(peaks, axis=0)[-1 - max(int(_SHARE * len(peaks)), 2)]
    # A tensor that is mostly 0 has no usual size. Numbers that are not finite are refused later.
    odd = ((peaks > _FACTOR * usual) & (usual > 0) & np.isfinite(peaks)).any(axis=1)
    if not odd.any():
        return source
    logger.warning(
        "calibration leaves out the samples %s, whose numbers are over %d times the usual size; "
        "the export clips such numbers",
        first_few([str(index) for index in np.compress(odd, source.indices)]),
        _FACTOR,
    )
    return replace(source, indices=np.compress(~odd, source.indices).tolist())


def _early_layer_inputs(graph: ir.Graph) -> list[str]:
    layers_before = dict.fromkeys(required_inputs(graph), 0)
    found = []
    for node in graph:
        depths = [layers_before[x] for x in reads(node) if x is not None and x in layers_before]
        if not depths:
            continue
        is_layer = is_op(node, *LINEAR_OPS)
        layers_before |= dict.fromkeys(node.outputs, max(depths) + is_layer)
        if (
            is_layer
            and layers_before.get(x := input_of(node, 0), _DEPTH + 1) <= _DEPTH
            and x.dtype == ir.DataType.FLOAT
        ):
            found.append(name_of(x))
    return list(dict.fromkeys(found))
