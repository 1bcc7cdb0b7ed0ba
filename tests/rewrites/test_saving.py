import errno
import itertools
import os
import stat
import sys
import threading
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

from rewrites import saving
from rewrites.errors import QuantizeError
from rewrites.loading import load_model
from rewrites.saving import check_writable, replacing, save_model
from tests.support import parse

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs links, modes and locks")

PATH = Path("model.onnx")
RENAMES = 3


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(number, path=PATH, external_data=True):
    """Both the model's file and its weights hold the number."""
    model = parse(
        "g (float[1] x) => (float[100] y, float[1] z) { y = Mul (x, large) z = Mul (x, small) }",
        large=np.full(100, number, np.float32),
        small=np.full(1, number, np.float32),
    )
    save_model(load_model(model), path, external_data)


def number_in(path=PATH):
    load_model(path)
    y, z = ort.InferenceSession(path).run(None, {"x": np.ones(1, np.float32)})
    assert y[0] == z[0], "the model reads another's weights"
    return z[0]


def files():
    return sorted(map(str, Path().rglob("*")))


def before_renames(monkeypatch, action):
    """Call the action with the number of each rename in the model's folder that is about to replace a file."""
    replace, numbers = os.replace, itertools.count()

    def watched(source, target):
        if Path(target).name.startswith(PATH.name) and Path(target).parent.samefile("."):
            action(next(numbers))
        replace(source, target)

    monkeypatch.setattr(os, "replace", watched)


def test_the_pair_is_whole_at_every_moment(monkeypatch):
    save(1)
    seen = []
    before_renames(monkeypatch, lambda _: seen.append(number_in()))
    save(2)
    assert (seen, number_in(), files()) == ([1, 2, 2], 2, ["model.onnx", "model.onnx.data"])


@pytest.mark.parametrize("error", [OSError(errno.EBUSY, "busy"), KeyboardInterrupt()], ids=["busy", "Ctrl-C"])
@pytest.mark.parametrize("failing", range(RENAMES))
def test_a_failed_rename_leaves_a_whole_pair_and_the_next_save_tidies_up(monkeypatch, failing, error):
    def fail(number):
        if number == failing:
            raise error

    save(1)
    before_renames(monkeypatch, fail)
    with pytest.raises((QuantizeError, KeyboardInterrupt)):
        save(2)
    if isinstance(error, OSError) and failing < RENAMES - 1:
        assert (number_in(), files()) == (1, ["model.onnx", "model.onnx.data"])
    assert number_in() in (1, 2)
    save(3)
    assert (number_in(), files()) == (3, ["model.onnx", "model.onnx.data"])


def test_a_second_writer_waits_for_the_first(monkeypatch):
    save(1)
    second, arrived, flock = threading.Thread(target=save, args=[3]), threading.Event(), saving.fcntl.flock

    def announced(descriptor, operation):
        if threading.current_thread() is second and not arrived.is_set():
            try:
                with pytest.raises(BlockingIOError):
                    flock(descriptor, operation | saving.fcntl.LOCK_NB)
                waited.append(True)
            finally:
                arrived.set()
        flock(descriptor, operation)

    def start_second(number):
        if number == 1:
            second.start()
            assert arrived.wait(120)

    waited = []
    monkeypatch.setattr(saving.fcntl, "flock", announced)
    before_renames(monkeypatch, start_second)
    save(2)
    second.join()
    assert (waited, number_in(), files()) == ([True], 3, ["model.onnx", "model.onnx.data"])


@pytest.mark.parametrize("target", ["v1.onnx", "store/v1.onnx", "store/model.onnx"])
def test_a_model_that_is_written_through_a_link_loads_under_both_names(target):
    Path("store").mkdir()
    PATH.symlink_to(target)
    for number in (1, 2):
        save(number)
        assert (PATH.is_symlink(), number_in(), number_in(Path(target))) == (True, number, number)


def test_a_link_does_not_take_over_the_data_of_another_model():
    save(1, Path("v1.onnx"))
    Path("store").mkdir()
    PATH.symlink_to("store/v1.onnx")
    before = files()
    with pytest.raises(QuantizeError, match="is a link"):
        save(2)
    assert (files(), number_in(Path("v1.onnx"))) == (before, 1)


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664])
def test_a_replaced_file_keeps_its_mode_and_new_data_gets_the_models(mode):
    with replacing(PATH) as draft:
        draft.touch()
    PATH.chmod(mode)
    for external_data in (False, True, True):
        save(1, external_data=external_data)
        assert {stat.S_IMODE(file.stat().st_mode) for file in Path().iterdir()} == {mode}


def test_a_new_pair_gets_the_usual_mode():
    Path("usual").touch()
    save(1)
    assert len({file.stat().st_mode for file in Path().iterdir()}) == 1


def test_another_users_file_in_a_shared_folder_is_refused_beforehand(monkeypatch):
    save(1)
    Path().chmod(0o1777)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(QuantizeError, match="another user"):
        check_writable(PATH)


def test_a_mounted_file_is_refused_beforehand(monkeypatch):
    Path("my model").touch()
    Path("mounts").write_text(f"/dev/sda1 {Path.cwd()}/my\\040model ext4 rw 0 0\n")
    monkeypatch.setattr(saving, "_MOUNTS", Path("mounts"))
    check_writable(Path("mounts"))
    with pytest.raises(QuantizeError, match="is mounted"):
        check_writable(Path("my model"))
