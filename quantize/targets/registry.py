"""Finds a target by its name, or in a training graph."""

import importlib.metadata

import onnx_ir as ir

from quantize.graph.record import Record
from quantize.targets.built_in import BUILT_IN, ORT_CPU
from quantize.targets.target import Target
from rewrites.errors import QuantizeError, one_line
from rewrites.options import check_choice

_ENTRY_POINTS = "onnx_qat.targets"
_registered = dict(BUILT_IN)


def register_target(target: Target) -> None:
    """Let `target=` take this profile's name. A training graph keeps a copy, so later stages need no registration."""
    if not isinstance(target, Target):
        raise QuantizeError(f"the target is {target!r}; pass a quantize.Target")
    if target.name in BUILT_IN:
        raise QuantizeError(f"the target '{target.name}' is built in; give yours another name")
    _registered[target.name] = target


def target_named(name: str) -> Target:
    if not isinstance(name, str) or name not in _registered:
        offered = importlib.metadata.entry_points(group=_ENTRY_POINTS)
        check_choice("the target", name, [*_registered, *offered.names])
        try:
            register_target(offered[name].load())
        except (ImportError, AttributeError) as error:
            raise QuantizeError(
                f"the target '{name}' cannot be loaded ({one_line(error)}); repair its package"
            ) from error
        check_choice("the target", name, list(_registered))
    return _registered[name]


def target_of(graph: ir.Graph) -> Target:
    """The target that a graph was prepared for. Quantizers that were put in one by one are for onnxruntime."""
    record = Record.of(graph)
    if record.profile is not None:
        return Target(**record.profile)
    return ORT_CPU if record.target is None else target_named(record.target)
