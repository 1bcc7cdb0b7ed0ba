import gc
import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Two workers share the cores, and the idle threads of NumPy's matrix products would spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    """Each export collects garbage, which would walk all collected tests every time."""
    gc.freeze()


_FEATURES = {"avx512": ["AVX512F", "AVX2", "FMA3"], "avx2": ["AVX2", "FMA3"], "portable": []}


def _choose(instruction_set, monkeypatch):
    from numpy._core._multiarray_umath import __cpu_features__

    if not all(map(__cpu_features__.get, _FEATURES[instruction_set])):
        pytest.skip(f"this processor has no {instruction_set}")
    monkeypatch.setenv("ONNX_QAT_ISA", instruction_set)


@pytest.fixture(params=list(_FEATURES))
def instruction_set(request, monkeypatch):
    """Runs a test on the kernels of each instruction set."""
    _choose(request.param, monkeypatch)


@pytest.fixture(params=[*_FEATURES, "bodies"])
def native(request, monkeypatch):
    """Runs a test on the kernels of each instruction set (True), and on the function bodies (False)."""
    if request.param != "bodies":
        _choose(request.param, monkeypatch)
    return request.param != "bodies"
