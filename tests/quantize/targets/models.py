"""Small models that between them meet each rule of each target."""

import numpy as np

from tests.support import images, normal, parse, small_cnn


def branching(opset=17):
    """A Concat, a Relu beside a skip, a gate, a ConvTranspose and a Tanh."""
    shapes = {
        "w1": (8, 3, 3, 3),
        "w2": (4, 8, 1, 1),
        "w3": (4, 8, 3, 3),
        "w4": (8, 8, 3, 3),
        "w5": (8, 8, 1, 1),
    }
    shapes |= {"w6": (8, 4, 2, 2), "w7": (2, 4, 1, 1)}
    weights = {name: normal(seed, *shape, scale=0.25) for seed, (name, shape) in enumerate(shapes.items())}
    return parse(
        """g (float[N, 3, 8, 8] image) => (float[N, 2, 8, 8] y) {
            [stem] a = Conv <pads = [1, 1, 1, 1]> (image, w1, b8)
            [early] r = Relu (a)
            [left] l = Conv (r, w2, b4)
            [right] m = Conv <pads = [1, 1, 1, 1]> (r, w3)
            [rectify] n = Relu (m)
            [join] c = Concat <axis = 1> (l, n)
            [inner] d = Conv <pads = [1, 1, 1, 1]> (c, w4, b8)
            [residual] e = Add (d, a)
            [pool] p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (e)
            [gate] f = Conv (p, w5, b8)
            [sigmoid] s = Sigmoid (f)
            [gated] t = Mul (s, p)
            [up] u = ConvTranspose <strides = [2, 2]> (t, w6, b4)
            [tanh] v = Tanh (u)
            [head] y = Conv (v, w7)
        }""",
        opset,
        b8=normal(20, 8, scale=0.2),
        b4=normal(21, 4, scale=0.2),
        **weights,
    )


def encoder(width=32):
    """An embedding, one transformer block as PyTorch exports it, and a classifier on the last token."""
    shapes = {"table": (50, width), "wq": (width, width), "wv": (width, width), "wo": (width, width)}
    shapes |= {"w1": (width, 72), "w2": (72, width), "classes": (3, width)}
    shapes |= {"bo": (width,), "b1": (72,), "b2": (width,), "beta": (width,), "offsets": (3,)}
    weights = {name: normal(seed, *shape, scale=0.2) for seed, (name, shape) in enumerate(shapes.items())}
    return parse(
        """g (int64[N, 6] ids) => (float[N, 3] y) <float root = {1.4142135}, float one = {1}, float half = {0.5},
                                                    int64 last = {-1}> {
            [embed] e = Gather (table, ids)
            [norm] x = LayerNormalization (e, gamma, beta)
            [query] q = MatMul (x, wq)
            [value] v = MatMul (x, wv)
            k = Transpose <perm = [0, 2, 1]> (x)
            [scores] s = MatMul (q, k)
            p = Softmax (s)
            [attend] a = MatMul (p, v)
            [project] o = MatMul (a, wo)
            ob = Add (o, bo)
            sum = Add (ob, x)
            [norm2] h = LayerNormalization (sum, gamma2, beta)
            [up] u = MatMul (h, w1)
            ub = Add (u, b1)
            d = Div (ub, root)
            f = Erf (d)
            g = Add (f, one)
            i = Mul (ub, g)
            gelu = Mul (i, half)
            [down] w = MatMul (gelu, w2)
            wb = Add (w, b2)
            z = Add (wb, h)
            [pick] token = Gather <axis = 1> (z, last)
            [classify] y = Gemm <transB = 1> (token, classes, offsets)
        }""",
        gamma=0.4 + normal(30, width, scale=0.05),
        gamma2=1 + normal(31, width, scale=0.1),
        **weights,
    )


def tokens(count, seed=0):
    return {"ids": np.random.default_rng(seed).integers(50, size=(count, 6))}


MODELS = {"cnn": (small_cnn, images), "branching": (branching, images), "encoder": (encoder, tokens)}


def scale_and_zero_point(value):
    """The scale and the zero point of a dequantized value, also after moves. None if it is float."""
    node = value.producer()
    while node is not None and node.op_type in ("MaxPool", "Flatten", "Relu", "Concat", "Transpose"):
        node = node.inputs[0].producer()
    if node is None or node.op_type != "DequantizeLinear":
        return None
    levels, scale, *given = (each.const_value for each in node.inputs)
    return scale.numpy(), given[0].numpy() if given else np.zeros(scale.shape, levels.dtype.numpy())


def named(model, name):
    return next(node for node in model.graph if node.name == name)
