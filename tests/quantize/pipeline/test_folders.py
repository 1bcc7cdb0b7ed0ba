"""A model's folder gives a folder, which is replaced as a whole or not at all."""

import json
import shutil
from pathlib import Path

import pytest

from models.synthetic.decoders import write_folder
from quantize.cli import main
from rewrites import saving_folders
from tests.language_support import TINY, divergence, logits_of, sentences, token_ids


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(Path("llama"), "genai", TINY)
    Path("text.txt").write_text("\n".join(sentences(12)), "utf-8")


def contents(folder="."):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def test_all_other_files_are_kept_but_the_float_weights(capsys):
    Path("elsewhere").mkdir()
    Path("llama/templates").symlink_to("../elsewhere")
    for name in ("templates/chat.jinja", "model.safetensors", ".gitattributes"):
        Path("llama", name).write_text(name)
    before = contents("llama")
    assert (
        main(
            ["quantize", "llama/", "--data", "text.txt", "--sequence-length", "16", "-o", "small/", "--json"]
        )
        == 0
    )
    summary, written = json.loads(capsys.readouterr().out), contents("small")
    assert (summary["output"], summary["output_bytes"]) == (
        "small/model.onnx",
        len(written.pop("model.onnx")),
    )
    dropped = ("model.onnx", "model.onnx.data", "model.safetensors", ".gitattributes")
    assert written.pop("templates/chat.jinja") == b"templates/chat.jinja"
    assert written == {name: content for name, content in before.items() if name not in dropped}
    assert contents("llama") == before
    assert summary["perplexity"] == pytest.approx(summary["float_perplexity"], rel=0.01)
    assert main(["compare", "llama", "small", "--data", "text.txt", "--sequence-length", "16"]) == 0
    assert "Per token" in capsys.readouterr().out


@pytest.mark.parametrize("can_exchange", [True, False])
def test_an_earlier_output_is_replaced(can_exchange, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(saving_folders, "_exchanged", lambda *_: False)
    shutil.copytree("llama", "small")
    assert main(["quantize", "llama", "-o", "small"]) == 0
    assert "model.onnx.data" not in contents("small")
    assert sorted(path.name for path in Path().iterdir()) == ["llama", "small", "text.txt"]
    ids = token_ids(1)
    assert divergence(logits_of("llama/model.onnx", ids), logits_of("small/model.onnx", ids)) < 1e-3


def test_a_hub_repository_keeps_its_model_one_folder_down():
    Path("llama/onnx").mkdir()
    Path("llama/genai_config.json").unlink()
    for name in ("model.onnx", "model.onnx.data"):
        Path("llama", name).rename(Path("llama/onnx", name))
    assert main(["quantize", "llama", "--data", "text.txt", "--sequence-length", "16", "-o", "small"]) == 0
    assert {"onnx/model.onnx", "tokenizer.json"} <= contents("small").keys()


def test_a_folder_may_also_give_one_file():
    assert main(["quantize", "llama", "-o", "small.onnx"]) == 0
    assert Path("small.onnx").is_file()


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("llama -o llama", 2, "would replace 'llama'"),
        ("llama -o .", 2, "would replace"),
        ("llama -o llama/small", 2, "inside the model's folder"),
        ("llama -o notes", 2, "would lose 'notes/diary.txt'"),
        ("llama -o text.txt", 2, "is a file"),
        ("llama -o nowhere/small", 2, "cannot write"),
        ("notes -o small", 2, "without an ONNX file"),
        ("llama -o small --data small/config.json", 2, "would replace 'small/config.json'"),
        ("llama -o small --data missing.txt", 2, "does not exist"),
        (
            "llama -o small --data text.txt --sequence-length 16 --weight-bits 2 --min-agreement 1",
            1,
            "agreement",
        ),
    ],
)
def test_a_failed_run_changes_nothing(line, status, cause, capsys):
    shutil.copytree("llama", "small")
    Path("notes").mkdir()
    Path("notes/diary.txt").write_text("mine")
    before, folders = contents(), set(Path().iterdir())
    assert main(["quantize", *line.split()]) == status
    assert cause in capsys.readouterr().err
    assert (contents(), set(Path().iterdir())) == (before, folders)
