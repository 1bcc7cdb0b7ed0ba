"""The examples in the manual run, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import quantize
from models.synthetic.decoders import write_folder
from quantize.cli import main
from quantize.targets import registry
from tests.language_support import TINY, sentences
from tests.selection import full_only
from tests.support import images, small_cnn

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


# Each page, and a file that its examples write.
WITH_EXAMPLES = {
    "../README.md": "report.html",
    "compare.md": "report.html",
    "data.md": "model.int8.onnx",
    "exporting.md": "small.qoperator.onnx",
    "language.md": "smollm2-int4/model.onnx",
    "models.md": "tuned.onnx",
    "operators.md": None,
    "preparing.md": "small.onnx",
    "python.md": "observed.onnx",
    "scripts.md": "report.html",
    "targets.md": "npu.onnx",
    "training.md": None,
}
SLOW_PAGES = {"data.md", "language.md", "models.md", "preparing.md", "scripts.md"}
# These have tests of their own, here or beside their subject, or show a syntax or a benchmark.
TESTED_ELSEWHERE = {
    "calibration.md",
    "plans.md",
    "long_runs.md",
    "gradients.md",
    "command.md",
    "performance.md",
}


def blocks(page, language):
    return re.findall(
        f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL
    )


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_cnn(), "model.onnx")
    np.savez("train.npz", **images(32))


def make_what_is_taken_for_granted(text):
    """The files that a page's examples read, and the names that they use."""
    samples = images(32, seed=1)["image"]
    for name in ("test.npz", "samples.npz"):
        np.savez(name, image=samples, labels=np.arange(len(samples)) % 5)
    if "photos/" in text:
        Path("photos").mkdir()
        for index, sample in enumerate(samples):
            Image.fromarray((sample.T * 30 + 128).clip(0, 255).astype(np.uint8)).save(f"photos/{index}.png")
        shutil.make_archive("photos", "zip", "photos")
    for name in ("model.qdq.onnx", "small.onnx"):
        if re.search(f"(quantize|compare model.onnx) {name}", text):
            quantize.save(quantize.quantize_model("model.onnx", "train.npz", weight_bits=4), name)
    if "smollm2/" in text:
        write_folder(Path("smollm2"), "genai", TINY)
        for seed, name in enumerate(("text.txt", "other.txt")):
            Path(name).write_text("\n".join(sentences(60, seed)), "utf-8")
    if "export trained.onnx" in text:
        graph = quantize.create_training_graph("model.onnx")
        quantize.save(quantize.calibrate(graph, "train.npz"), "trained.onnx")
    classes = np.arange(32) % 5
    names = {"model": small_cnn(), "images": samples, "classes": classes, "data_loader": [(samples, classes)]}
    return names | {"quantize": quantize}


@pytest.mark.parametrize(
    ("page", "written"),
    [full_only(*each) if each[0] in SLOW_PAGES else each for each in WITH_EXAMPLES.items()],
)
def test_the_examples(page, written, monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [line.partition(" > ")[0] for line in lines if line.startswith("onnx-qat ")]
    names = make_what_is_taken_for_granted("\n".join(commands))
    for command in commands:
        assert main(shlex.split(command)[1:]) == 0, command
    for example in blocks(page, "python"):
        exec(example, dict(names) if page == "data.md" else {})
    assert commands or blocks(page, "python")
    assert written is None or Path(written).stat().st_size


def test_no_page_has_examples_that_are_left_out():
    pages = {page.name for page in PAGES[1:] if blocks(page.name, "(?:sh|python)")}
    assert pages - TESTED_ELSEWHERE == WITH_EXAMPLES.keys() - {"../README.md"}


def test_the_sensitivities_example(capsys):
    exec(blocks("calibration.md", "python")[0], {})
    assert "classifier 40 " in capsys.readouterr().out


def test_the_plan_examples():
    write, use = (shlex.split(line)[1:] for line in blocks("plans.md", "sh")[0].splitlines())
    assert (main(write), main(use)) == (0, 0)
    Path("plan.toml").write_text(blocks("plans.md", "toml")[0])
    assert main(use) == 0


def test_the_checkpoint_example(capsys):
    command = shlex.split(blocks("long_runs.md", "sh")[0])[1:]
    assert (main(command), main(command)) == (0, 0)
    assert capsys.readouterr().out.count("from step 20\n") == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([\w./]+\.md)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text(encoding="utf-8"), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub("[`,]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
