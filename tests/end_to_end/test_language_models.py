"""Decoders of both forms, from token ids to a file that generates."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import quantize
from models.synthetic.decoders import Sizes, optimum_decoder, write_folder
from quantize.calibration import language
from quantize.cli import main
from quantize.graph.modes import float_model
from quantize.metrics.comparison import Comparison
from quantize.pipeline import whole
from rewrites import mapped
from rewrites.builder import Builder
from rewrites.editing import keep_outputs
from tests.language_support import FORMS, TINY, WIDE, divergence, logits_of, perplexity, sentences, token_ids
from tests.selection import full_only
from tests.support import as_proto, parse, plain_session

IDS, UNSEEN = token_ids(40), token_ids(2, 96, seed=1)
FOUR_BITS = {"weight_bits": 4, "block_size": 32}


def kernels_of(model, tmp_path):
    plain_session(model, save_to=tmp_path / "fused.onnx")
    return [node.op_type for node in ir.load(tmp_path / "fused.onnx").graph.all_nodes()]


def distance(model, exported, chunk=None):
    return divergence(logits_of(model, UNSEEN), logits_of(exported, UNSEEN, chunk))


def tables_in(model):
    return [
        each
        for each in as_proto(model).graph.initializer
        if sorted(each.dims) == [TINY.width, TINY.vocabulary]
    ]


@pytest.mark.parametrize("form", FORMS)
def test_four_bits_run_in_blocks_with_one_table(form, tmp_path):
    model = FORMS[form](TINY)
    exported = quantize.quantize_model(model, IDS, **FOUR_BITS)
    kernels = kernels_of(exported, tmp_path)
    assert kernels.count("MatMulNBits") == {"optimum": 8, "genai": 6}[form]
    assert "DequantizeLinear" not in kernels
    assert [table.data_type for table in tables_in(exported)] == [onnx.TensorProto.INT4]
    assert not [name for name in exported.graph.initializers if "zero_point" in name]
    nearest = quantize.quantize_model(model, IDS, calibrator="minmax", **FOUR_BITS)
    assert distance(model, exported, chunk=1) < 0.6 * distance(model, nearest)


def test_the_default_is_dynamic_and_holds_beyond_the_samples_length(tmp_path):
    model = optimum_decoder(WIDE)
    exported = quantize.quantize_model(model, IDS)
    assert kernels_of(exported, tmp_path).count("MatMulIntegerToFloat") >= 6
    static = quantize.quantize_model(model, IDS, activation_bits=8)
    assert distance(model, exported, chunk=5) < min(distance(model, static), 1e-3)
    # A sample's result does not depend on its batch.
    np.testing.assert_allclose(logits_of(exported, UNSEEN)[:1], logits_of(exported, UNSEEN[:1]), atol=0.02)


def test_without_data_the_weights_get_blocks_of_eight_bits(tmp_path):
    model = optimum_decoder(TINY)
    exported = quantize.quantize_model(model)
    assert kernels_of(exported, tmp_path).count("MatMulNBits") == 8
    assert distance(model, exported) < 3e-4


@pytest.mark.parametrize(("table", "count"), [("twice", 1), ("own", 2)])
def test_equal_tables_are_stored_once(table, count):
    model = optimum_decoder(TINY, table)
    exported = quantize.quantize_model(model, IDS, **FOUR_BITS)
    assert (len(tables_in(model)), len(tables_in(exported))) == (2, count)
    assert distance(model, exported) < 0.03


@pytest.mark.parametrize("sizes", [TINY, Sizes(width=72, heads=2), full_only(Sizes(width=54, heads=3))])
def test_rotation_leaves_the_float_model_as_it_is(sizes):
    model = optimum_decoder(sizes)
    graph = quantize.calibrate(quantize.create_training_graph(model, **FOUR_BITS), IDS)
    teacher = float_model(graph, original=True)
    np.testing.assert_allclose(logits_of(teacher, UNSEEN), logits_of(model, UNSEEN), atol=1e-4)
    assert distance(model, quantize.export(graph)) < 0.03


@pytest.mark.parametrize(
    "options",
    [
        {"weight_bits": 4},
        {"average_bits": 6, "block_size": 32},
        full_only({"weight_bits": 3, "block_size": 16, "reconstruct": True}),
        full_only({"weight_bits": 6, "block_size": 128}),
        full_only({"format": "qoperator"}),
        full_only({"target": "openvino", **FOUR_BITS}),
        full_only({"target": "tensorrt"}),
        full_only({"skip": ["0.q"], **FOUR_BITS}),
        full_only({"activation_bits": 8, "steps": 2}),
    ],
    ids=str,
)
def test_other_options(options):
    model = optimum_decoder(WIDE if "format" in options else TINY)
    limit = 0.1 if options.get("weight_bits") == 3 else 0.04
    assert distance(model, quantize.quantize_model(model, IDS, **options), chunk=48) < limit


def test_the_angles_of_an_encoder_stay_float(tmp_path, capsys):
    model = parse(
        """g (float[batch, length, 8] x) => (float[batch, length, 8] y) {
            zero = Constant<value_int = 0>()
            one = Constant<value_int = 1>()
            shape = Shape(x)
            count = Gather(shape, one)
            places = Range(zero, count, one)
            times = Cast<to = 1>(places)
            column = Unsqueeze(times, last)
            [angles] angles = MatMul(column, frequencies)
            turns = Cos(angles)
            turned = Mul(x, turns)
            [layer] y = MatMul(turned, w)
        }""",
        last=[-1],
        frequencies=np.geomspace(1, 0.01, 8)[None],
        w=np.eye(8),
    )
    onnx.save(model, tmp_path / "model.onnx")
    assert main(["plan", str(tmp_path / "model.onnx"), "--json"]) == 0
    left_float = json.loads(capsys.readouterr().out)["left_float"]
    assert "positions" in left_float["angles"]
    assert "layer" not in left_float


def test_compare_gives_the_figures_of_a_language_model():
    model = optimum_decoder(TINY)
    exported = quantize.quantize_model(model, IDS, calibrator="minmax", **FOUR_BITS)
    report = quantize.compare(model, exported, UNSEEN)
    wanted, got = logits_of(model, UNSEEN), logits_of(exported, UNSEEN)
    assert list(report.errors) == list(report.sqnr_db) == ["logits"]
    assert report.errors["logits"].kl_divergence == pytest.approx(divergence(wanted, got), rel=0.01)
    assert report.agreement == pytest.approx(np.mean(wanted.argmax(2) == got.argmax(2)), abs=0.006)
    assert report.float_perplexity == pytest.approx(perplexity(wanted, UNSEEN), rel=1e-4)
    assert report.perplexity == pytest.approx(perplexity(got, UNSEEN), rel=1e-3)
    long = UNSEEN.reshape(1, -1)
    wanted, got = logits_of(model, long), logits_of(exported, long)
    assert report.long_sequence.tokens == 192
    assert report.long_sequence.kl_divergence == pytest.approx(divergence(wanted, got), rel=0.02)
    cached = divergence(wanted[:, -32:], got[:, -32:])
    assert report.long_sequence.cached_kl_divergence == pytest.approx(cached, rel=0.05)
    assert report.as_json()["token_latency"]["ratio"] > 0


@pytest.mark.full
def test_an_export_that_fails_only_on_longer_sequences_is_refused():
    """Its activations grow with the position, and so leave the static ranges."""
    model = optimum_decoder(TINY)
    head = model.graph.outputs[0].producer().inputs[0].producer()
    op = Builder(model.graph)
    times = op.Cast(op.Unsqueeze(model.graph.inputs[2], [2]), to=ir.DataType.FLOAT)
    head.replace_input_with(0, op.Mul(head.inputs[0], op.Add(op.Relu(op.Sub(times, 16.0)), 1.0)))
    model.graph.sort()
    with pytest.raises(quantize.AccuracyError, match="on 32 tokens"):
        quantize.quantize_model(model, IDS, activation_bits=8)
    assert distance(model, quantize.quantize_model(model, IDS)) < 0.05


def test_sizes_that_share_a_name_by_mistake_stay_apart():
    model = optimum_decoder(TINY)
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.shape = ir.Shape(["length" if "sequence" in str(size) else size for size in value.shape])
    assert distance(model, quantize.quantize_model(model, IDS), chunk=7) < 1e-3


@pytest.mark.full
def test_calibrated_weights_lie_on_disk(monkeypatch):
    model = optimum_decoder(TINY)
    in_memory = quantize.quantize_model(model, IDS, **FOUR_BITS)
    monkeypatch.setattr(mapped, "IN_MEMORY_BYTES", 0)
    graph = quantize.calibrate(quantize.create_training_graph(model, **FOUR_BITS), IDS)
    assert not any(
        graph.graph.initializers[name].const_value.numpy().flags.writeable for name in ("0.q", "0.q/float")
    )
    np.testing.assert_array_equal(logits_of(quantize.export(graph), UNSEEN), logits_of(in_memory, UNSEEN))


def translate(folder, decoders, source, target):
    """Return the logits for each token of the target, step by step as Optimum runs the files."""
    mask = np.ones_like(source)
    (states,) = plain_session(folder / "encoder_model.onnx").run(
        None, {"input_ids": source, "attention_mask": mask}
    )
    known = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
    caches = [f"0.{side}.{kind}" for side in ("decoder", "encoder") for kind in ("key", "value")]
    known |= {f"past_key_values.{name}": np.zeros((1, 2, 0, 32), np.float32) for name in caches}
    sessions, steps = [plain_session(folder / f"decoder_{name}.onnx") for name in decoders], []
    for step in range(target.shape[1]):
        session = sessions[-1 if step else 0]
        known |= {"input_ids": target[:, [step]], "use_cache_branch": np.array([step > 0])}
        logits, *presents = session.run(None, {each.name: known[each.name] for each in session.get_inputs()})
        known |= {
            f"past_key_values.{name}": x
            for name, x in zip(caches[: 2 if step else 4], presents, strict=False)
        }
        steps.append(logits)
    return np.concatenate(steps, axis=1)


@pytest.mark.parametrize("options", [FOUR_BITS, full_only({}), full_only({**FOUR_BITS, "steps": 4})], ids=str)
def test_an_encoder_decoder_is_calibrated_once_and_works_in_each_form(options, tmp_path, monkeypatch):
    source, output = write_folder(tmp_path / "t5", "encoder-decoder", TINY), tmp_path / "small"
    calls, calibrate = [], language._calibrate
    monkeypatch.setattr(
        language, "_calibrate", lambda *given, **named: calls.append(1) or calibrate(*given, **named)
    )
    quantize.quantize_model(source, iter(sentences(12)), output=output, sequence_length=16, **options)
    assert len(calls) == 1
    ids = UNSEEN[:1, :12], UNSEEN[1:, :12]
    wanted = translate(source, ["model_merged"], *ids)
    for decoders in (["model_merged"], ["model", "with_past_model"]):
        assert divergence(wanted, translate(output, decoders, *ids)) < (0.04 if options else 1e-3)
    kernels = kernels_of(output / "decoder_model_merged.onnx", tmp_path)
    assert (kernels.count("MatMulNBits"), kernels.count("DequantizeLinear")) == (9 + 7, 0)


@pytest.mark.full
def test_a_merged_decoder_alone_is_corrected(tmp_path):
    source = write_folder(tmp_path / "t5", "encoder-decoder", TINY)
    (source / "decoder_model.onnx").unlink()
    (source / "decoder_with_past_model.onnx").unlink()
    ids, errors = (UNSEEN[:1, :24], UNSEEN[1:, :24]), []
    for calibrator in ("auto", "minmax"):
        options = {"sequence_length": 16, "calibrator": calibrator, **FOUR_BITS}
        quantize.quantize_model(source, sentences(12), output=tmp_path / calibrator, **options)
        # The encoder's error is no part of this.
        (tmp_path / calibrator / "encoder_model.onnx").write_bytes(
            (source / "encoder_model.onnx").read_bytes()
        )
        errors.append(
            divergence(*(translate(each, ["model_merged"], *ids) for each in (source, tmp_path / calibrator)))
        )
    assert errors[0] < 0.8 * errors[1]


def test_onnxruntime_genai_generates_from_the_folder(tmp_path):
    genai = pytest.importorskip("onnxruntime_genai")
    source = write_folder(tmp_path / "llama", "genai", replace(TINY, layers=2))
    (tmp_path / "text.txt").write_text("\n".join(sentences(30)), "utf-8")
    line = (
        f"quantize {source} --data {tmp_path}/text.txt --sequence-length 16 --weight-bits 4 --block-size 32"
    )
    assert main([*line.split(), "-o", str(tmp_path / "small")]) == 0
    model = genai.Model(str(tmp_path / "small"))
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=20, min_length=20, do_sample=False)
    generator = genai.Generator(model, settings)
    generator.append_tokens(genai.Tokenizer(model).encode("the model"))
    while not generator.is_done():
        generator.generate_next_token()
    ids = np.array(generator.get_sequence(0), np.int64)[None]
    # Each token that it picked is the float model's best, or nearly so.
    logits = logits_of(source / "model.onnx", ids)[0, -9:-1]
    assert ids.shape == (1, 20)
    assert (logits.max(axis=1) - logits[np.arange(8), ids[0, -8:]]).max() < 0.5


@pytest.mark.full
def test_a_gate_holds_for_encoder_and_decoder_together(tmp_path, capsys, monkeypatch):
    source = write_folder(tmp_path / "t5", "encoder-decoder", TINY)
    for name in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
        (source / name).unlink()
    # One rule, which both files match, leaves the decoder nearly exact and ruins the encoder.
    rules = 'weight_bits = 8\n[[rule]]\nmatch = "*[c0]oder.[qkvo]"\nweight_bits = 2'
    decoder = ir.load(source / "decoder_model_merged.onnx")
    next(node for node in decoder.graph.all_nodes() if node.op_type == "Softmax").name = "decoder.o"
    ir.save(decoder, source / "decoder_model_merged.onnx")
    (tmp_path / "plan.toml").write_text(rules)
    (tmp_path / "text.txt").write_text("\n".join(sentences(24)), "utf-8")
    line = f"quantize {source} --data {tmp_path}/text.txt --plan {tmp_path}/plan.toml -o {tmp_path}/small".split()
    assert main([*line, "--json"]) == 0
    together = json.loads(capsys.readouterr().out)
    alone = together["files"][1]["errors"]["logits"]["kl_divergence"]
    assert together["errors"]["logits"]["kl_divergence"] > 10 * alone
    monkeypatch.setattr(whole, "compare_pair", lambda *_: Comparison(4, agreement=0.2))
    assert main([*line, "--min-agreement", "0.3"]) == 1
    assert "together" in capsys.readouterr().err


def test_a_cache_that_slides_gets_its_window():
    model = FORMS["genai"](TINY)
    attention = next(node for node in model.graph if node.op_type == "GroupQueryAttention")
    attention.attributes["local_window_size"] = ir.AttrInt64("local_window_size", 8)
    growing = model.clone()
    attention.attributes["sliding_window_cache"] = ir.AttrInt64("sliding_window_cache", 1)
    exported = quantize.quantize_model(model, iter([IDS[:20], IDS[20:]]))
    report = quantize.compare(model, exported, UNSEEN)
    assert report.float_perplexity == pytest.approx(perplexity(logits_of(growing, UNSEEN), UNSEEN), rel=1e-4)
    assert report.long_sequence.cached_kl_divergence < 1e-3


def without_caches(model):
    for past in [x for x in model.graph.inputs if x.name.startswith("past")]:
        (concat,) = past.consumers()
        concat.replace_input_with(0, None)
        concat.outputs[0].replace_all_uses_with(concat.inputs[1])
        model.graph.inputs.remove(past)
    keep_outputs(model.graph, model.graph.outputs[:1])
    return model


@pytest.mark.parametrize("is_causal", [True, False])
def test_without_caches_only_a_causal_model_has_a_perplexity(is_causal):
    model = without_caches(optimum_decoder(TINY))
    if not is_causal:
        masking = next(node for node in model.graph if node.op_type == "Softmax").inputs[0].producer()
        masking.outputs[0].replace_all_uses_with(masking.inputs[2])
    report = quantize.compare(model, quantize.quantize_model(model), UNSEEN[:, :16])
    assert (report.errors["logits"].kind, report.perplexity is not None) == ("tokens", is_causal)


@pytest.mark.full
def test_logits_are_found_behind_another_output():
    model = optimum_decoder(TINY)
    hidden = Builder(model.graph).output(
        "hidden_states", next(n for n in model.graph if n.op_type == "Div").outputs[0]
    )
    model.graph.outputs.insert(0, model.graph.outputs.pop())
    report = quantize.compare(model, quantize.quantize_model(model, IDS), UNSEEN[:, :16])
    assert (report.errors[hidden.name].kind, report.agreement > 0.9, report.perplexity > 1) == (
        "embedding",
        True,
        True,
    )


def test_ids_beyond_the_vocabulary_point_to_the_tokenizer():
    with pytest.raises(quantize.QuantizeError, match="check that the tokenizer"):
        quantize.quantize_model(optimum_decoder(TINY), IDS + 1000)


def test_blocks_before_a_relu_get_their_kernel(tmp_path):
    graph = "g (float[n, s, 32] x) => (float[n, s, 32] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, v) }"
    rng = np.random.default_rng(0)
    model = parse(graph, w=rng.standard_normal((32, 32)), v=rng.standard_normal((32, 32)))
    assert kernels_of(quantize.quantize_model(model, **FOUR_BITS), tmp_path).count("MatMulNBits") == 2
