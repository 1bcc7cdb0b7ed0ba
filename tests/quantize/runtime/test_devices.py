import sys
from pathlib import Path

import onnxruntime as ort
import pytest

import quantize
from quantize.runtime.ranks import Ranks
from tests.training_support import two_layers, vectors


@pytest.mark.parametrize(
    ("device", "package"), [("webgpu", "onnxruntime-ep-webgpu"), ("cuda", "onnxruntime-gpu")]
)
def test_a_missing_device_is_an_error_that_names_its_package(device, package, monkeypatch, given, run):
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_webgpu", None)
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    given(two_layers(), vectors(16))
    status, _, err = run(f"quantize float.onnx --data data.npz -o small.onnx --device {device}")
    assert status == 2 and package in err and not Path("small.onnx").exists()


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.skipif("CUDAExecutionProvider" in ort.get_available_providers(), reason="CUDA might start")
def test_cuda_without_its_libraries_names_them_and_prints_no_summary(monkeypatch, given, run):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(ort, "preload_dlls", lambda: print("Failed to load libcublas"))
    given(two_layers(), vectors(16))
    status, out, err = run("quantize float.onnx --data data.npz -o small.onnx --device cuda --json")
    assert status == 2 and not out and "libcublas" in err and "[cuda,cudnn]" in err


def test_an_unknown_device_is_refused():
    with pytest.raises(quantize.QuantizeError, match="webgpu"):
        quantize.quantize_model(two_layers(), vectors(16), device="gpu")


def test_a_rank_knows_its_place_on_its_machine():
    class OnMachines(Ranks):
        def gather(self, _):
            return ["a", "b", "a", "c", "a"]

    places = []
    for rank in range(5):
        ranks = OnMachines()
        ranks.rank = rank
        places.append(ranks.local_rank())
    assert places == [0, None, 1, None, 2]
