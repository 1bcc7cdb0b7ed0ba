import gc
import itertools
import os

import pytest

from tests import selection

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Two workers share the cores, and the idle threads of NumPy's matrix products would spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

_ALLOCATIONS_BETWEEN_COLLECTIONS = 1_000_000
_TESTS_BETWEEN_FULL_COLLECTIONS = 1500
_finished_tests = itertools.count(1)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every instruction set and every combination")


def pytest_configure():
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """This runs before `-k` does, so that a keyword picks among the tests of the default run."""
    if config.getoption("full"):
        return
    kept = selection.default_run(items)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_logfinish():
    """Graphs are reference cycles. Freezing what outlives a test keeps later collections from walking it."""
    if next(_finished_tests) % _TESTS_BETWEEN_FULL_COLLECTIONS == 0:
        gc.unfreeze()
    gc.collect()
    gc.freeze()


def _choose(instruction_set, monkeypatch):
    if instruction_set not in selection.supported_instruction_sets():
        pytest.skip(f"this processor has no {instruction_set}")
    monkeypatch.setenv("ONNX_QAT_ISA", instruction_set)


@pytest.fixture(params=list(selection.INSTRUCTION_SETS))
def instruction_set(request, monkeypatch):
    """Runs a test on the kernels of each instruction set. Without `--full`, only on the best."""
    _choose(request.param, monkeypatch)


@pytest.fixture(params=[*selection.INSTRUCTION_SETS, "bodies"])
def native(request, monkeypatch):
    """Runs a test on the kernels (True) as `instruction_set` does, and on the function bodies (False)."""
    if request.param != "bodies":
        _choose(request.param, monkeypatch)
    return request.param != "bodies"
