"""The examples in the manual run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from quantize.cli import main
from tests.support import images, small_cnn

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL
    )


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_cnn(), "model.onnx")
    np.savez("train.npz", **images(32))


def test_the_python_examples(capsys):
    for example in (
        *blocks("python.md", "python"),
        *blocks("calibration.md", "python"),
        *blocks("training.md", "python"),
    ):
        exec(example, {})
    assert {"small.onnx", "trained.onnx", "observed.onnx"} <= {path.name for path in Path().iterdir()}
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
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
