"""Text, and token ids alone, become the inputs that a model reads."""

import json
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from tokenizers import Tokenizer

from models.synthetic.decoders import START, encoder, write_tokenizer
from quantize.data import DataOptions, open_samples
from quantize.graph.signatures import signature_for
from rewrites.errors import QuantizeError
from tests.language_support import FORMS, TINY, token_ids
from tests.support import small_cnn

TEXTS = ['He said "no", twice.', "Café; olé", "x"]
ENCODER, DECODER = (signature_for(model.graph) for model in (encoder(TINY), FORMS["optimum"](TINY)))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tokenizer(tmp_path)


def read(data, signature=ENCODER, **options):
    samples = open_samples(data, signature, DataOptions(model_file=Path("model.onnx"), **options))
    (batch,) = samples.batches(range(len(samples)), len(samples))
    return batch


def decoded(ids):
    return Tokenizer.from_file("tokenizer.json").decode_batch(ids.tolist())


FILES = {
    "plain.txt": "\n".join(TEXTS),
    "windows.TXT": "\ufeff" + "\r\n\r\n".join(TEXTS) + "\r\n",
    "records.jsonl": "\n".join(json.dumps({"id": "7", "Text": text}) for text in TEXTS) + "\n\n",
    "strings.jsonl": "\n".join(map(json.dumps, TEXTS)),
    "lone_key.jsonl": "\n".join(json.dumps({"id": 7, "review": text}) for text in TEXTS),
    "chat.jsonl": "\n".join(json.dumps({"messages": [{"role": "user", "content": text}]}) for text in TEXTS),
    "commas.csv": 'id,text\n1,"He said ""no"", twice."\n2,Café; olé\n,\n3,x\n',
    "excel.csv": '\ufeffExport\r\n\r\n Text ;n\r\n"He said ""no"", twice.";1\r\n"Café; olé";2\r\nx;3\r\n',
    "one_column.csv": "text\n" + "\n".join(TEXTS),
    "glue.tsv": "sentence\tn\n" + "".join(f"{text}\t1\n" for text in TEXTS),
}


@pytest.mark.parametrize("name", FILES)
def test_each_form_of_file_gives_the_same_texts(name):
    Path(name).write_bytes(FILES[name].encode())
    batch = read(name)
    assert decoded(batch.inputs["input_ids"]) == TEXTS
    assert batch.inputs["attention_mask"].sum(axis=1).tolist() == [1 + len(text.encode()) for text in TEXTS]


def test_a_quote_in_plain_tsv_is_text():
    Path("a.tsv").write_text('sentence\tlabel\n"a" b\t1\n"c\t0\n')
    batch = read("a.tsv")
    assert (decoded(batch.inputs["input_ids"]), batch.labels.tolist()) == (['"a" b', '"c'], [1, 0])


def test_a_missing_label_is_named(caplog):
    Path("a.csv").write_text("text,label\ngood,1\nbad,n/a\n")
    assert read("a.csv").labels is None
    assert "'bad'" in caplog.text


def test_a_pair_gets_token_types():
    inputs = [
        ir.val(name, ir.DataType.INT32, ["n", 6])
        for name in ("input_ids", "attention_mask", "token_type_ids")
    ]
    Path("a.csv").write_text("premise,hypothesis\nab,cd\n")
    batch = read("a.csv", signature_for(ir.Graph(inputs, [], nodes=[])))
    assert batch.inputs["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 0]]
    assert batch.inputs["attention_mask"].tolist() == [[1, 1, 1, 1, 1, 0]]


@pytest.mark.parametrize("form", FORMS)
def test_a_decoder_gets_running_text_and_empty_caches(form):
    inputs = read(["abcde", "", "fgh"], signature_for(FORMS[form](TINY).graph), sequence_length=4).inputs
    assert decoded(inputs["input_ids"]) == ["abc", "de\n", "\nfg"]
    assert (inputs["input_ids"][:, 0] == START).all()
    assert inputs["attention_mask"].tolist() == [[1] * 4] * 3
    assert inputs["past_key_values.0.value"].shape == (3, TINY.heads, 0, TINY.head)


def test_positions_skip_padding_and_follow_a_cache():
    ids = token_ids(1, 3)
    assert read({"input_ids": ids, "attention_mask": [[0, 1, 1]]}, DECODER).inputs[
        "position_ids"
    ].tolist() == [[0, 0, 1]]
    caches = {f"past_key_values.0.{kind}": np.ones((1, 2, 2, 32)) for kind in ("key", "value")}
    inputs = read({"input_ids": ids, **caches}, DECODER).inputs
    assert (inputs["position_ids"].tolist(), inputs["attention_mask"].shape) == ([[2, 3, 4]], (1, 5))


def test_padding_is_found_in_ids_alone():
    np.save("ids.npy", [[5, 6, 0, 0], [5, 0, 7, 0], [5, 6, 7, 8]])
    assert read("ids.npy").inputs["attention_mask"].tolist() == [[1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]]


def test_labels_that_repeat_the_ids_mean_the_next_token():
    batch = read({"input_ids": [[5, 6, 7]], "labels": [[-100, 6, 7]]}, DECODER)
    assert batch.labels.tolist() == [[6, 7, -100]]


def test_a_batch_of_a_language_model_is_limited_in_tokens():
    samples = open_samples(token_ids(5, 100), DECODER)
    assert [batch.count for batch in samples.batches(range(5), 64)] == [2, 2, 1]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "café".encode("latin-1"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", b" \n\n", "no samples"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2"),
        ("a.jsonl", b'{"title": "a", "body": "b"}', "call the one with the text 'text'"),
        ("a.jsonl", b'{"text": 3}', "give text"),
        ("a.csv", b"title,body\na,b\n", "a column 'text'"),
        ("a.csv", b"text,n\na,b,1\n", "line 2"),
        ("a.csv", b'text,n\n"a,1\nb,2\n', "stray quote"),
    ],
)
def test_a_bad_file_gets_its_cause(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(QuantizeError, match=cause):
        read(name)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (TEXTS, {"tokenizer": "nowhere.json"}, "cannot read the tokenizer"),
        (TEXTS, {"tokenizer": "tokenizer_config.json"}, "cannot read the tokenizer"),
        (TEXTS, {"mean": [0.5]}, "image files only"),
        (TEXTS, {"sequence_length": 0}, "at least 2"),
        ([*TEXTS, 3], {}, "only strings"),
        (token_ids(2), {"sequence_length": 8}, "text only"),
        ({"input_ids": token_ids(2), "attention_masks": token_ids(2)}, {}, "did you mean 'attention_mask'"),
    ],
)
def test_bad_options_get_their_cause(data, options, cause):
    with pytest.raises(QuantizeError, match=cause):
        read(data, **options)


def test_text_needs_a_tokenizer_and_a_model_that_reads_tokens():
    Path("a.txt").write_text("a")
    with pytest.raises(QuantizeError, match="no token ids"):
        read("a.txt", signature_for(ir.from_proto(small_cnn()).graph))
    Path("tokenizer.json").unlink()
    with pytest.raises(QuantizeError, match="pass --tokenizer"):
        read("a.txt")
