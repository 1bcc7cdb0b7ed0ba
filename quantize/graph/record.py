"""A training graph's own metadata, kept in its `metadata_props`. docs/formats.md has the format."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.errors import QuantizeError
from rewrites.values import array_of, name_of, values_by_name

FORMAT_VERSION = 1
_VERSION_KEY = "onnx_qat.format_version"
_RECORD_KEY = "onnx_qat.record"
FITTED_SAMPLES_KEY = "onnx_qat.fitted_samples"

GLOBAL_VARIABLES = "variables"
TRAINABLE_VARIABLES = "trainable_variables"
MOVING_AVERAGE_VARIABLES = "moving_average_variables"
LEARNED_RANGES = "learned_ranges"


@dataclass
class Record:
    # For each variable that a run changes, the output that holds its next value.
    updates: dict[str, str] = field(default_factory=dict)
    # A collection is a list of initializers' names. GLOBAL_VARIABLES is the state that a Session carries.
    collections: dict[str, list[str]] = field(default_factory=dict)
    # For each initializer that training has changed, the one that keeps its value from the float model.
    originals: dict[str, str] = field(default_factory=dict)
    # The rewriter sets these: its target, the reason for each node that it left in float, and the nodes
    # outside its scope, which a later rewrite may still quantize.
    target: str | None = None
    left_float: dict[str, str] = field(default_factory=dict)
    out_of_scope: list[str] = field(default_factory=list)
    # The fields of the target, if that is not built in.
    profile: dict[str, Any] | None = None

    @classmethod
    def of(cls, graph: ir.Graph) -> Self:
        version = graph.metadata_props.get(_VERSION_KEY)
        if version is None:
            return cls()
        if version != str(FORMAT_VERSION):
            raise QuantizeError(
                f"the graph has format version {version}, and this release reads {FORMAT_VERSION}; upgrade onnx-qat"
            )
        try:
            return cls(**json.loads(graph.metadata_props[_RECORD_KEY]))
        except (KeyError, TypeError, ValueError):
            raise QuantizeError("the graph's onnx_qat metadata is damaged; prepare the model again") from None

    def store(self, graph: ir.Graph) -> None:
        graph.metadata_props[_VERSION_KEY] = str(FORMAT_VERSION)
        graph.metadata_props[_RECORD_KEY] = json.dumps(asdict(self))

    def collection(self, name: str) -> list[str]:
        return self.collections.get(name, [])

    def add_to(self, collection: str, *variables: str) -> None:
        self.collections.setdefault(collection, []).extend(variables)

    def keep_original(self, op: Builder, parameter: ir.Value) -> None:
        """Call before changing a parameter. It stores the float value, so the graph can serve as its own teacher."""
        if parameter.name not in self.originals:
            self.originals[name_of(parameter)] = name_of(
                op.initializer(f"{parameter.name}/float", array_of(parameter))
            )

    def stored_names(self) -> set[str]:
        """The initializers that belong in the file even if no node reads them."""
        return set(self.originals.values()).union(*self.collections.values())

    def forget_missing(self, graph: ir.Graph) -> None:
        """Drop the variables that the graph no longer has."""
        present = graph.initializers
        self.collections = {
            key: kept
            for key, names in self.collections.items()
            if (kept := [name for name in dict.fromkeys(names) if name in present])
        }
        self.originals = {
            name: kept for name, kept in self.originals.items() if name in present and kept in present
        }


@contextlib.contextmanager
def editing_record(graph: ir.Graph) -> Iterator[Record]:
    record = Record.of(graph)
    yield record
    record.forget_missing(graph)
    record.store(graph)


def erase_record(graph: ir.Graph) -> None:
    for key in (_VERSION_KEY, _RECORD_KEY, FITTED_SAMPLES_KEY):
        graph.metadata_props.pop(key, None)


def model_outputs(graph: ir.Graph) -> list[ir.Value]:
    """The outputs that carry no state."""
    state = set(Record.of(graph).updates.values())
    return [value for value in graph.outputs if value.name not in state]


def expose_updates(graph: ir.Graph) -> None:
    """Make every update an output, as a caller who set the outputs anew may have dropped some."""
    record = Record.of(graph)
    values = values_by_name(graph) if record.updates else {}
    for variable, name in record.updates.items():
        if name not in values or variable not in graph.initializers:
            raise QuantizeError(
                f"the variable '{variable}' or its update was removed from the graph; put it back"
            )
        if not values[name].is_graph_output():
            graph.outputs.append(values[name])
