import numpy as np
import pytest

from quantize import QuantizeError, Session
from tests.quantize.runtime.cpu.differentiated import Differentiated, model_of
from tests.support import normal

KERNELS = {"ChannelsLastConv", "ChannelsLastConvGradInput", "ChannelsLastConvGradWeight"}

# The shapes of x and w, and the attributes.
DIRECT = [
    ((3, 5, 7, 9), (7, 5, 1, 1), ""),
    ((2, 48, 25, 23), (32, 48, 1, 1), ""),
    ((2, 163, 5, 3), (83, 163, 1, 1), "strides = [2, 3]"),
    ((2, 3, 23, 19), (17, 3, 7, 7), "strides = [2, 2], pads = [3, 3, 3, 3]"),
    ((1, 19, 8, 11), (50, 19, 3, 3), "strides = [2, 2], pads = [0, 1, 1, 0]"),
    ((2, 1, 6, 5), (1, 1, 2, 4), "pads = [3, 5, 0, 4]"),
    ((2, 4, 13, 14), (5, 4, 3, 3), "strides = [2, 4], dilations = [3, 2], pads = [2, 1, 3, 2]"),
    ((2, 4, 9, 2), (5, 4, 3, 2), "strides = [2, 3], dilations = [2, 1]"),
    ((2, 9, 7, 6), (15, 3, 3, 2), 'group = 3, strides = [2, 1], auto_pad = "SAME_LOWER"'),
    ((2, 6, 4, 5), (32, 3, 1, 1), "group = 2"),
    ((3, 10, 37), (21, 10, 5), "strides = [2], pads = [2, 1]"),
]
DEPTHWISE = [
    ((3, 3, 7, 9), (3, 1, 3, 3), "group = 3, pads = [1, 1, 1, 1]"),
    ((2, 117, 8, 7), (117, 1, 3, 3), "group = 117, strides = [2, 2], pads = [0, 1, 1, 1]"),
    ((1, 40, 9, 9), (40, 1, 5, 2), "group = 40, strides = [1, 3], dilations = [2, 1], pads = [4, 2, 3, 0]"),
    ((70, 24, 11), (24, 1, 4), "group = 24, pads = [3, 0]"),
]
WINOGRAD = [
    ((3, 32, 7, 7), (48, 32, 3, 3), "pads = [1, 1, 1, 1]"),
    ((2, 80, 9, 14), (96, 80, 3, 3), "pads = [0, 2, 1, 0]"),
    ((5, 48, 18, 17), (32, 48, 3, 3), ""),
]


def convolution(x, w, attributes, free=False):
    inputs = {"x": normal(0, *x), "w": normal(1, *w), "b": normal(2, w[0])}
    body = f"y = Conv {f'<{attributes}>' if attributes else ''} (x, w, b)"
    return Differentiated(model_of(body, inputs, free=free), inputs)


@pytest.mark.parametrize("case", DIRECT + DEPTHWISE + WINOGRAD, ids=str)
def test_all_three_passes_match_the_standard_operators(case, instruction_set):
    layer = convolution(*case)
    assert set(layer.operators) >= KERNELS
    layer.check(3e-5 if case in WINOGRAD else 5e-6)


@pytest.mark.parametrize("case", [DIRECT[1], DIRECT[3], DEPTHWISE[1], WINOGRAD[2]], ids=str)
def test_free_sizes_run_on_kernels_too_and_threads_change_no_bit(case):
    layer = convolution(*case, free=True)
    assert set(layer.operators) >= KERNELS
    layer.check(3e-5)
    np.testing.assert_equal(layer.on_kernels(threads=3), layer.on_kernels(threads=1))


@pytest.mark.parametrize(
    "case", [((2, 3, 4, 5, 4), (2, 3, 2, 2, 2), ""), ((2, 3, 5, 5), (6, 1, 3, 3), "group = 3")], ids=str
)
def test_what_no_kernel_covers_keeps_its_standard_operators(case):
    layer = convolution(*case)
    assert not KERNELS & set(layer.operators)
    layer.check()


def test_the_gradients_of_a_transposed_convolution():
    inputs = {"x": normal(0, 2, 5, 4, 3), "w": normal(1, 5, 7, 3, 3)}
    body = "y = ConvTranspose <strides = [2, 2], pads = [1, 0, 1, 1], output_padding = [1, 0]> (x, w)"
    layer = Differentiated(model_of(body, inputs), inputs)
    assert layer.operators["ChannelsLastConvGradWeight"] == 1
    layer.check()


@pytest.mark.parametrize(
    ("shape", "complaint"), [((1, 3, 2, 9), "smaller than the window"), ((1, 4, 5, 5), "'w' has the shape")]
)
def test_an_input_that_does_not_fit_is_refused(shape, complaint):
    model = model_of("y = Conv (x, w)", {"x": normal(0, 1, 3, 5, 5)}, w=normal(1, 2, 3, 3, 3))
    model.graph.inputs[0].shape = None
    with pytest.raises(QuantizeError, match=complaint):
        Session(model).run({"x": normal(0, *shape)})
