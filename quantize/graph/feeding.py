"""Opens data for a model, and tells it what only the graph knows: the masks, and whether rows are samples."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import onnx_ir as ir

from quantize.data import Data, DataOptions, Samples, open_samples
from quantize.data.batch_axis import Trial
from quantize.data.signature import Signature
from quantize.graph.encoder_decoder import EncoderDecoder
from quantize.graph.files import open_reference
from quantize.graph.folders import ENCODER
from quantize.graph.modes import float_model
from quantize.graph.roles import Roles
from quantize.graph.signatures import signature_for
from quantize.runtime.backend import Backend
from rewrites.builder import Builder
from rewrites.editing import keep_outputs
from rewrites.errors import QuantizeError
from rewrites.layers import LINEAR_OPS, RECURRENT_OPS
from rewrites.program import Program, RunError
from rewrites.topology import bodies_of, nodes_behind, reads
from rewrites.values import Array, attribute, constant_of, is_float, is_op, name_of

# Behind these, one sample's results may depend on the others although the model has a batch axis.
_UNSTEADY_OPS = (
    *("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Compress", "DynamicQuantizeLinear", "NonMaxSuppression", "NonZero", "TopK", "Unique"),
)
# A first token's logits change by no more than this share of the others' change if it cannot see them.
_ROUNDING = 1e-4


def samples_for(
    model: ir.Model, data: Data, reading: DataOptions, threads: int, like: Samples | None = None
) -> Samples:
    """The model may be a float one or a training graph. Further data is read `like` the first."""
    samples = _open(model, data, reading, threads, like)
    if samples.signature.predicts_tokens:
        samples.is_causal = _is_causal(model, samples, threads) if like is None else like.is_causal
    return samples


def _is_causal(model: ir.Model, samples: Samples, threads: int) -> bool:
    """Without caches, only a trial tells a decoder from a model that fills in masked tokens."""
    roles = Roles.of(model.graph)
    if roles.caches or roles.tokens is None:
        return bool(roles.caches)
    program = Backend(threads).open(float_model(model, original=False, outputs=[roles.heads[0].scores]))
    inputs, name = next(samples.batches([0], 1)).inputs, roles.tokens.ids
    if roles.padding_mask is not None:
        inputs[roles.padding_mask] = np.ones_like(inputs[roles.padding_mask])
    other = inputs[name].copy()
    other[..., 1:] = other[..., 1:] == 0
    with explaining_tokens(samples):
        (one,), (two,) = (program.run(inputs | {name: ids}).values() for ids in (inputs[name], other))
    return bool(np.abs(one - two)[:, 0].max() <= _ROUNDING * np.abs(one - two).max())


@contextlib.contextmanager
def explaining_tokens(samples: Samples) -> Iterator[None]:
    """Add the two usual causes to the error of a model that fails on token ids."""
    try:
        yield
    except RunError as error:
        if samples.signature.tokens is None or "cannot run" not in str(error):
            raise
        raise RunError(
            f"{error}; check that the tokenizer is the model's, and that the model reads as many tokens "
            "as --sequence-length gives a sample"
        ) from error


def _open(model: ir.Model, data: Data, reading: DataOptions, threads: int, like: Samples | None) -> Samples:
    signature = signature_for(model.graph) if like is None else like.signature
    probe = _Probe(model, threads) if like is None else None
    encoder = reading.beside_model(ENCODER)
    if encoder is None or signature.tokens is None or not signature.tokens.follows_encoder:
        return open_samples(data, signature, reading, probe)
    if (own := _unless_for_encoder(data, signature, reading, probe)) is not None:
        return own
    sources = samples_for(open_reference(encoder), data, reading, threads)
    return open_samples(EncoderDecoder(reading, Backend(threads)).batches_for(signature, sources), signature)


def _unless_for_encoder(
    data: Data, signature: Signature, reading: DataOptions, probe: "_Probe | None"
) -> Samples | None:
    """Open a decoder's data if it holds the decoder's own inputs."""
    if isinstance(data, Samples):
        return data if data.signature.names == signature.names else None
    if not isinstance(data, str | os.PathLike | Mapping | Sequence):
        # It can be read only once.
        return open_samples(data, signature, reading, probe)
    with contextlib.suppress(QuantizeError):
        return open_samples(data, signature, reading, probe)
    return None


class _Probe:
    """Runs the float model. Most data needs no trial, so the session is opened by the first."""

    def __init__(self, model: ir.Model, threads: int) -> None:
        self._model, self._backend = model, Backend(threads, optimize=False)

    def __call__(self, feed: Mapping[str, Array]) -> Trial:
        program, groups = self._opened
        results = program.run(feed)
        return Trial(*([results[name] for name in names] for names in groups))

    @cached_property
    def _opened(self) -> tuple[Program, tuple[list[str], list[str]]]:
        model = float_model(self._model, original=False)
        graph, steady = model.graph, _steady_nodes(model.graph)
        outputs = [value for value in graph.outputs if isinstance(value.type, ir.TensorType)]
        layers = [node for node in steady if _is_layer(node)]
        earlier = nodes_behind(value for node in layers for value in reads(node) if value is not None)
        last = [y for node in layers if node not in earlier for y in node.outputs if _is_used(y)]
        op = Builder(graph, "probe")
        last = [op.output("layer", y) for y in last if y.type is None or is_float(y)]
        watched = [y for y in outputs if is_float(y) and y.producer() in steady]
        # All outputs stay, since any node that fails on a few rows shows that they are no samples.
        keep_outputs(graph, [*outputs, *last])
        return self._backend.open(model), (list(map(name_of, last)), list(map(name_of, watched)))


def _steady_nodes(graph: ir.Graph) -> dict[ir.Node, None]:
    steady: dict[ir.Node, None] = {}
    for node in graph:
        producers = (value.producer() for value in reads(node) if value is not None)
        if not _is_unsteady(node) and all(each is None or each in steady for each in producers):
            steady[node] = None
    return steady


def _is_unsteady(node: ir.Node) -> bool:
    is_live_dropout = is_op(node, "Dropout") and len(node.inputs) > 2 and _may_be_true(node.inputs[2])
    if is_op(node, *_UNSTEADY_OPS) or attribute(node, "training_mode") or is_live_dropout:
        return True
    return any(_is_unsteady(inner) for body in bodies_of(node) for inner in body)


def _may_be_true(flag: ir.Value | None) -> bool:
    constant = constant_of(flag)
    return flag is not None and (constant is None or bool(constant))


def _is_layer(node: ir.Node) -> bool:
    inner = (each for body in bodies_of(node) for each in body)
    return is_op(node, *LINEAR_OPS, *RECURRENT_OPS, "Einsum") or any(map(_is_layer, inner))


def _is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()
