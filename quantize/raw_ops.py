"""TensorFlow's quantization and pooling kernels on NumPy arrays, under the names of `tf.raw_ops`.

Arguments, their order and their defaults are TensorFlow's, and `name` is ignored. Bad input raises
`QuantizeError`. docs/operators.md has the arithmetic.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from quantize.runtime.eager import (
    as_array,
    as_float32,
    as_index_type,
    as_type,
    run_kernel,
    tensors_of_one_type,
)
from rewrites.values import Array

__all__ = [
    "FakeQuantWithMinMaxArgs",
    "FakeQuantWithMinMaxArgsGradient",
    "FakeQuantWithMinMaxVars",
    "FakeQuantWithMinMaxVarsGradient",
    "FakeQuantWithMinMaxVarsPerChannel",
    "FakeQuantWithMinMaxVarsPerChannelGradient",
    "MaxPoolGradGradWithArgmax",
    "MaxPoolGradWithArgmax",
    "MaxPoolWithArgmax",
    "QuantizeAndDequantizeV4",
    "QuantizeAndDequantizeV4Grad",
]


class FakeQuantBackprops(NamedTuple):
    backprops_wrt_input: Array
    backprop_wrt_min: Array
    backprop_wrt_max: Array


class QuantizeAndDequantizeBackprops(NamedTuple):
    input_backprop: Array
    input_min_backprop: Array
    input_max_backprop: Array


class Pooled(NamedTuple):
    output: Array
    argmax: Array


def FakeQuantWithMinMaxArgs(
    inputs: ArrayLike,
    min: float = -6.0,
    max: float = 6.0,
    num_bits: int = 8,
    narrow_range: bool = False,
    name: str | None = None,
) -> Array:
    """Fake-quantize to the range [min, max], which is first nudged so that 0 is exactly representable."""
    arrays = as_float32(inputs=inputs)
    return run_kernel(
        "FakeQuantWithMinMaxArgs", arrays, min=min, max=max, num_bits=num_bits, narrow_range=narrow_range
    )[0]


def FakeQuantWithMinMaxArgsGradient(
    gradients: ArrayLike,
    inputs: ArrayLike,
    min: float = -6.0,
    max: float = 6.0,
    num_bits: int = 8,
    narrow_range: bool = False,
    name: str | None = None,
) -> Array:
    """The gradients where the inputs lie in the nudged range, and 0 elsewhere."""
    arrays = as_float32(gradients=gradients, inputs=inputs)
    return run_kernel(
        "FakeQuantWithMinMaxArgsGradient",
        arrays,
        min=min,
        max=max,
        num_bits=num_bits,
        narrow_range=narrow_range,
    )[0]


def FakeQuantWithMinMaxVars(
    inputs: ArrayLike,
    min: ArrayLike,
    max: ArrayLike,
    num_bits: int = 8,
    narrow_range: bool = False,
    name: str | None = None,
) -> Array:
    """As `FakeQuantWithMinMaxArgs`, with scalar tensors for the range."""
    arrays = as_float32(inputs=inputs, min=min, max=max)
    return run_kernel("FakeQuantWithMinMaxVars", arrays, num_bits=num_bits, narrow_range=narrow_range)[0]


def FakeQuantWithMinMaxVarsGradient(
    gradients: ArrayLike,
    inputs: ArrayLike,
    min: ArrayLike,
    max: ArrayLike,
    num_bits: int = 8,
    narrow_range: bool = False,
    name: str | None = None,
) -> FakeQuantBackprops:
    """The gradients inside the nudged range, the sum of those below it, and the sum of those above it."""
    arrays = as_float32(gradients=gradients, inputs=inputs, min=min, max=max)
    op_type = "FakeQuantWithMinMaxVarsGradient"
    return FakeQuantBackprops(*run_kernel(op_type, arrays, num_bits=num_bits, narrow_range=narrow_range))


def FakeQuantWithMinMaxVarsPerChannel(
    inputs: ArrayLike,
    min: ArrayLike,
    max: ArrayLike,
    num_bits: int = 8,
    narrow_range: bool = False,
    name: str | None = None,
) -> Array:
    """As `FakeQuantWithMinMaxVars`, with a range for each index of the last axis."""
    arrays = as_float32(inputs=inputs, min=min, max=max)
    op_type = "FakeQuantWithMinMaxVarsPerChannel"
    return run_kernel(op_type, arrays, num_bits=num_bits, narrow_range=narrow_range)[0]


def FakeQuantWithMinMaxVarsPerChannelGradient(
    gradients: ArrayLike,
    inputs: ArrayLike,
    min: ArrayLike,
    max: ArrayLike,
    num_bits: int = 8,
    narrow_range: bool = False,
    name: str | None = None,
) -> FakeQuantBackprops:
    """As `FakeQuantWithMinMaxVarsGradient`, with a range and two sums for each index of the last axis."""
    arrays = as_float32(gradients=gradients, inputs=inputs, min=min, max=max)
    op_type = "FakeQuantWithMinMaxVarsPerChannelGradient"
    return FakeQuantBackprops(*run_kernel(op_type, arrays, num_bits=num_bits, narrow_range=narrow_range))


def QuantizeAndDequantizeV4(
    input: ArrayLike,
    input_min: ArrayLike,
    input_max: ArrayLike,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
    name: str | None = None,
) -> Array:
    """Fake-quantize with a scale and no zero point, over the given range or the input's own.

    An `axis` of -1 means one range for the whole tensor, and not the last axis.
    """
    x = as_array("input", input, literals=np.float32)
    return run_kernel(
        "QuantizeAndDequantizeV4",
        [x, *as_type(x.dtype, input_min=input_min, input_max=input_max)],
        signed_input=signed_input,
        num_bits=num_bits,
        range_given=range_given,
        round_mode=round_mode,
        narrow_range=narrow_range,
        axis=axis,
    )[0]


def QuantizeAndDequantizeV4Grad(
    gradients: ArrayLike,
    input: ArrayLike,
    input_min: ArrayLike,
    input_max: ArrayLike,
    axis: int = -1,
    name: str | None = None,
) -> QuantizeAndDequantizeBackprops:
    """The gradients where input_min <= input <= input_max, and zeros for the two ends."""
    dy, x = tensors_of_one_type(np.float32, gradients=gradients, input=input)
    arrays = [dy, x, *as_type(x.dtype, input_min=input_min, input_max=input_max)]
    return QuantizeAndDequantizeBackprops(*run_kernel("QuantizeAndDequantizeV4Grad", arrays, axis=axis))


def MaxPoolWithArgmax(
    input: ArrayLike,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    Targmax: DTypeLike = np.int64,
    include_batch_in_index: bool = False,
    name: str | None = None,
) -> Pooled:
    """The first greatest cell of each window of an NHWC tensor, and its flat index as int64 or int32."""
    x, index_type = as_array("input", input), as_index_type(Targmax)
    output, argmax = _pool("MaxPoolWithArgmax", [x], ksize, strides, padding, include_batch_in_index)
    return Pooled(output, as_type(index_type, argmax=argmax)[0])


def MaxPoolGradWithArgmax(
    input: ArrayLike,
    grad: ArrayLike,
    argmax: ArrayLike,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    include_batch_in_index: bool = False,
    name: str | None = None,
) -> Array:
    """Zeros shaped like the input, with each element of `grad` added at its argmax."""
    arrays = [*tensors_of_one_type(None, input=input, grad=grad), as_array("argmax", argmax, np.int64)]
    return _pool("MaxPoolGradWithArgmax", arrays, ksize, strides, padding, include_batch_in_index)[0]


def MaxPoolGradGradWithArgmax(
    input: ArrayLike,
    grad: ArrayLike,
    argmax: ArrayLike,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    include_batch_in_index: bool = False,
    name: str | None = None,
) -> Array:
    """The elements of `grad`, which is shaped like the input, at the argmax."""
    arrays = [*tensors_of_one_type(None, input=input, grad=grad), as_array("argmax", argmax, np.int64)]
    return _pool("MaxPoolGradGradWithArgmax", arrays, ksize, strides, padding, include_batch_in_index)[0]


def _pool(
    op_type: str, arrays: list[Array], ksize: Sequence[int], strides: Sequence[int], padding: str, batch: bool
) -> list[Array]:
    return run_kernel(
        op_type, arrays, ksize=ksize, strides=strides, padding=padding, include_batch_in_index=batch
    )
