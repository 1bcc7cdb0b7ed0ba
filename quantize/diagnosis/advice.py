"""What to change, in the words of a plan file or of the command's flags."""

from dataclasses import dataclass, field, replace

from quantize.calibration.options import FINE_GRID_BITS
from quantize.diagnosis.findings import Diagnosis, LayerFindings
from quantize.metrics.comparison import Comparison
from quantize.operators.grid import WIDE_BITS
from quantize.planning.plan_file import rule_as_toml
from quantize.targets.options import DEFAULT_BITS, LayerSettings, PlanRule
from quantize.training.history import History
from rewrites.errors import quoted

_MUCH_CLIPPED = 0.01
_STEPS, _LONGER = 300, 4
_SKIP = LayerSettings(skip=True)


@dataclass
class Advice:
    """Why the file is not closer to float, in sentences, and what to change."""

    reasons: list[str] = field(default_factory=list)
    # Rules to add to a plan file, and arguments to add to `onnx-qat quantize`.
    plan: str = ""
    flags: list[str] = field(default_factory=list)
    # Flags to take out of that command, with their values, if it has them.
    remove_flags: list[str] = field(default_factory=list)


def advise(comparison: Comparison, found: Diagnosis, training: History | None, missed_gate: bool) -> Advice:
    quantized = [each for each in found.layers if each.tensors]
    if not quantized:
        return Advice(["No quantized layer of the float model was found. Check the files and their order."])
    advice = Advice()
    is_close = bool(comparison.errors) and all(each.is_close for each in comparison.errors.values())
    if is_close and not missed_gate:
        advice.reasons.append("Every output is close to float, so accuracy needs no change.")
    else:
        _on_fusion(advice, found)
        if (reason := _on_other_function(found) or _on_clipping(found)) is not None:
            advice.reasons.append(reason)
        elif _on_defaults(advice, found, is_close):
            advice.reasons += [_blame(each, _remedy(each, found.all_signed)[0]) for each in found.culprits()]
        else:
            _on_damage(advice, found, max(training.losses) if training else 0)
    rounded = (each for each in quantized if each.is_layer and each.weights and each.activations)
    if slow := [each.name for each in rounded if each.integer is False and each.op_type != "Gather"]:
        advice.reasons.append(
            f"onnxruntime has no integer kernel for {quoted(slow)}: rounding there saves no time."
        )
    return advice


def _on_fusion(advice: Advice, found: Diagnosis) -> None:
    if not found.fusion_is_to_blame:
        return
    reason = (
        f"The optimizations of onnxruntime make {found.fusion_noise:,.1f} times the noise that rounding does."
    )
    if names := [each.name for each in found.layers if each.can_saturate]:
        reason += f" The 8-bit weights of {quoted(names)} can overflow its kernels, which the target ort-cpu avoids."
        advice.flags += ["--target", "ort-cpu"]
    advice.reasons.append(reason)


def _on_other_function(found: Diagnosis) -> str | None:
    if not found.computes_something_else:
        return None
    where = f", from '{layer.name}' on" if (layer := found.first_wrong_layer()) else ""
    return (
        f"Rounding explains little of the error: the file computes something else than the float model{where}. "
        "Look for a lost Relu or other weights, or quantize the float model again."
    )


def _on_clipping(found: Diagnosis) -> str | None:
    """Return advice if clipping causes most of the damage. Low bit widths clip on purpose, and do not count."""
    high_bit_width = (each for each in found.by_damage() if (each.activation_bits or 0) >= FINE_GRID_BITS)
    clipping = [each for each in high_bit_width if (each.clipped or 0) >= _MUCH_CLIPPED]
    if sum(each.damage_share or 0 for each in clipping) <= 0.5:
        return None
    return (
        f"Most damage comes from {quoted([each.name for each in clipping])}, whose ranges clip up to "
        f"{max(each.clipped or 0 for each in clipping):.1%} of these values. Calibrate on more samples, "
        "and on ones that are like these and prepared in the same way."
    )


def _on_defaults(advice: Advice, found: Diagnosis, is_close: bool) -> bool:
    """Advise the default calibration and choice of precisions, if the file lacks them. Return whether that is enough.

    They mend more than rules for a few layers do, and cost less time than 16 bits.
    """
    damaging = found.by_damage()
    coarse = (each for each in damaging if min(x.bits for x in each.tensors) < FINE_GRID_BITS)
    # Low bit widths are the user's aim, and no default makes up for them.
    if not damaging or sum(each.damage_share or 0 for each in coarse) > 0.5:
        return False
    if found.lacks_corrections and not found.has_ranges:
        advice.reasons.append(
            "The file seems to be made without samples. With --data, its layers are corrected, and each gets the "
            "precision that it needs."
        )
        return False
    if found.lacks_corrections:
        advice.reasons.append(
            "No layer is corrected for its rounding. The default calibration does that, rescales channels and, "
            "unless --activation-bits is given, chooses each layer's precision."
        )
        advice.flags += ["--calibrator", "auto"]
        advice.remove_flags.append("--activation-bits")
        return not found.all_signed
    culprits = found.culprits()
    is_of_weights = bool(culprits) and all((each.weight_share or 0) >= 2 / 3 for each in culprits)
    # A file that is close may be the tool's own choice, and signed activations suggest a target without one.
    if is_close or is_of_weights or found.all_signed or not found.is_static_throughout:
        return False
    advice.reasons.append(
        "Every layer has static activations. Without --activation-bits, those that need it get more precision. "
        "For a target that has only integers, such as qnn, pass --activation-bits 16 or train with --steps."
    )
    advice.remove_flags.append("--activation-bits")
    return bool(culprits)


def _blame(layer: LayerFindings, cause: str) -> str:
    return f"'{layer.name}' does {layer.damage_share:.0%} of the damage, {cause}."


def _on_damage(advice: Advice, found: Diagnosis, steps_so_far: int) -> None:
    culprits, rules = found.culprits(), []
    for each in culprits:
        cause, settings = _remedy(each, found.all_signed)
        advice.reasons.append(_blame(each, cause))
        rules.append(PlanRule(each.name, None, settings))
    advice.plan = "\n".join(map(rule_as_toml, rules))
    widths = {
        each.weight_bits >= FINE_GRID_BITS for each in found.layers if each.is_layer and each.weight_bits
    }
    if any(rule.settings.weight_bits for rule in rules) and len(widths) > 1:
        advice.reasons.append(
            "If the widths came from --average-bits, raise it to make room for these rules."
        )
    if sum(each.damage_share or 0 for each in culprits) < 0.75:
        subject = "The rest of the damage" if culprits else "The damage"
        cure = (
            f"training beyond this file's {steps_so_far} steps may mend" if steps_so_far else "training mends"
        )
        advice.reasons.append(f"{subject} is spread over many layers, which {cure}.")
        narrow = any(
            (each.weight_bits or DEFAULT_BITS) < FINE_GRID_BITS for each in found.layers if each.is_layer
        )
        if narrow:
            advice.flags.append("--reconstruct")
        advice.flags += ["--steps", str(max(_STEPS, _LONGER * steps_so_far))]


def _remedy(layer: LayerFindings, only_8_bits: bool) -> tuple[str, LayerSettings]:
    """Return the cause in words, and the settings that remove it. If no wider type is left, they skip the layer."""
    share, causes, settings = layer.weight_share or 0, [], LayerSettings()
    if layer.weight_bits and (share > 1 / 3 or not layer.activations):
        one_range = any(each.ends is not None for each in layer.weights)
        granularity = " in one range" if one_range else ""
        causes.append(f"its {layer.weight_bits}-bit weights{granularity}")
        if layer.weight_bits < FINE_GRID_BITS:
            settings = replace(settings, weight_bits=DEFAULT_BITS)
        if one_range:
            settings = replace(settings, per_channel=True)
        if settings == LayerSettings():
            settings = _SKIP
    if layer.activation_bits and (share < 2 / 3 or not causes):
        clipped = f" ({layer.clipped:.1%} clipped)" if layer.clipped and layer.clipped >= 0.001 else ""
        causes.append(f"its {layer.activation_bits}-bit activations{clipped}")
        if layer.activation_bits < DEFAULT_BITS:
            settings = replace(settings, activation_bits=DEFAULT_BITS)
        elif layer.is_layer and layer.activation_bits < WIDE_BITS and not only_8_bits:
            settings = replace(settings, activation_bits=WIDE_BITS)
        else:
            settings = _SKIP
    return "mostly through " + " and ".join(causes), _SKIP if settings.skip else settings
