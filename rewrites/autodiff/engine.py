"""The backward walk, and the builder that gradient rules write with."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import onnx_ir as ir

from rewrites.autodiff import shapes
from rewrites.autodiff.replay import definition_of, has_definition, replay
from rewrites.builder import Builder
from rewrites.errors import QuantizeError, describe
from rewrites.topology import reads
from rewrites.values import copy_type

Gradients = Sequence[ir.Value | None]
Rule = Callable[..., Gradients]
_R = TypeVar("_R", bound=Rule)

RULES: dict[tuple[str, str], Rule] = {}
_STRAIGHT_THROUGH = "onnx_qat.straight_through"
_STOP_GRADIENT = "onnx_qat.stop_gradient"
_GRADIENT_AS_OUTPUT = "onnx_qat.gradient_as_output"


class NoGradientError(QuantizeError):
    """A node on the path has no rule, or its rule does not cover this form of it."""

    def __init__(self, node: ir.Node, reason: str = "there is no gradient rule for this operator") -> None:
        super().__init__(f"cannot differentiate {describe(node)}: {reason}")
        self.node = node
        self.reason = reason


def gradient(*op_types: str, domain: str = "") -> Callable[[_R], _R]:
    """Register `rule(op, node, *dys)`, which gets one gradient per output and returns one per input.

    None stands for zero in both directions, and trailing ones may be left out of the result. The inputs of
    a node with bodies are those of `topology.reads`.
    """

    def register(rule: _R) -> _R:
        RULES.update({(domain, op_type): rule for op_type in op_types})
        return rule

    return register


def mark_straight_through(node: ir.Node) -> None:
    """Let this one node hand its gradient to its first input unchanged, whatever its operator's rule."""
    node.metadata_props[_STRAIGHT_THROUGH] = "1"


def is_straight_through(node: ir.Node | None) -> bool:
    return node is not None and _STRAIGHT_THROUGH in node.metadata_props


def stop_gradient(node: ir.Node) -> None:
    """Let the node's results count as constants."""
    node.metadata_props[_STOP_GRADIENT] = "1"


def mark_gradient_as_output(node: ir.Node) -> None:
    """Say that the node makes a number of each row of its first input, and that its second output is that gradient."""
    node.metadata_props[_GRADIENT_AS_OUTPUT] = "1"


class GradientBuilder(Builder):
    """A builder that can differentiate the nodes of its graph, including those that it has just made.

    `on_missing` is told of each node that cannot be differentiated, whose gradient then counts as zero.
    Without it such a node raises `NoGradientError`. `overrides` take the place of registered rules.
    """

    def __init__(
        self,
        graph: ir.Graph,
        prefix: str,
        on_missing: Callable[[NoGradientError], None] | None = None,
        overrides: Mapping[tuple[str, str], Rule] | None = None,
    ) -> None:
        super().__init__(graph, prefix)
        self._rules = ChainMap(dict(overrides or {}), RULES)
        self._on_missing = on_missing
        self._varying: set[ir.Value] = set()

    def needs(self, value: ir.Value | None) -> bool:
        """Whether the gradient of this input is wanted. Rules need not check, as unused nodes are pruned."""
        return value in self._varying

    def sum_to_shape(self, value: ir.Value, like: ir.Value) -> ir.Value:
        """Undo the broadcast of `like`. It adds no node if the shapes prove that there was none."""
        return shapes.sum_to_shape(self, value, like)

    def differentiate_as(
        self, node: ir.Node, decompose: Callable[[], Sequence[ir.Value]], dys: Gradients
    ) -> Gradients:
        """The gradients of a node whose outputs `decompose` computes again, from simpler operators."""
        last = next(reversed(self.graph), None)
        outputs = decompose()
        emitted = list(itertools.takewhile(lambda each: each is not last, reversed(self.graph)))[::-1]
        seeds = [(y, dy) for y, dy in zip(outputs, dys, strict=False) if dy is not None]
        wrt = [x for x in dict.fromkeys(node.inputs) if x is not None and self.needs(x)]
        on_missing, self._on_missing = self._on_missing, None
        try:
            totals = dict(zip(wrt, self.backpropagate(emitted, seeds, wrt), strict=True))
        except NoGradientError as error:
            raise NoGradientError(node, f"in the {error.node.op_type} within it, {error.reason}") from error
        finally:
            self._on_missing = on_missing
        # An input that is listed twice must get its total only once.
        return [None if x is None else totals.pop(x, None) for x in node.inputs]

    def differentiate_definition(self, node: ir.Node, dys: Gradients) -> Gradients:
        """The gradients of a node that ONNX defines as a function of other operators."""
        if not has_definition(node, self.opset):
            raise NoGradientError(node)
        function = definition_of(node, self.opset)
        if function is None:
            raise NoGradientError(node, "the type or rank of an input is unknown; declare it in the model")
        return self.differentiate_as(
            node, lambda: replay(self, function.graph, node.inputs, function.attributes), dys
        )

    def backpropagate(
        self, nodes: Sequence[ir.Node], seeds: Iterable[tuple[ir.Value, ir.Value]], wrt: Sequence[ir.Value]
    ) -> list[ir.Value | None]:
        """Carry the seeds, pairs of a value and its gradient, back through sorted nodes to `wrt`."""
        outer, self._varying = self._varying, _varying_with(wrt, nodes)
        try:
            totals: dict[ir.Value, ir.Value] = {}
            for value, seed in seeds:
                self._accumulate(totals, value, seed)
            for node in reversed(nodes):
                self._step_back(node, totals)
            return [totals.get(value) for value in wrt]
        finally:
            self._varying = outer

    def _step_back(self, node: ir.Node, totals: dict[ir.Value, ir.Value]) -> None:
        inputs = reads(node)
        if not any(y in totals for y in node.outputs) or not any(map(self.needs, inputs)):
            return
        try:
            results = self._apply_rule(node, totals)
        except NoGradientError as error:
            if self._on_missing is None:
                raise
            self._on_missing(error)
            return
        for value, result in zip(inputs, results, strict=False):
            if value is not None and result is not None:
                self._accumulate(totals, value, result)

    def _apply_rule(self, node: ir.Node, totals: Mapping[ir.Value, ir.Value]) -> Gradients:
        dys = [totals.get(y) for y in node.outputs]
        if is_straight_through(node):
            return dys[:1]
        if _GRADIENT_AS_OUTPUT in node.metadata_props:
            return [self.Mul(node.outputs[1], self.Unsqueeze(dys[0], [1]))]
        rule = self._rules.get((node.domain, node.op_type))
        return self.differentiate_definition(node, dys) if rule is None else rule(self, node, *dys)

    def _accumulate(self, totals: dict[ir.Value, ir.Value], value: ir.Value, term: ir.Value) -> None:
        if not self.needs(value):
            return
        # A gradient is shaped like its value, which is often more than inference can tell.
        if term.producer() is not None and not term.is_graph_output():
            copy_type(term, value)
        totals[value] = self.Add(totals[value], term) if value in totals else term


def _varying_with(sources: Sequence[ir.Value], nodes: Sequence[ir.Node]) -> set[ir.Value]:
    """The values that change smoothly with the sources: integers and booleans end a path."""
    varying = set(sources)
    for node in nodes:
        if _STOP_GRADIENT not in node.metadata_props and any(value in varying for value in reads(node)):
            varying.update(y for y in node.outputs if y.dtype is None or y.dtype.is_floating_point())
    return varying
