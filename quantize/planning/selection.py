"""Which nodes the user's scope, skip patterns and rules select. It is an error if one selects nothing."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase

import onnx_ir as ir

from quantize.targets.options import LayerSettings, PlanRule, RewriteOptions
from rewrites.errors import QuantizeError, suggest
from rewrites.layers import weights_of
from rewrites.passes.fold_batch_norm import FOLDED
from rewrites.passes.integer_forms import former_labels


def matching_names(pattern: str, names: Collection[str]) -> list[str]:
    """A name that exists is taken literally, even if it holds brackets or stars. Anything else is a glob."""
    return [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]


class Selector:
    def __init__(self, graph: ir.Graph) -> None:
        self._nodes = list(graph.all_nodes())
        self._by_label: dict[str, list[ir.Node]] = {}

    def _labelled(self) -> dict[str, list[ir.Node]]:
        """The nodes by label: a node's name, its op type, and the names of its first output and of its weights.

        A fused node also has those of the nodes that it replaced.
        """
        if not self._by_label:
            for node in self._nodes:
                weights = [(weight.value.name or "").removesuffix(FOLDED) for weight in weights_of(node)]
                for label in (node.name, node.op_type, node.outputs[0].name, *weights, *former_labels(node)):
                    self._by_label.setdefault(label or "", []).append(node)
        return self._by_label

    def find(self, pattern: str) -> list[ir.Node]:
        """The nodes that a pattern picks, for `--skip`, `--freeze` and plan rules alike."""
        labels = self._labelled()
        found = [node for label in matching_names(pattern, labels) for node in labels[label]]
        # TensorFlow names the first MatMul "MatMul", and a pattern for it does not mean the others.
        return [node for node in found if node.name == pattern] or found

    def matching(self, pattern: str) -> list[ir.Node]:
        """As `find`, but a pattern that picks nothing is an error."""
        if not (found := self.find(pattern)):
            raise QuantizeError(
                f"the pattern '{pattern}' matches no node; {suggest(pattern, self._labelled())}"
            )
        return found

    def picked_by(self, rule: PlanRule) -> list[ir.Node]:
        nodes = self._nodes if rule.match is None else self.matching(rule.match)
        if rule.op_type is None:
            return nodes
        found = [
            node
            for node in nodes
            if rule.op_type.strip().lower() in map(str.lower, (node.op_type, *former_labels(node)))
        ]
        if not found:
            among = "" if rule.match is None else f" that matches '{rule.match}'"
            known = sorted({node.op_type for node in nodes})
            raise QuantizeError(
                f"no node{among} has the op type '{rule.op_type}'; {suggest(rule.op_type, known)}"
            )
        return found

    def outside(self, scope: str | None) -> Sequence[ir.Node]:
        if not scope:
            return []
        # PyTorch's exporter starts every name with a slash.
        prefix = scope.strip("/") + "/"
        outside = [node for node in self._nodes if not f"{node.name}/".lstrip("/").startswith(prefix)]
        if len(outside) == len(self._nodes):
            scopes = {(node.name or "").rpartition("/")[0] for node in self._nodes} - {""}
            raise QuantizeError(f"no node is in the scope '{scope}'; {suggest(scope, sorted(scopes))}")
        return outside

    def settings(self, options: RewriteOptions) -> dict[ir.Node, LayerSettings]:
        """What the rules, and then the skip patterns, say about each node that they pick."""
        settings: dict[ir.Node, LayerSettings] = {}
        for rule in (
            *options.rules,
            *(PlanRule(pattern, None, LayerSettings(skip=True)) for pattern in options.skip),
        ):
            given = {key: value for key, value in asdict(rule.settings).items() if value is not None}
            for node in self.picked_by(rule):
                settings[node] = replace(settings.get(node, LayerSettings()), **given)
        return settings
