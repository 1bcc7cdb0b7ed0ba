"""What a model's inputs and outputs mean. Calibration, metrics and losses all get this from `Roles`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import onnx_ir as ir

from quantize.data.tokens import TokenInputs, is_present
from quantize.graph.dataflow import origin_of
from quantize.graph.pinning import EXPOSED, PINNED
from quantize.graph.quantizer import is_quantizer
from quantize.graph.record import model_outputs
from quantize.graph.selections import is_layer
from rewrites.errors import QuantizeError, suggest
from rewrites.values import Array, attribute, input_of, is_float, is_op, name_of, rank_of, required_inputs

# The input that marks real tokens, by the convention of Hugging Face's exporters.
_PADDING_MASK = "attention_mask"
_EMBEDDING_NAMES = re.compile("embed|hidden_state|pooler|feature", re.IGNORECASE)
# Without caches, only so many classes for each token show a vocabulary.
_SMALLEST_VOCABULARY = 256

# What an output holds decides how its error is measured. None leaves that to its numbers.
OutputKind = Literal["classes", "embedding", "lengths", "tokens", "values", "waveform"]


@dataclass(frozen=True)
class Head:
    """A float result of the model, by the names of its tensors."""

    # These name the model's output and the float tensor behind it, which for an ArgMax is its input.
    name: str
    scores: str
    # The scores before the output activation, which is Softmax, LogSoftmax, Sigmoid or none.
    logits: str
    activation: str | None = None
    axis: int = -1
    kind: OutputKind | None = None

    @property
    def has_classes(self) -> bool:
        """Whether its activation says that `axis` holds exclusive classes."""
        return self.activation in ("Softmax", "LogSoftmax")

    def class_axis(self, scores: Array) -> int | None:
        """The axis of classes, if any, inferred without labels from its kind or from a rank of 2."""
        is_known = self.kind in ("classes", "tokens")
        if scores.ndim < 2 or not (is_known or (scores.ndim == 2 and (self.kind is None or self.activation))):
            return None
        axis = self.axis if is_known else 1
        return axis if scores.shape[axis] > 1 else None


@dataclass(frozen=True)
class Roles:
    """The roles of a graph's inputs and outputs. It holds only names, so it fits copies and keeps no weights alive."""

    # The input that marks real tokens, if there is one. All other inputs hold samples.
    padding_mask: str | None
    # The outputs that a loss can reach.
    heads: list[Head]
    tokens: TokenInputs | None = None
    # The outputs that hold keys and values for the next step. They are neither a loss nor a figure.
    caches: frozenset[str] = frozenset()

    @classmethod
    def of(cls, graph: ir.Graph) -> Self:
        inputs, outputs = required_inputs(graph), model_outputs(graph)
        tokens = TokenInputs.among([value for value in inputs if PINNED not in value.metadata_props])
        mask = _PADDING_MASK if any(value.name == _PADDING_MASK for value in inputs) else None
        caches = frozenset(filter(is_present, map(name_of, outputs if tokens else ())))
        heads: dict[ir.Value, Head] = {}
        selected = _selected_tensors(graph)
        for output in (output for output in outputs if output.name not in caches):
            scores = _look_through(output, "ArgMax", "Cast", "Identity")
            # A file need not state the types of its inner tensors.
            is_scores = is_float(scores) or (scores.type is None and (is_float(output) or _argmax_of(output)))
            exposed = node.metadata_props.get(EXPOSED) if (node := output.producer()) else None
            # Scores that are themselves an output take that output's name, not the name of their ArgMax.
            takes_name = scores not in heads or (is_float(output) and not exposed)
            if not is_scores or scores.producer() is None or not takes_name:
                continue
            head = _head_for(output, scores)
            if exposed == "lengths":
                head = Head(head.name, head.scores, head.scores, kind="lengths")
            elif head.kind is None and (exposed == "cause" or scores in selected):
                head = replace(head, kind="values")
            elif tokens is not None and _is_over_vocabulary(head, output, bool(caches), is_first=not heads):
                # The logits lead, whatever the exporter put before them.
                head, heads = replace(head, kind="tokens"), {scores: head} | heads
            heads[scores] = head
        return cls(mask or (tokens.mask if tokens else None), list(heads.values()), tokens, caches)

    @property
    def predicts_tokens(self) -> bool:
        """Whether it is a language model, whose first head holds logits over the vocabulary for each token."""
        return bool(self.heads) and self.heads[0].kind == "tokens"

    @property
    def shares_weights(self) -> bool:
        """Whether its first step and its later ones are separate graphs, in branches or in files, on equal weights."""
        tokens = self.tokens
        return tokens is not None and (
            tokens.branch is not None or (tokens.follows_encoder and bool(self.caches))
        )

    def labelled_head(self, name: str | None) -> Head | None:
        """The named output, or else the first. None if the model has no float output."""
        names = [head.name for head in self.heads]
        if name is not None and name not in names:
            raise QuantizeError(f"the model has no float output '{name}'; {suggest(name, names)}")
        return self.heads[0 if name is None else names.index(name)] if self.heads else None

    def real_tokens(self, inputs: Mapping[str, Array]) -> Array | None:
        """Which tokens of a batch are not padding. None if the model has no padding mask."""
        return None if self.padding_mask is None else np.not_equal(inputs[self.padding_mask], 0)

    def real_positions(self, inputs: Mapping[str, Array], tensor: Array) -> Array | None:
        """`real_tokens`, shaped to broadcast against a tensor. None unless the tensor has a vector for each token.

        A transformer's results for padding are never read, and their large errors would hide all others.
        """
        return positions_in(tensor, self.real_tokens(inputs))


def positions_in(tensor: Array, real_tokens: Array | None) -> Array | None:
    """`Roles.real_positions`, for a caller that kept only the `real_tokens` of a batch."""
    if real_tokens is None or tensor.ndim != 3 or tensor.shape[:2] != real_tokens.shape:
        return None
    return real_tokens[..., None]


def _is_over_vocabulary(head: Head, output: ir.Value, has_caches: bool, is_first: bool) -> bool:
    if head.activation is not None or not is_float(output) or rank_of(output) not in (3, None):
        return False
    if not is_first and head.name != "logits":
        return False
    if has_caches:
        return head.kind != "embedding"
    classes = output.shape[-1] if output.shape else None
    if head.kind != "classes" or not isinstance(classes, int) or classes < _SMALLEST_VOCABULARY:
        return False
    assert output.graph is not None
    tables = (input_of(node, 0).shape for node in output.graph.all_nodes() if is_op(node, "Gather"))
    return any(shape is None or (len(shape) == 2 and shape[0] == classes) for shape in tables)


def _selected_tensors(graph: ir.Graph) -> set[ir.Value]:
    """The tensors that are made of what a pinned selection picked, such as rows of boxes. They hold no classes."""
    selected = {value for value in graph.inputs if PINNED in value.metadata_props}
    for node in graph if selected else ():
        if is_op(node, "TopK") or (not is_layer(node) and not selected.isdisjoint(node.inputs)):
            selected.update(node.outputs)
    return selected


def _head_for(output: ir.Value, scores: ir.Value) -> Head:
    names = name_of(output), name_of(scores)
    last = _look_through(scores, "Identity", past_quantizers=True).producer()
    if last is None or not is_op(last, "Softmax", "LogSoftmax", "Sigmoid"):
        if (argmax := _argmax_of(output)) is not None:
            return Head(*names, name_of(scores), axis=attribute(argmax, "axis", 0), kind="classes")
        return Head(*names, name_of(scores), kind=_kind_of(output, scores))
    kind: OutputKind = "values" if last.op_type == "Sigmoid" else "classes"
    return Head(*names, name_of(input_of(last, 0)), last.op_type, attribute(last, "axis", -1), kind)


def _argmax_of(output: ir.Value) -> ir.Node | None:
    node = _look_through(output, "Cast", "Identity").producer()
    return node if is_op(node, "ArgMax") else None


def _kind_of(output: ir.Value, scores: ir.Value) -> OutputKind | None:
    """Tell logits and embeddings by the names that exporters give them, or by a normalization at the end."""
    name, is_vector = name_of(output), (rank_of(scores) or rank_of(output) or 0) <= 3
    # Pixels' classes may lie on either of two axes, so those are left to the measure by channel.
    if "logit" in name.lower() and is_vector:
        return "classes"
    last = origin_of(scores)
    normalizes = is_op(last, "LayerNormalization", "LpNormalization", "RMSNormalization")
    if last is not None and is_op(last, "Div"):
        divisor = _look_through(input_of(last, 1), "Expand", "Clip", "Max", "Add")
        normalizes = is_op(divisor.producer(), "ReduceL2", "Sqrt", "Pow")
    return "embedding" if is_vector and (normalizes or _EMBEDDING_NAMES.search(name)) else None


def _look_through(value: ir.Value, *op_types: str, past_quantizers: bool = False) -> ir.Value:
    while (node := value.producer()) is not None:
        if is_op(node, "Cast") and value.dtype == ir.DataType.FLOAT:
            break
        if not (is_op(node, *op_types) or (past_quantizers and is_quantizer(node))):
            break
        value = input_of(node, 0)
    return value
