"""The defaults for language models. One static range for an activation costs them as much as 4-bit weights do."""

from dataclasses import replace

import onnx_ir as ir

from quantize.graph.roles import Roles
from quantize.targets.options import RewriteOptions
from quantize.targets.target import Target

_BLOCK_SIZE = 32


def leaves_activations_open(graph: ir.Graph, target: Target, options: RewriteOptions) -> bool:
    """Whether to plan only the weights. Calibration may then quantize the activations dynamically."""
    conventions = target.conventions
    if conventions.integers_everywhere or conventions.follows_tensorflow or options.float8:
        return False
    is_given = options.activation_bits or any(rule.settings.activation_bits for rule in options.rules)
    return not is_given and Roles.of(graph).predicts_tokens


def options_for_language(
    graph: ir.Graph, target: Target, options: RewriteOptions, has_data: bool
) -> RewriteOptions:
    """Ask for blocks where dynamic activations cannot be had: without data, and in the branches of an If.

    The decoders that share weights with such a model read a token at a time, for which blocks are as fast.
    """
    roles = Roles.of(graph)
    if options.block_size is not None or not leaves_activations_open(graph, target, options):
        return options
    can_have_blocks = target.conventions.runs_in_onnxruntime and _BLOCK_SIZE in target.block_sizes
    needs_blocks = not has_data or roles.shares_weights
    if needs_blocks and can_have_blocks and options.format == "qdq":
        return replace(options, block_size=_BLOCK_SIZE)
    return options
