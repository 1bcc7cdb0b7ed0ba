import os
import sys
from pathlib import Path

import pytest

from quantize.pipeline.destinations import Destinations
from rewrites.errors import QuantizeError


def check(output, external_data):
    files = Destinations()
    files.reads("store/input.onnx.data")
    files.writes_model(Path(output), external_data)
    files.check()


@pytest.mark.skipif(sys.platform != "linux", reason="needs links, and names that are bytes")
@pytest.mark.parametrize(
    ("output", "external_data", "cause"),
    [
        (os.fsdecode(b"caf\xe9.onnx"), False, "not UTF-8"),
        ("n" * 256, False, "too long"),
        ("n" * 255, True, "too long"),
        ("loop", False, "symbolic links"),
        ("dangling", False, "No such file"),
        ("store/input.onnx.data/out.onnx", False, "Not a directory"),
        ("taken", True, "is a folder"),
        ("link", True, "would replace the input"),
    ],
    ids=lambda value: ascii(value)[:16],
)
def test_an_output_that_would_fail_at_the_end_is_refused_at_once(folder, output, external_data, cause):
    for name in ("store", "taken.data"):
        Path(name).mkdir()
    Path("store/input.onnx.data").touch()
    for name, target in {"loop": "loop", "dangling": "nowhere/out.onnx", "link": "store/input.onnx"}.items():
        Path(name).symlink_to(target)
    with pytest.raises(QuantizeError, match=cause):
        check(output, external_data)


def test_the_longest_name_needs_no_room_for_a_data_file(folder):
    check("n" * 255, external_data=False)
