"""Which variables belong to the layers that the user froze."""

from collections.abc import Sequence

import onnx_ir as ir

from quantize.graph.modes import float_model
from quantize.graph.quantizer import quantizers_in
from quantize.graph.record import TRAINABLE_VARIABLES, Record
from quantize.planning.selection import Selector, matching_names
from rewrites.errors import QuantizeError
from rewrites.layers import added_bias
from rewrites.topology import reads
from rewrites.values import name_of, required_inputs


def frozen_variables(model: ir.Model, patterns: Sequence[str]) -> set[str]:
    """Return the matching parameters and those of matching nodes, plus their ranges and those of the nodes' outputs."""
    if not patterns:
        return set()
    graph = float_model(model, original=False).graph
    parameters = set(Record.of(model.graph).collection(TRAINABLE_VARIABLES))
    selector, sources = Selector(graph), _sources_of_constants(graph)
    ranges: dict[str | None, set[str]] = {}
    for quantizer in quantizers_in(model.graph):
        maker = quantizer.x.producer()
        for owner in sources.get(name_of(quantizer.x)) or [None if maker is None else maker.name]:
            ranges.setdefault(owner, set()).update(map(name_of, quantizer.variables.values()))
    frozen: set[str] = set()
    for pattern in patterns:
        named = set(matching_names(pattern, parameters))
        nodes = _with_bias_additions(selector.find(pattern) if named else selector.matching(pattern))
        operands = [name_of(value) for node in nodes for value in reads(node) if value is not None]
        named |= parameters & {source for name in operands for source in sources.get(name, ())}
        found = named.union(*(ranges.get(owner, ()) for owner in (*named, *(node.name for node in nodes))))
        if not found:
            raise QuantizeError(
                f"the pattern '{pattern}' matches nothing that trains; name a layer or a weight"
            )
        frozen |= found
    return frozen


def require_free_variables(model: ir.Model, frozen: set[str]) -> None:
    """Refuse patterns that freeze all that any pattern can, which is all but the ranges of the model's inputs."""
    inner = (each for each in quantizers_in(model.graph) if not each.x.is_graph_input())
    ranges = (name_of(variable) for each in inner for variable in each.variables.values())
    if frozen and frozen.issuperset([*Record.of(model.graph).collection(TRAINABLE_VARIABLES), *ranges]):
        raise QuantizeError("nothing can be trained, as all is frozen; leave out the steps, or freeze less")


def _with_bias_additions(nodes: list[ir.Node]) -> list[ir.Node]:
    """Return the nodes plus each Add that holds the bias of one of them, as after a MatMul."""
    readers = (reader for node in nodes for reader in node.outputs[0].consumers())
    return nodes + [reader for reader in readers if added_bias(reader) is not None]


def _sources_of_constants(graph: ir.Graph) -> dict[str, set[str]]:
    """Map each value that depends on no input, such as a transposed weight, to the initializers behind it."""
    sources = {name: {name} for name in graph.initializers}
    varying = set(required_inputs(graph))
    for node in graph:
        operands = [value for value in reads(node) if value is not None]
        if varying.isdisjoint(operands):
            behind = {source for value in operands for source in sources.get(name_of(value), ())}
            sources |= {value.name or "": behind for value in node.outputs}
        else:
            varying.update(node.outputs)
    return sources
