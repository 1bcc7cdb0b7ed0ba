"""Models, data and a textbook that the tests of training share."""

import json
from pathlib import Path

import numpy as np

import quantize
from tests.support import normal, parse, run_plain


def two_layers(ending="y = Identity (z)", output="float[N, 6] y", seed=0):
    return parse(
        f"""g (float[N, 12] x) => ({output}) {{
            ["first"] a = Gemm (x, w, b) ["relu"] r = Relu (a) ["second"] z = Gemm (r, v, c) {ending}
        }}""",
        w=normal(seed, 12, 24, scale=0.3),
        b=normal(1, 24, scale=0.1),
        v=normal(2, 24, 6, scale=0.4),
        c=normal(3, 6, scale=0.1),
    )


def residual_layers(width=32):
    """For `vectors`. It has three blocks to reconstruct."""
    return parse(
        """g (float[N, 12] x) => (float[N, 6] y) {
            a = Gemm (x, w0, b) r = Relu (a) d = MatMul (r, w1) e = Relu (d) f = MatMul (e, w2) g = Add (r, f)
            h = MatMul (g, w3) i = Relu (h) j = MatMul (i, w4) k = Add (g, j) y = Gemm (k, w5, c)
        }""",
        w0=normal(0, 12, width, scale=0.3),
        **{f"w{index}": normal(index, width, width, scale=0.2) for index in range(1, 5)},
        w5=normal(5, width, 6, scale=0.3),
        b=normal(6, width, scale=0.1),
        c=normal(7, 6, scale=0.1),
    )


def normalized_convolution():
    """For `images`."""
    return parse(
        """g (float[N, 3, 8, 8] image) => (float[N, 4, 6, 6] y) {
            a = Conv (image, w) y = BatchNormalization (a, gamma, beta, mean, variance)
        }""",
        w=normal(0, 4, 3, 3, 3),
        gamma=1 + normal(1, 4, scale=0.2),
        beta=normal(2, 4),
        mean=np.zeros(4),
        variance=np.ones(4),
    )


def vectors(count, seed=0):
    """Inputs near a plane, so that weights can make up for each other's rounding."""
    return {"x": normal(seed, count, 3) @ normal(99, 3, 12) + normal(seed + 50, count, 12, scale=0.05)}


def calibrated(model, data, **options):
    """Without calibration's own corrections, so that the gain is training's alone."""
    graph = quantize.create_training_graph(model, **({"weight_bits": 3} | options))
    return quantize.calibrate(graph, data, calibrator="mse")


# With the quantizers delayed and these settings, the first step takes exactly the gradient off W.
W = normal(1, 4, 3)
PLAIN_DESCENT = {"optimizer": "sgd", "learning_rate": 1.0, "schedule": "constant"}


def linear_graph(inputs="float[N, 4] x", output="float[N, 3] y", quant_delay=100):
    model = parse(f"g ({inputs}) => ({output}) {{ y = MatMul (x, w) }}", w=W)
    return quantize.create_training_graph(model, quant_delay=quant_delay)


def cross_entropy_gradient(x, labels, w=W):
    """Of the mean over the positions that have a label."""
    x, labels = x[labels >= 0].astype(np.float64), labels[labels >= 0]
    scores = np.exp(x @ w)
    return x.T @ (scores / scores.sum(1, keepdims=True) - np.eye(3)[labels]) / len(x)


def ragged_tokens(count=12):
    """Sequences of 5 tokens, of which from 1 to 5 have a label."""
    labels = np.where(
        np.arange(5) <= np.arange(count)[:, None] % 5, np.arange(count * 5).reshape(-1, 5) % 3, -100
    )
    return {"x": normal(0, count, 5, 4), "labels": labels}


def logged(path):
    """The log without its times."""
    lines = map(json.loads, Path(path).read_text(encoding="utf-8").splitlines())
    return [(line["step"], line["loss"], line["validation_loss"]) for line in lines]


def divergence_of(model, exported, data):
    """The mean KL divergence of the predictions."""
    wanted, got = (run_plain(each, data)[-1].astype(np.float64) for each in (model, exported))
    wanted, got = (z - np.logaddexp.reduce(z, axis=1, keepdims=True) for z in (wanted, got))
    return float((np.exp(wanted) * (wanted - got)).sum(axis=1).mean())
