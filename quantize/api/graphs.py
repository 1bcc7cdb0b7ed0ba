"""The public functions that make training graphs and eval graphs."""

import os
from collections.abc import Sequence

import onnx_ir as ir

from quantize.graph.eval_graph import make_eval_graph
from quantize.graph.files import finished, open_model
from quantize.graph.quantizer import quantizers_in
from quantize.planning.plan_file import with_plan_file
from quantize.planning.rewriter import rewrite
from quantize.targets.options import BatchNormMode, RewriteOptions
from quantize.targets.registry import target_of
from rewrites.errors import QuantizeError
from rewrites.loading import ModelSource
from rewrites.options import options_among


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
    options = with_plan_file(options_among(RewriteOptions, locals()))
    return finished(rewrite(open_model(model), options))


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
    make_eval_graph(result, target_of(result.graph))
    return finished(result)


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
