"""Small networks for which the tool chooses float layers, dynamic quantizers or rescaled channels."""

import numpy as np

from tests.support import normal, parse


def hard_swish_net():
    """As in MobileNetV3, a few of the stem's channels are far larger than the rest, and HardSwish follows it."""
    sizes = np.float32([60, 30] + [1] * 6)[:, None, None, None]
    text = """g (float[N, 3, 6, 6] image) => (float[N, 6] logits) {
        [stem] a = Conv <strides = [2, 2]> (image, w0, b0)  b = HardSwish (a)
        [depthwise] c = Conv <group = 8, pads = [1, 1, 1, 1]> (b, w1, b1)  d = HardSwish (c)
        [expand] e = Conv (d, w2, b2)  f = HardSwish (e)
        [late] h = Conv (f, w3, b3)  i = Relu (h)
        p = GlobalAveragePool (i)  q = Flatten (p)  [head] logits = Gemm (q, w4, b4) }"""
    weights = {"w0": normal(0, 8, 3, 1, 1, scale=0.4) * sizes, "w1": normal(1, 8, 1, 3, 3, scale=0.4) / sizes}
    weights |= {"w2": normal(2, 16, 8, 1, 1, scale=0.4), "w3": normal(3, 16, 16, 1, 1, scale=0.4)}
    biases = {f"b{i}": normal(10 + i, size, scale=0.3) for i, size in enumerate((8, 8, 16, 16, 6))}
    return parse(text, w4=normal(4, 16, 6, scale=0.5), **weights, **biases)


def pictures(count, seed=0, glare=1):
    """`glare` multiplies the last row of pixels, which the stem's stride skips. No static range suits them all."""
    image = normal(seed, count, 3, 6, 6, scale=0.5) + normal(seed + 100, count, 3, 1, 1)
    image[:, :, -1] *= glare
    return {"image": image}


def wide_net():
    """Without data, its two large products get dynamic quantizers, and its convolution computes in float."""
    text = """g (float[N, 3, 6, 6] image) => (float[N, 256] y) {
        [conv] a = Conv (image, w0, b0)  b = Tanh (a)  c = Flatten (b)
        [gemm] d = Gemm <transB = 1> (c, w1, b1)  e = Tanh (d)
        [matmul] f = MatMul (e, w2)  h = Add (f, b2)  y = Tanh (h) }"""
    weights = {"w0": normal(0, 8, 3, 1, 1, scale=0.4), "w1": normal(1, 256, 288, scale=0.06)}
    weights |= {"w2": normal(2, 256, 256, scale=0.06)}
    return parse(text, b0=normal(4, 8), b1=normal(5, 256, scale=0.3), b2=normal(6, 256, scale=0.3), **weights)
