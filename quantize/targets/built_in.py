"""The targets that come with onnx-qat. docs/targets.md gives the reasons for each."""

from dataclasses import replace

from quantize.targets.target import Target
from rewrites.layers import LINEAR_OPS, NORMALIZATIONS, RECURRENT_OPS

_POOLS = ("AveragePool", "GlobalAveragePool")

ORT_CPU = Target(
    "ort-cpu",
    activation_bits=range(4, 17),
    block_sizes=(16, 32, 64, 128, 256),
    block_bits=range(2, 9),
    formats=("qdq", "qoperator"),
    # ConvTranspose has no integer kernel. Gemm and MatMul have kernels that write floats, which saves a rounding.
    layers=("Conv", "Gemm", "MatMul"),
    integer_outputs=("Conv",),
    integer_biases=("Conv", "Gemm"),
    # The integer AveragePool takes three times as long as the float one between two conversions.
    integer_ops=("Add", "Mul", "Concat", "LeakyRelu", "Sigmoid", "GlobalAveragePool"),
    saturates=True,
    packs_weights=True,
    style="onnxruntime",
)

ORT_CPU_FULL = replace(ORT_CPU, name="ort-cpu-full", saturates=False)

OPENVINO = Target(
    "openvino",
    activations="unsigned",
    activation_bits=range(4, 17),
    block_sizes=(16, 32, 64, 128, 256),
    block_bits=range(2, 9),
    layers=("Conv", "Gemm", "MatMul"),
    integer_outputs=("Conv",),
    integer_ops=("Add", "Concat", *_POOLS),
    float_weights=RECURRENT_OPS,
    rounds_skips=True,
    shares_concat_grids=True,
    isolates_reductions=True,
    saturates=True,
    packs_weights=True,
    runtime="openvino",
)

TENSORRT = Target(
    "tensorrt",
    activations="signed",
    float8=True,
    block_sizes=(64, 128),
    rounds_skips=True,
    keeps_float16=True,
    runtime="tensorrt",
)

QNN = Target(
    "qnn",
    activation_bits=(8, 16),
    activations="unsigned",
    integer_outputs=LINEAR_OPS,
    integer_biases=("Conv", "ConvTranspose", "Gemm"),
    unsigned_weights=("Gather",),
    # The default chip compiles no LSTM, and its GRU of 16 bits is wrong. So recurrent layers go to the CPU.
    integer_ops=(
        *("Abs", "Add", "Clip", "Concat", "Div", "Max", "Min", "Mul", "Neg", "Sub", "Where"),
        *("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Resize", *_POOLS, *NORMALIZATIONS),
        *("Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "LogSoftmax", "Mish", "PRelu"),
        *("Sigmoid", "Softmax", "Tanh"),
    ),
    binary_fixed_ranges=True,
    narrowest_range=1e-4,
    multiplier_bits=11,
    static=True,
    runtime="htp",
    style="htp",
)

# planning/tensorflow.py places this target's quantizers, so only its bit widths and export settings matter.
TENSORFLOW = Target(
    "tensorflow",
    weight_bits=range(2, 17),
    activation_bits=range(2, 17),
    packs_weights=True,
    style="tensorflow",
)

BUILT_IN = {each.name: each for each in (ORT_CPU, ORT_CPU_FULL, OPENVINO, TENSORRT, QNN, TENSORFLOW)}
