"""What to change, in the words of a plan file or of the command's flags."""

from dataclasses import dataclass, field, replace

from quantize.calibration.options import FINE_GRID_BITS
from quantize.calibration.precision.editing import WIDE_BITS
from quantize.diagnosis.findings import Diagnosis, LayerFindings
from quantize.metrics.comparison import Comparison
from quantize.planning.plan_file import rule_as_toml
from quantize.targets.options import DEFAULT_BITS, LayerSettings, PlanRule
from quantize.training.history import History
from rewrites.errors import quoted

_GOOD_SQNR_DB = 30
_MUCH_CLIPPED = 0.01
_STEPS, _LONGER = 300, 4
_SKIP = LayerSettings(skip=True)


@dataclass
class Advice:
    reasons: list[str] = field(default_factory=list)
    # Rules to add to a plan file, and arguments to add to `onnx-qat quantize`.
    plan: str = ""
    flags: list[str] = field(default_factory=list)


def advise(comparison: Comparison, found: Diagnosis, training: History | None, missed_gate: bool) -> Advice:
    quantized = [each for each in found.layers if each.tensors]
    if not quantized:
        return Advice(["No quantized layer of the float model was found. Check the files and their order."])
    advice = Advice()
    is_good = all(db is not None and db >= _GOOD_SQNR_DB for db in comparison.sqnr_db.values())
    if comparison.sqnr_db and is_good and not missed_gate:
        advice.reasons.append(f"Every output is above {_GOOD_SQNR_DB} dB, so accuracy needs no change.")
    else:
        _on_fusion(advice, found)
        if (reason := _on_other_function(found) or _on_clipping(found)) is not None:
            advice.reasons.append(reason)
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


def _on_damage(advice: Advice, found: Diagnosis, steps_so_far: int) -> None:
    culprits, rules = found.culprits(), []
    for each in culprits:
        cause, settings = _remedy(each, found.all_signed)
        advice.reasons.append(f"'{each.name}' does {each.damage_share:.0%} of the damage, {cause}.")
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
