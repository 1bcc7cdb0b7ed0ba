"""The peers, each with the best recipe that we know for it."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from benchmarks.accuracy.scoring import batches


def is_transformer(model: onnx.ModelProto) -> bool:
    return not any(node.op_type == "Conv" for node in model.graph.node)


def onnxruntime_quantizer(folder: Path, output: Path) -> None:
    """Per channel, uint8 activations and 7-bit weights; for a transformer, only the matrix products."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.waiting = iter(batches(folder / "calibration.npz", 8))

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.waiting, None)

    model = onnx.load(folder / "model.onnx")
    onnx.save(at_least_opset_13(model), output)
    quantization.quant_pre_process(output, output, skip_symbolic_shape=True)
    quantization.quantize_static(
        output,
        output,
        Reader(),
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["MatMul", "Gemm"] if is_transformer(model) else None,
    )


def nncf_quantizer(folder: Path, output: Path) -> None:
    import nncf

    model, samples = (
        at_least_opset_13(onnx.load(folder / "model.onnx")),
        batches(folder / "calibration.npz", 1),
    )
    kind = nncf.ModelType.TRANSFORMER if is_transformer(model) else None
    # The mixed preset gives activations a zero point, as the others have.
    options = {"subset_size": len(samples), "model_type": kind, "preset": nncf.QuantizationPreset.MIXED}
    onnx.save(nncf.quantize(model, nncf.Dataset(samples), **options), output)


def at_least_opset_13(model: onnx.ModelProto) -> onnx.ModelProto:
    version = next(entry.version for entry in model.opset_import if not entry.domain)
    return model if version >= 13 else onnx.version_converter.convert_version(model, 13)


def onnxruntime_blocks(bits: int) -> Callable[[Path, Path], None]:
    """MatMulNBits in blocks of 32, rounded to the nearest level. Zero points make its 4 bits better."""

    def write(folder: Path, output: Path) -> None:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        model = onnx.load(folder / "model.onnx")
        quantizer = MatMulNBitsQuantizer(
            model, bits=bits, block_size=32, is_symmetric=bits == 8, accuracy_level=4
        )
        quantizer.process()
        onnx.save(quantizer.model.model, output)

    return write


def genai_builder(_: Path, output: Path) -> None:
    """onnxruntime-genai's own 4-bit export of SmolLM2, which starts from the checkpoint."""
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    places = ["-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-o", output.parent, "-c", output.parent / "cache"]
    options = ["--extra_options", f"filename={output.name}", "hf_token=false"]
    subprocess.run([*builder, *places, *options], check=True, stdout=subprocess.DEVNULL)
