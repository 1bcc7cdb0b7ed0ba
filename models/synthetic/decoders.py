"""Language models with random weights, in the forms that Optimum and onnxruntime-genai export."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.saving import save_model
from rewrites.values import Array

FLOAT, INT64, INT32 = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.INT32
START, END, LONGEST = 0, 1, 256
_MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Sizes:
    layers: int = 1
    width: int = 64
    heads: int = 2
    vocabulary: int = 260

    @property
    def head(self) -> int:
        return self.width // self.heads


class _Parts:
    """Layers whose weights follow from their names, so that several graphs can share them."""

    def __init__(self, sizes: Sizes, name: str) -> None:
        graph = ir.Graph([], [], nodes=[], opset_imports={"": 18}, name=name)
        self.sizes, self.op = sizes, Builder(graph)
        self.main = self.op

    def array(self, name: str, *shape: int) -> Array:
        rng = np.random.default_rng(list(name.encode()))
        if len(shape) == 1:
            # As in trained models, a few channels are far larger than the rest.
            return np.where(np.arange(shape[0]) % 23 == 5, 8, 1) * rng.uniform(0.3, 0.6, shape)
        return rng.standard_normal(shape, np.float32) / np.float32(
            np.sqrt(shape[1 if name == "table" else 0])
        )

    def weight(self, name: str, *shape: int) -> ir.Value:
        known = self.main.graph.initializers
        return known.get(name) or self.main.initializer(name, self.array(name, *shape).astype(np.float32))

    def table(self) -> ir.Value:
        return self.weight("table", self.sizes.vocabulary, self.sizes.width)

    def input(self, name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
        return self.main.input(name, like=ir.val("", dtype, ir.Shape(shape)))

    def output(self, name: str, value: ir.Value, *shape: int | str) -> None:
        y = self.op.output(name, value)
        y.dtype, y.shape = FLOAT, ir.Shape(shape)

    def linear(self, x: ir.Value, name: str, inputs: int = 1, outputs: int = 1) -> ir.Value:
        with self.op.scope(name):
            return self.op.MatMul(x, self.weight(name, inputs * self.sizes.width, outputs * self.sizes.width))

    def norm(self, x: ir.Value, name: str) -> ir.Value:
        op = self.op
        root = op.Sqrt(op.Add(op.reduce("ReduceMean", op.Pow(x, 2.0), [-1], keepdims=True), 1e-5))
        return op.Mul(op.Div(x, root), self.weight(name, self.sizes.width))

    def feed_forward(self, x: ir.Value, name: str) -> ir.Value:
        gate, up = (self.linear(x, f"{name}.{part}", outputs=2) for part in ("gate", "up"))
        return self.linear(
            self.op.Mul(self.op.Mul(gate, self.op.Sigmoid(gate)), up), f"{name}.down", inputs=2
        )

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        return self.op.Gather(self.op.Shape(x), axis)

    def heads(self, x: ir.Value, name: str) -> ir.Value:
        op = self.op
        shape = op.Concat(
            *(op.Unsqueeze(self.size(x, axis), [0]) for axis in (0, 1)), [-1, self.sizes.head], axis=0
        )
        return op.Transpose(op.Reshape(self.linear(x, name), shape), perm=[0, 2, 1, 3])

    def attend(self, qkv: list[ir.Value], mask: ir.Value | None, is_causal: bool, name: str) -> ir.Value:
        op, (q, k, v) = self.op, qkv
        scores = op.Mul(op.MatMul(q, op.Transpose(k, perm=[0, 1, 3, 2])), self.sizes.head**-0.5)
        if mask is not None:
            scores = op.Where(op.Unsqueeze(op.Equal(mask, 0), [1, 2]), -1e30, scores)
        if is_causal:
            new, total = self.size(q, 2), self.size(k, 2)
            own = op.Unsqueeze(op.Range(op.Sub(total, new), total, 1), [1])
            scores = op.Where(op.Greater(op.Range(0, total, 1), own), -1e30, scores)
        joined = op.Transpose(op.MatMul(op.Softmax(scores, axis=-1), v), perm=[0, 2, 1, 3])
        return self.linear(op.Reshape(joined, [0, 0, self.sizes.width]), name)

    def model(self) -> ir.Model:
        self.main.graph.sort()
        return ir.Model(self.main.graph, ir_version=10)


def _frequencies(sizes: Sizes) -> Array:
    return np.asarray(1000.0 ** -np.linspace(0, 1, sizes.head // 2, endpoint=False), np.float32)


def optimum_decoder(sizes: Sizes, table: str = "tied") -> ir.Model:
    """A Llama in plain operators. Its `table` is "tied" to the output layer, written "twice", or its "own"."""
    parts = _Parts(sizes, "optimum")
    op = parts.op
    ids = parts.input("input_ids", INT64, "batch_size", "sequence_length")
    mask = parts.input("attention_mask", INT64, "batch_size", "total_sequence_length")
    positions = parts.input("position_ids", INT64, "batch_size", "sequence_length")
    with op.scope("rotary"):
        times = op.Cast(op.Unsqueeze(positions, [1]), to=FLOAT)
        angles = op.MatMul(op.initializer("frequencies", _frequencies(sizes)[None, :, None]), times)
        angles = op.Unsqueeze(op.Transpose(op.Concat(angles, angles, axis=1), perm=[0, 2, 1]), [1])
    cos, sin = op.Cos(angles), op.Sin(angles)

    def turned(x: ir.Value) -> ir.Value:
        first, second = op.node("Split", x, outputs=2, axis=-1, num_outputs=2).outputs
        return op.Add(op.Mul(x, cos), op.Mul(op.Concat(op.Neg(second), first, axis=-1), sin))

    x, presents = op.Gather(parts.table(), ids), {}
    for layer in range(sizes.layers):
        normed = parts.norm(x, f"{layer}.norm")
        q, k, v = (parts.heads(normed, f"{layer}.{part}") for part in "qkv")
        for kind, new in (("key", turned(k)), ("value", v)):
            shape = "batch_size", sizes.heads, "past_sequence_length", sizes.head
            past = parts.input(f"past_key_values.{layer}.{kind}", FLOAT, *shape)
            presents[f"present.{layer}.{kind}"] = op.Concat(past, new, axis=2)
        x = op.Add(x, parts.attend([turned(q), *list(presents.values())[-2:]], mask, True, f"{layer}.o"))
        x = op.Add(x, parts.feed_forward(parts.norm(x, f"{layer}.second_norm"), str(layer)))
    if table == "tied":
        head = op.Transpose(parts.table(), perm=[1, 0])
    elif table == "twice":
        head = op.initializer(
            "head", np.ascontiguousarray(parts.array("table", sizes.vocabulary, sizes.width).T)
        )
    else:
        head = parts.weight("head", sizes.width, sizes.vocabulary)
    logits = op.MatMul(parts.norm(x, "last_norm"), head)
    parts.output("logits", logits, "batch_size", "sequence_length", sizes.vocabulary)
    for name, present in presents.items():
        parts.output(name, present, "batch_size", sizes.heads, "total_sequence_length", sizes.head)
    return parts.model()


def genai_decoder(sizes: Sizes) -> ir.Model:
    """A Llama in onnxruntime's fused operators, whose caches leave the size of a head open."""
    parts = _Parts(sizes, "genai")
    op, caches = parts.op, []
    op.graph.opset_imports[_MICROSOFT] = 1
    ids = parts.input("input_ids", INT64, "batch_size", "sequence_length")
    mask = parts.input("attention_mask", INT64, "batch_size", "total_sequence_length")
    lengths = (
        op.Cast(op.Sub(op.reduce("ReduceSum", mask, [1]), 1), to=INT32),
        op.Cast(parts.size(mask, 1), to=INT32),
    )
    angles = np.arange(LONGEST, dtype=np.float32)[:, None] * _frequencies(sizes)
    turns = op.initializer("cos_cache", np.cos(angles)), op.initializer("sin_cache", np.sin(angles))
    head = op.initializer("head", np.ascontiguousarray(parts.array("table", sizes.vocabulary, sizes.width).T))

    def typed(node: ir.Node, *shape: int | str) -> ir.Value:
        node.outputs[0].dtype, node.outputs[0].shape = FLOAT, ir.Shape(shape)
        return node.outputs[0]

    def added(x: ir.Value, branch: ir.Value, name: str) -> tuple[ir.Value, ir.Value]:
        gain = parts.weight(name, sizes.width)
        node = op.foreign(
            _MICROSOFT, "SkipSimplifiedLayerNormalization", x, branch, gain, outputs=4, epsilon=1e-5
        )
        node.outputs[1].name = node.outputs[2].name = ""
        return node.outputs[3], typed(node, "batch_size", "sequence_length", sizes.width)

    x = op.Gather(op.Transpose(head, perm=[1, 0]), ids)
    normed = parts.norm(x, "0.norm")
    for layer in range(sizes.layers):
        shape = "batch_size", sizes.heads, "past_sequence_length", "kv_cache_dim"
        pasts = [parts.input(f"past_key_values.{layer}.{kind}", FLOAT, *shape) for kind in ("key", "value")]
        operands = parts.linear(normed, f"{layer}.qkv", outputs=3), None, None, *pasts, *lengths, *turns
        counts = {"num_heads": sizes.heads, "kv_num_heads": sizes.heads}
        node = op.foreign(_MICROSOFT, "GroupQueryAttention", *operands, outputs=3, do_rotary=1, **counts)
        caches += zip((f"present.{layer}.key", f"present.{layer}.value"), node.outputs[1:], strict=True)
        attended = typed(node, "batch_size", "sequence_length", sizes.width)
        x, normed = added(x, parts.linear(attended, f"{layer}.o"), f"{layer}.second_norm")
        x, normed = added(x, parts.feed_forward(normed, str(layer)), f"{layer + 1}.norm")
    parts.output("logits", op.MatMul(normed, head), "batch_size", "sequence_length", sizes.vocabulary)
    for name, present in caches:
        present.name, present.dtype = name, FLOAT
        present.shape = ir.Shape(["batch_size", sizes.heads, "total_sequence_length", "kv_cache_dim"])
        op.graph.outputs.append(present)
    return parts.model()


def encoder(sizes: Sizes) -> ir.Model:
    parts = _Parts(sizes, "encoder")
    ids, mask = (
        parts.input(name, INT64, "batch_size", "encoder_length") for name in ("input_ids", "attention_mask")
    )
    x = parts.op.Gather(parts.table(), ids)
    normed = parts.norm(x, "encoder.norm")
    x = parts.op.Add(
        x, parts.attend([parts.heads(normed, f"encoder.{each}") for each in "qkv"], mask, False, "encoder.o")
    )
    parts.output(
        "last_hidden_state", parts.norm(x, "encoder.last_norm"), "batch_size", "encoder_length", sizes.width
    )
    return parts.model()


def decoder_of_encoder(sizes: Sizes, steps: str) -> ir.Model:
    """A decoder of one layer for the "first" step, for the "later" ones, or "merged" for both."""
    parts = _Parts(sizes, "decoder")
    mask = parts.input("encoder_attention_mask", INT64, "batch_size", "encoder_length")
    ids = parts.input("input_ids", INT64, "batch_size", "decoder_length")
    if steps != "later":
        states = parts.input("encoder_hidden_states", FLOAT, "batch_size", "encoder_length", sizes.width)
    caches = {
        f"0.{side}.{kind}": f"{side}_length" for side in ("decoder", "encoder") for kind in ("key", "value")
    }
    pasts = [
        parts.input(f"past_key_values.{name}", FLOAT, "batch_size", sizes.heads, f"past_{length}", sizes.head)
        for name, length in (caches.items() if steps != "first" else ())
    ]

    def step(is_first: bool) -> list[ir.Value]:
        op = parts.op
        x = op.Gather(parts.table(), ids)
        normed = parts.norm(x, "norm")
        q, *own = (parts.heads(normed, f"self.{each}") for each in "qkv")
        own = own if is_first else [op.Concat(*pair, axis=2) for pair in zip(pasts, own, strict=False)]
        x = op.Add(x, parts.attend([q, *own], None, True, "self.o"))
        cross = [parts.heads(states, f"cross.{each}") for each in "kv"] if is_first else pasts[2:]
        x = op.Add(
            x,
            parts.attend(
                [parts.heads(parts.norm(x, "cross.norm"), "cross.q"), *cross], mask, False, "cross.o"
            ),
        )
        logits = op.MatMul(parts.norm(x, "last_norm"), op.Transpose(parts.table(), perm=[1, 0]))
        placeholder = np.zeros((0, sizes.heads, 1, sizes.head), np.float32)
        return [logits, *own, *(cross if is_first else [op.constant(placeholder)] * 2)]

    if steps == "merged":
        bodies = []
        for is_first in (False, True):
            parts.op = parts.main.body("step")
            for value in step(is_first):
                parts.op.output("result", value).dtype = FLOAT
            bodies.append(parts.op.graph)
        parts.op, flag = parts.main, parts.input("use_cache_branch", ir.DataType.BOOL, 1)
        logits, *presents = parts.op.node(
            "If", flag, outputs=5, then_branch=bodies[0], else_branch=bodies[1]
        ).outputs
    else:
        logits, *presents = step(steps == "first")[: 5 if steps == "first" else 3]
    parts.output("logits", logits, "batch_size", "decoder_length", sizes.vocabulary)
    for (name, length), present in zip(caches.items(), presents, strict=False):
        parts.output(f"present.{name}", present, "batch_size", sizes.heads, f"total_{length}", sizes.head)
    return parts.model()


def write_tokenizer(folder: Path) -> None:
    """One token for each byte, and one that starts a text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    words = ["<s>", "</s>", "<pad>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.add_special_tokens(words[:4])
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A $B:1", [("<s>", START)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "GPT2Tokenizer",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_folder(folder: Path, form: str, sizes: Sizes) -> Path:
    """The `form` is "optimum", "genai" or "encoder-decoder"."""
    folder.mkdir(parents=True)
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps({"decoder_start_token_id": START, "eos_token_id": END}))
    if form == "encoder-decoder":
        save_model(encoder(sizes), folder / "encoder_model.onnx")
        for name, steps in (("model", "first"), ("model_merged", "merged"), ("with_past_model", "later")):
            save_model(decoder_of_encoder(sizes, steps), folder / f"decoder_{name}.onnx")
    elif form == "optimum":
        save_model(optimum_decoder(sizes), folder / "model.onnx")
    else:
        save_model(genai_decoder(sizes), folder / "model.onnx", external_data=True)
        (folder / "genai_config.json").write_text(json.dumps(_genai_config(sizes)))
    return folder


def _genai_config(sizes: Sizes) -> dict[str, object]:
    decoder = {"filename": "model.onnx", "head_size": sizes.head, "hidden_size": sizes.width}
    decoder |= {"num_attention_heads": sizes.heads, "num_key_value_heads": sizes.heads}
    decoder |= {"num_hidden_layers": sizes.layers}
    model = {"type": "llama", "vocab_size": sizes.vocabulary, "context_length": LONGEST, "decoder": decoder}
    model |= {"bos_token_id": START, "eos_token_id": END, "pad_token_id": END}
    return {"model": model, "search": {"max_length": LONGEST, "past_present_share_buffer": True}}
