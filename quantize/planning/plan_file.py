"""Plan files: TOML that a person edits to set bit widths by layer. docs/plans.md has the format."""

import io
import json
import re
import tomllib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from quantize.planning.plan import Plan
from quantize.planning.spec import PER_TENSOR
from quantize.targets.options import LayerSettings, PlanRule, RewriteOptions
from rewrites.errors import QuantizeError, suggest
from rewrites.layers import weights_of

FORMAT_VERSION = 1

_LARGEST_FILE_BYTES = 64 << 20
_GENERAL_KEYS: dict[str, type] = {"version": int, "target": str, "weight_bits": int, "activation_bits": int}
_GENERAL_KEYS |= {"symmetric": bool, "block_size": int, "float8": bool, "rule": list}
_RULE_KEYS: dict[str, type] = {"match": str, "op_type": str, "weight_bits": int, "activation_bits": int}
_RULE_KEYS |= {"symmetric": bool, "per_channel": bool, "skip": bool}
_EXAMPLES = {
    int: "a whole number",
    str: "text in double quotes",
    bool: "true or false",
    list: "[[rule]] tables",
}

# TOML knows only `true` and `false`, but people also write `True` and `FALSE`.
_BOOLEAN = re.compile(r"^([^=\n]*=[ \t]*)(true|false)\b", re.IGNORECASE | re.MULTILINE)
# Text from a web page has no-break spaces, which nobody can see. Those in a string belong to a name.
_STRING_OR_NO_BREAK_SPACE = re.compile(r"""("(?:\\.|[^"\\\n])*"|'[^'\n]*')|\xa0""")
_INTRODUCTION = """\
# A plan for onnx-qat: edit it, then pass it with --plan. It overrides the flags.
# A rule picks nodes by `match`, a glob on names, or by `op_type`. Later rules win.
"""


def with_plan_file(options: RewriteOptions) -> RewriteOptions:
    """The options, overridden by their plan file if they have one."""
    if (path := options.plan) is None:
        return options
    try:
        general = _checked(_parse(Path(path)), _GENERAL_KEYS, "")
        if not general:
            raise QuantizeError("it holds no settings; write one with `onnx-qat plan -o`")
        if (version := general.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise QuantizeError(
                f"it has version {version}, and this release reads {FORMAT_VERSION}; upgrade onnx-qat"
            )
        rules = [_rule(table, number) for number, table in enumerate(general.pop("rule", []), 1)]
        if "target" in general:
            general["target"] = general["target"].strip().lower()
        return replace(options, rules=rules, **general)
    except QuantizeError as error:
        raise QuantizeError(f"the plan '{path}': {error}") from None


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise QuantizeError(f"cannot read it ({error.strerror}); check the path") from None
    if len(content) > _LARGEST_FILE_BYTES:
        raise QuantizeError("it is over 64 MB; pass a file that `onnx-qat plan -o` wrote")
    try:
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
        text = _STRING_OR_NO_BREAK_SPACE.sub(lambda found: found[1] or " ", text)
        return tomllib.loads(_BOOLEAN.sub(lambda found: found[1] + found[2].lower(), text))
    except UnicodeError:
        raise QuantizeError("it is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise QuantizeError(f"it is not valid TOML ({error}); correct that line") from None


def _checked(table: dict[str, Any], known: dict[str, type], where: str) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for written, value in table.items():
        key = written.strip().lower().replace("-", "_")
        if key not in known:
            raise QuantizeError(f"{where}there is no key '{written}'; {suggest(key, known)}")
        if type(value) is not known[key]:
            raise QuantizeError(f"{where}{written} is {value!r}; write {_EXAMPLES[known[key]]}")
        if key in checked:
            # TOML keeps [[rule]] and [[Rule]] apart, and with that their order is lost.
            raise QuantizeError(f"{where}'{key}' is spelt in two ways; spell it the same throughout")
        checked[key] = value
    return checked


def _rule(table: object, number: int) -> PlanRule:
    if not isinstance(table, dict):
        raise QuantizeError(f"rule {number} is {table!r}; write {_EXAMPLES[list]}")
    keys = _checked(table, _RULE_KEYS, f"in rule {number}, ")
    if "match" not in keys and "op_type" not in keys:
        raise QuantizeError(f"rule {number} picks no nodes; give it `match` or `op_type`")
    return PlanRule(keys.pop("match", None), keys.pop("op_type", None), LayerSettings(**keys))


def plan_as_toml(plan: Plan) -> str:
    """The text of a plan file that reproduces this plan. Settings that were left open appear as comments."""
    options = plan.options
    general = {"version": FORMAT_VERSION, "target": options.target}
    general |= {name: getattr(options, name) for name in ("weight_bits", "activation_bits", "symmetric")}
    general |= {name: getattr(options, name) for name in ("block_size", "float8") if getattr(options, name)}
    parts = [_INTRODUCTION, _entries(general, asdict(plan.defaults))]
    for node in plan.graph.all_nodes():
        settings, weights = plan.settings.get(node, LayerSettings()), weights_of(node)
        if node in plan.excluded:
            settings = replace(settings, skip=True)
        if not weights and settings == LayerSettings():
            continue
        placement = plan.placements.get(weights[0].value) if weights else None
        comment = node.op_type
        if placement is not None and placement.note:
            comment += f": {placement.spec.grid.num_bits}-bit weights, as {placement.note}"
        defaults = replace(
            plan.defaults, per_channel=placement is not None and placement.spec.granularity != PER_TENSOR
        )
        parts.append(rule_as_toml(PlanRule(node.name, None, settings), comment, defaults))
    return "\n".join(parts)


def rule_as_toml(rule: PlanRule, comment: str = "", defaults: LayerSettings | None = None) -> str:
    """A `[[rule]]` table. Each setting that it leaves open is a comment with its value in `defaults`."""
    heading = f"[[rule]]  # {_escaped(comment)}" if comment else "[[rule]]"
    given = {"match": rule.match, "op_type": rule.op_type, **asdict(rule.settings)}
    return f"{heading}\n{_entries(given, asdict(defaults or LayerSettings()))}"


def _entries(given: dict[str, Any], defaults: dict[str, Any]) -> str:
    lines = []
    for key, value in given.items():
        if value is not None:
            lines.append(f"{key} = {_as_toml(value)}\n")
        elif defaults.get(key) is not None:
            lines.append(f"# {key} = {_as_toml(defaults[key])}\n")
    return "".join(lines)


def _as_toml(value: str | int) -> str:
    return f'"{_escaped(value)}"' if isinstance(value, str) else str(value).lower()


def _escaped(text: str) -> str:
    """Escape the text, so that a name from a model can neither add a line nor control a terminal."""
    return "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08X}" for c in text)
