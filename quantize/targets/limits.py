"""Refuses what a target cannot run, before any work starts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

import onnx_ir as ir

from quantize.targets.built_in import BUILT_IN
from quantize.targets.options import DEFAULT_BITS, ExportFormat, LayerSettings, RewriteOptions
from quantize.targets.target import Target
from rewrites.errors import QuantizeError, describe, first_few
from rewrites.options import check_choice
from rewrites.topology import bodies_of
from rewrites.values import required_inputs, static_shape


def fitted_options(target: Target, options: RewriteOptions) -> RewriteOptions:
    """The options, with what the target decides filled in. Raises if it cannot run what they ask for."""
    asked = [LayerSettings(options.weight_bits, options.activation_bits, options.symmetric or None)]
    asked += [rule.settings for rule in options.rules]
    weight_widths = [each.weight_bits for each in asked if each.weight_bits is not None]
    activation_widths = [each.activation_bits for each in asked if each.activation_bits is not None]
    blocked = options.block_size is not None
    allowed = target.block_bits if blocked else target.weight_bits
    if blocked:
        _check_blocks(target, options, activation_widths)
    if options.float8:
        _check_float8(target, [*weight_widths, *activation_widths], blocked)
    _check_widths(target, "weights in blocks" if blocked else "weights", weight_widths, allowed)
    _check_widths(target, "activations", activation_widths, target.activation_bits)
    _check_signs(target, [each.symmetric for each in asked])
    general = options.activation_bits or _default_of(target.activation_bits)
    if not target.conventions.mixes_activation_widths and set(activation_widths) - {general or DEFAULT_BITS}:
        raise QuantizeError(
            f"on {target.name} all activations have one width; take it out of the plan's rules"
        )
    check_format(target, options.format, blocked or (general or DEFAULT_BITS) > DEFAULT_BITS)
    return replace(
        options,
        weight_bits=options.weight_bits or _default_of(allowed),
        activation_bits=None if blocked else general,
        symmetric=options.symmetric or target.activations == "signed",
    )


def _default_of(allowed: Sequence[int]) -> int | None:
    """The bit width to impose, or None if the usual default is allowed, which leaves calibration free to choose."""
    return None if DEFAULT_BITS in allowed else max(allowed)


def _choices(allowed: Sequence[int]) -> str:
    if len(allowed) > 2 and sorted(allowed) == list(range(min(allowed), max(allowed) + 1)):
        return f"from {min(allowed)} to {max(allowed)}"
    return " or ".join(map(str, allowed))


def _check_widths(target: Target, role: str, widths: list[int], allowed: Sequence[int]) -> None:
    for bits in widths:
        if bits not in allowed:
            raise QuantizeError(f"{target.name} has no {role} of {bits} bits; choose {_choices(allowed)}")


def _check_signs(target: Target, symmetric: list[bool | None]) -> None:
    if target.activations == "unsigned" and True in symmetric:
        raise QuantizeError(f"{target.name} has no symmetric activations; do not ask for them")
    if target.activations == "signed" and False in symmetric:
        raise QuantizeError(f"{target.name} has only symmetric activations; take `symmetric` out of the plan")


def _check_blocks(target: Target, options: RewriteOptions, activation_widths: list[int]) -> None:
    if not target.block_sizes:
        others = " or ".join(name for name, each in BUILT_IN.items() if each.block_sizes)
        raise QuantizeError(f"{target.name} has no weights in blocks; give no block size, or use {others}")
    if options.block_size not in target.block_sizes:
        raise QuantizeError(
            f"{target.name} has no blocks of {options.block_size}; choose {_choices(target.block_sizes)}"
        )
    if activation_widths:
        raise QuantizeError("with blocks, only weights are quantized; give no width for the activations")


def _check_float8(target: Target, widths: list[int], blocked: bool) -> None:
    if not target.float8:
        others = " or ".join(name for name, each in BUILT_IN.items() if each.float8)
        raise QuantizeError(f"{target.name} has no float8; leave it out, or use the target {others}")
    if blocked or set(widths) - {8}:
        raise QuantizeError("float8 has 8 bits and no blocks; leave out the widths and the block size")


def check_format(target: Target, format: ExportFormat, without_bytes: bool) -> None:
    """Refuse a format that the target cannot load. `without_bytes` means that layers read floats or 16 bits."""
    check_choice("the format", format, get_args(ExportFormat))
    if format not in target.formats:
        raise QuantizeError(f"{target.name} cannot load the format '{format}'; choose '{target.formats[0]}'")
    if format == "qoperator" and without_bytes:
        raise QuantizeError(
            "the format 'qoperator' needs activations of at most 8 bits, and has no blocks; choose 'qdq'"
        )


def check_model(target: Target, graph: ir.Graph) -> list[str]:
    """Raises if the target cannot run the model. Returns warnings of what is left to do before it can."""
    if not target.static:
        return []
    for node in () if target.conventions.lacks_floats else filter(bodies_of, graph):
        raise QuantizeError(
            f"{target.name} cannot run {describe(node)}; export the model without control flow"
        )
    free = [
        f"'{value.name}' {value.shape}" for value in required_inputs(graph) if static_shape(value) is None
    ]
    if not free:
        return []
    return [
        f"{target.name} needs fixed shapes for the inputs; fix the sizes of {first_few(free)} in the file, "
        "or when you load it"
    ]
