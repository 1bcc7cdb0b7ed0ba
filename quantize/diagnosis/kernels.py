"""Which kernel onnxruntime gives each layer of a quantized file on this machine."""

import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir

from quantize.data import Batch
from quantize.diagnosis.files import QuantizedFile
from quantize.diagnosis.layers import FoldedLayer, folded_layers
from quantize.diagnosis.stored_tensors import bits_for, sources_of
from quantize.metrics.comparison import run_session
from quantize.targets.saturation import ANY_BYTES, can_saturate
from rewrites.program import SessionSettings
from rewrites.values import is_op

_INTEGER_KERNELS = re.compile(r"QLinear|QGemm|QAttention|Integer|DynamicQuantize(?!Linear)")
# From this `accuracy_level` on, MatMulNBits rounds its input to int8.
_INT8_ACCURACY = 4


class Kernel(NamedTuple):
    name: str
    op_type: str


class IntegerKernels:
    """The integer kernels in the optimized graph of `session`, which has the default settings."""

    def __init__(self, file: QuantizedFile, threads: int) -> None:
        options = SessionSettings(threads=threads).options()
        with tempfile.TemporaryDirectory(prefix="onnx-qat-") as folder:
            options.optimized_model_filepath = path = str(Path(folder, "optimized.onnx"))
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", "data"
            )
            self.session = file.session(options)
            graph = onnx.load(path, load_external_data=False).graph
        integers = {each.name for each in graph.initializer if ir.DataType(each.data_type).is_integer()}
        self._by_name: dict[str, Kernel] = {}
        self._by_input: dict[tuple[bool, str], Kernel] = {}
        for node in graph.node:
            if _is_integer(node, integers):
                kernel = self._by_name[re.sub(r"_token_\d+$", "", node.name)] = Kernel(
                    node.name, node.op_type
                )
                self._by_input |= {(node.op_type == "Gather", name): kernel for name in node.input}

    def of(self, node: ir.Node, layer: FoldedLayer | None) -> Kernel | None:
        """Return the node's integer kernel, if any. Fusions rename nodes, so it is also looked up by its weight."""
        weights = sources_of(node.inputs[layer.weight_index]) if layer else []
        by_weight = (self._by_input.get((is_op(node, "Gather"), value.name or "")) for value in weights)
        return self._by_name.get(node.name or "") or next(filter(None, by_weight), None)


def _is_integer(node: onnx.NodeProto, integers: set[str]) -> bool:
    if node.op_type == "MatMulNBits":
        return any(each.name == "accuracy_level" and each.i >= _INT8_ACCURACY for each in node.attribute)
    return (
        node.input[0] in integers if node.op_type == "Gather" else bool(_INTEGER_KERNELS.search(node.op_type))
    )


def weight_bits(layer: FoldedLayer) -> int | None:
    stored = layer.stored()
    if stored.scale is None:
        return None
    return bits_for(float(stored.levels.min()), float(stored.levels.max()), stored.dtype)


def kernel_can_saturate(layer: FoldedLayer) -> bool:
    """Whether the layer's integer kernel can saturate. The layer must have one."""
    if layer.is_table or layer.stored().dtype != ir.DataType.INT8:
        return False
    return can_saturate(layer.node, layer.weight_shape, weight_bits(layer) or 0, ANY_BYTES)


def saturating_layers(file: QuantizedFile) -> list[str]:
    kernels = IntegerKernels(file, threads=1)
    layers = folded_layers(file.graph).items()
    return [
        node.name or "" for node, layer in layers if kernels.of(node, layer) and kernel_can_saturate(layer)
    ]


def slow_layers(file: QuantizedFile, batch: Batch) -> tuple[list[str], bool]:
    """Return the layers without an integer kernel, largest first, and True; or else all, slowest first, and False."""
    kernels, layers = IntegerKernels(file, threads=1), folded_layers(file.graph)
    found = {node: kernels.of(node, layer) for node, layer in layers.items() if not layer.is_table}
    if lacking := [node for node, kernel in found.items() if kernel is None]:
        lacking.sort(key=lambda node: (weight_bits(layers[node]) is None, -layers[node].stored().levels.size))
        return [node.name or "" for node in lacking], True
    microseconds = _microseconds_by_kernel(file, batch)
    times = {node.name or "": microseconds[kernel.name] for node, kernel in found.items() if kernel}
    return sorted(times, key=lambda name: -times[name]), False


def _microseconds_by_kernel(file: QuantizedFile, batch: Batch) -> Counter[str]:
    options, microseconds = SessionSettings(threads=1).options(), Counter[str]()
    with tempfile.TemporaryDirectory(prefix="onnx-qat-") as folder:
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = file.session(options)
        for _ in range(3):
            run_session(session, (each.name for each in session.get_outputs()), batch)
        # onnxruntime does not escape the names that it writes there.
        text = Path(session.end_profiling()).read_text(encoding="utf-8", errors="replace")
    for duration, name in re.findall(r'"dur" *: *(\d+),.*?"name" *: *"(.*?)_kernel_time"', text):
        microseconds[name] += int(duration)
    return microseconds
