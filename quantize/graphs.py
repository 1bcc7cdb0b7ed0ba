"""The public functions that make training graphs and eval graphs."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantize.files import finished, open_model
from quantize.modes import leave_training
from quantize.options import BatchNormMode, RewriteOptions
from quantize.plan_file import with_plan_file
from quantize.quantizer import quantizers_in
from quantize.record import editing_record
from quantize.rewriter import rewrite
from quantize.targets import target_of
from quantize.weight_ranges import refresh_weight_ranges
from rewrites.errors import QuantizeError
from rewrites.loading import ModelSource


def create_training_graph(
    model: ModelSource,
    target: str = "ort-cpu",
    weight_bits: int | None = None,
    activation_bits: int | None = None,
    symmetric: bool = False,
    quant_delay: int | None = 0,
    freeze_bn_delay: int | None = None,
    scope: str | None = None,
    *,
    skip: Sequence[str] = (),
    batch_norm: BatchNormMode = "fold",
    plan: str | os.PathLike[str] | None = None,
    block_size: int | None = None,
    float8: bool = False,
) -> ir.Model:
    """A copy of a float model with quantizers where the target will round. A second rewrite adds nothing.

    Args:
        model: A path, an `onnx.ModelProto` or an `onnx_ir.Model`.
        target: "ort-cpu", "ort-cpu-full", "openvino", "tensorrt", "qnn", a name given to `register_target`, or
            "tensorflow" for the placement and the rounding of tf.contrib.quantize.
        weight_bits: The width of every weight. The default is 8, unless calibration is given an average.
        activation_bits: The width of every activation. The model's inputs and outputs keep 8, except on
            "tensorflow". The default is 8, but lets calibration widen a few tensors that cause most of the error.
        symmetric: Balance the activations' ranges around 0, and on "tensorflow" those of the weights too.
        quant_delay: Runs before this one round nothing, though they update the ranges. The first run is 1.
        freeze_bn_delay: From this run on, live batch normalizations use and keep their moving statistics.
        scope: Quantize only nodes whose names lie in this slash-separated scope.
        skip: Glob patterns for nodes to leave in float, by name, op type, output name or weight name.
        batch_norm: "fold" folds each batch normalization once, unless it is in training mode. "live" trains
            all of them on the statistics of each batch.
        plan: A plan file, which overrides these arguments; see docs/plans.md.
        block_size: Quantize only the weights, those of matrix products with a scale for each so many inputs.
        float8: Use float8 E4M3 in place of integers, on a target that has it.
    """
    options = RewriteOptions(
        target, weight_bits, activation_bits, symmetric, quant_delay, freeze_bn_delay, scope, skip, batch_norm
    )
    options = replace(options, block_size=block_size, float8=float8)
    return finished(rewrite(open_model(model), with_plan_file(options, plan)))


def create_eval_graph(
    model: ModelSource,
    target: str = "ort-cpu",
    weight_bits: int | None = None,
    activation_bits: int | None = None,
    symmetric: bool = False,
    quant_delay: int | None = None,
    scope: str | None = None,
    *,
    skip: Sequence[str] = (),
) -> ir.Model:
    """A copy of a training graph that updates nothing and computes what its export will.

    A model without quantizers first gets them, as from `create_training_graph` with these arguments.
    Otherwise the arguments have no effect.
    """
    if quant_delay:
        raise QuantizeError("quant_delay would leave an eval graph's first runs unquantized; leave it out")
    result = open_model(model)
    if not any(quantizers_in(result.graph)):
        options = RewriteOptions(target, weight_bits, activation_bits, symmetric, scope=scope, skip=skip)
        result = rewrite(result, options)
    make_eval_graph(result)
    return finished(result)


def make_eval_graph(model: ir.Model) -> None:
    """Turn a training graph into its eval graph, in place."""
    graph = model.graph
    refresh_weight_ranges(model)
    _widen_ranges(graph, target_of(graph).narrowest_range)
    with editing_record(graph) as record:
        record.originals.clear()
    leave_training(graph)


def _widen_ranges(graph: ir.Graph, narrowest: float) -> None:
    for quantizer in quantizers_in(graph) if narrowest else ():
        low, high = quantizer.stored_range()
        # With a margin, so that no rounding of the scale takes it back.
        width = np.float32(narrowest * 1.001)
        if not quantizer.is_fixed and quantizer.has_seen_data and (narrow := high - low < width).any():
            ends = (-width / 2, width / 2) if quantizer.grid.signed else (low, low + width)
            quantizer.set_range(np.where(narrow, ends[0], low), np.where(narrow, ends[1], high))


def experimental_create_training_graph(
    input_graph: ModelSource,
    weight_bits: int = 8,
    activation_bits: int = 8,
    symmetric: bool = False,
    quant_delay: int | None = 0,
    freeze_bn_delay: int | None = None,
    scope: str | None = None,
    *,
    target: str = "tensorflow",
    batch_norm: BatchNormMode = "fold",
) -> ir.Model:
    """`create_training_graph` with the arguments of tf.contrib.quantize, and its placement by default."""
    settings = (weight_bits, activation_bits, symmetric, quant_delay, freeze_bn_delay, scope)
    return create_training_graph(input_graph, target, *settings, batch_norm=batch_norm)


def experimental_create_eval_graph(
    input_graph: ModelSource,
    weight_bits: int = 8,
    activation_bits: int = 8,
    symmetric: bool = False,
    quant_delay: int | None = None,
    scope: str | None = None,
    *,
    target: str = "tensorflow",
) -> ir.Model:
    """`create_eval_graph` with the arguments of tf.contrib.quantize, and its placement by default."""
    return create_eval_graph(input_graph, target, weight_bits, activation_bits, symmetric, quant_delay, scope)
