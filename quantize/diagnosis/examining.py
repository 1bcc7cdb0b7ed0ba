"""Measures each layer of a quantized file against the float model, within a fixed amount of work."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantize.calibration.source import spread_sample
from quantize.data import Batch, Samples
from quantize.diagnosis.ablation import LayerAblation
from quantize.diagnosis.corrections import find_corrections
from quantize.diagnosis.damage import FLOAT_NOISE, DamageMeter, share_damage
from quantize.diagnosis.files import FloatModel, QuantizedFile, open_float
from quantize.diagnosis.findings import Diagnosis, LayerFindings
from quantize.diagnosis.kernels import IntegerKernels, kernel_can_saturate
from quantize.diagnosis.matching import match
from quantize.diagnosis.observing import Observer
from quantize.diagnosis.parts import Part, parts_of
from quantize.diagnosis.rescaling import Rescaling
from quantize.graph.dataflow import after_clamps
from quantize.graph.rotation import is_rotated
from quantize.runtime.progress import Progress
from rewrites.errors import QuantizeError, one_line
from rewrites.loading import ModelSource
from rewrites.program import SessionSettings
from rewrites.values import Array

_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 128
# Each layer's ablation takes a run of the whole float model, so only this many of the likeliest are ablated.
_MOST_SWITCHED = 400
# Making a tensor, and each of its elements, costs about as much as this many multiplications in a layer.
_WORK_PER_TENSOR, _WORK_PER_ELEMENT = 10_000, 30
_LARGEST_BATCH, _BATCH_BYTES = 32, 64e6


@dataclass(frozen=True)
class ExamineOptions:
    """If `samples` is None, their number follows from the budget of `multiplications`."""

    samples: int | None = None
    multiplications: float = 1.5e12
    seed: int = 0
    threads: int = 0


def examine(
    original: ModelSource,
    quantized: ModelSource,
    samples: Samples,
    options: ExamineOptions,
    progress: Progress,
) -> Diagnosis:
    try:
        with np.errstate(all="ignore"):  # A broken file computes NaN, which the figures then show.
            return _examine(open_float(original), QuantizedFile(quantized), samples, options, progress)
    except QuantizeError:
        raise
    except (ValueError, IndexError) as error:  # NumPy raises these for two tensors that were wrongly matched.
        raise QuantizeError(f"the layers of the two models do not line up ({one_line(error)})") from error


def _examine(
    reference: FloatModel, file: QuantizedFile, samples: Samples, options: ExamineOptions, progress: Progress
) -> Diagnosis:
    if is_rotated(file.graph):
        raise QuantizeError("its layers read rotated inputs, and so have no counterparts in the float model")
    graph = reference.model.graph
    matching = match(graph, file.graph, reference.results)
    parts, rescaling = parts_of(graph, matching), Rescaling(graph, matching)
    if not parts:
        return Diagnosis(unmatched=matching.unmatched)

    observer = Observer(reference.model, file, parts, rescaling, options.threads)
    example = observer.exact(first := next(samples.batches([0], 1)))
    batches = _batches(samples, parts, example, len(first.places), options)
    count = sum(batch.count for batch in batches)
    for batch in progress.over_batches(batches, count, "Observing layers"):
        observer.observe(batch)
    kernels, sqnr_db = IntegerKernels(file, options.threads), observer.sqnr_db()
    layers = {}
    for part in parts:
        kernel = part.twin and kernels.of(part.twin, part.twin_layer)
        layers[part] = LayerFindings(
            part.name,
            part.node.op_type,
            part.is_layer,
            integer=None if part.twin is None else kernel is not None,
            kernel=kernel.op_type if kernel else None,
            rescaled=bool(part.layer and rescaling.touches(part.layer)),
            can_saturate=bool(kernel and part.twin_layer and kernel_can_saturate(part.twin_layer)),
            sqnr_db=sqnr_db.get(part.name),
            tensors=observer.histograms(part),
        )
    shapes = {value: array.shape for value, array in example.items()}
    del observer, example

    roundings = [each for chain in matching.chains.values() for each in chain]
    found = Diagnosis(count, list(layers.values()), matching.unmatched)
    found.all_signed = bool(roundings) and all(each.dtype.is_signed() for each in roundings)
    ablated = _parts_to_ablate(layers)
    corrections = find_corrections(reference, ablated, rescaling, shapes, batches, options.threads)
    for part in corrections:
        layers[part].corrected = True
    found.lacks_corrections = not corrections and any(map(_could_be_corrected, ablated))
    ablation = LayerAblation(reference.model, ablated, rescaling, shapes, corrections, options.threads)
    meter = DamageMeter(reference, ablation, batches)
    total = share_damage(meter, {part: layers[part] for part in ablated}, found, progress)
    if len(ablated) < _MOST_SWITCHED and not matching.unmatched:
        found.explained_noise = max(total, FLOAT_NOISE)
    unfused = file.session(SessionSettings(threads=options.threads, optimize=False).options())
    found.noise = meter.noise_of(unfused)
    found.fusion_noise = meter.noise_of(kernels.session) / max(found.noise, FLOAT_NOISE)
    return found


def _could_be_corrected(part: Part) -> bool:
    """Calibration corrects every bias, and rounds the weights of a convolution with GPTQ."""
    layer = part.twin_layer
    return layer is not None and layer.stored().scale is not None and (layer.is_spatial or layer.has_bias)


def _batches(
    samples: Samples, parts: list[Part], example: Mapping[ir.Value, Array], rows: int, options: ExamineOptions
) -> list[Batch]:
    """Choose the samples and batch them, within the budgets. `example` holds the tensors for `rows` samples."""
    work = sum(_WORK_PER_TENSOR + _WORK_PER_ELEMENT * array.size for array in example.values())
    for layer in (part.layer for part in parts if part.layer and not part.layer.is_table):
        if (result := example.get(after_clamps(layer.end))) is not None:
            work += result.size * math.prod(layer.shape[2:])
    affordable = int(options.multiplications * rows / max(work * min(len(parts), _MOST_SWITCHED), 1))
    count = options.samples or min(max(affordable, _FEWEST_SAMPLES), _MOST_SAMPLES)
    size = int(_BATCH_BYTES * rows / max(sum(array.nbytes for array in example.values()), 1))
    indices = spread_sample(len(samples), count, options.seed)
    return list(samples.batches(indices, min(max(size, 1), _LARGEST_BATCH)))


def _parts_to_ablate(layers: dict[Part, LayerFindings]) -> list[Part]:
    """Return the parts that quantize a tensor. If they are too many, keep those where the error grows most."""
    noise = [0.0, *(0.0 if each.sqnr_db is None else 10 ** (-each.sqnr_db / 10) for each in layers.values())]
    growth = {
        part: after - before for part, (before, after) in zip(layers, itertools.pairwise(noise), strict=True)
    }
    rounding = [part for part, each in layers.items() if each.tensors]
    return sorted(rounding, key=lambda part: -growth[part])[:_MOST_SWITCHED]
