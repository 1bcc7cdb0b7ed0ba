"""The loss of each kind of output, against the same formula in NumPy."""

import numpy as np
import pytest

import quantize
from quantize import Trainer, TrainOptions
from tests.support import normal, parse

X = normal(0, 32, 12)


def loss_between(name, student, teacher):
    """Each is a weight and a bias. With the quantizers delayed, a step's loss is that of the float numbers."""
    size = len(student[1])
    text = f"g (float[N, 12] x) => (float[N, {size}] {name}) {{ {name} = Gemm (x, w, b) }}"
    model, other = (parse(text, w=w, b=b) for w, b in (student, teacher))
    options = TrainOptions(1, len(X), teacher=other, validation_data={"x": X})
    return Trainer(quantize.create_training_graph(model, quant_delay=9), {"x": X}, options).step().loss


def test_raw_logits_count_by_their_divergence_and_less_by_an_offset():
    (w, v), b = normal(1, 2, 12, 10, scale=0.1), np.zeros(10, np.float32)
    wanted, got = X @ w, X @ v
    p, q = (z - np.logaddexp.reduce(z, axis=1, keepdims=True) for z in (wanted, got))
    divergence, squares = (np.exp(p) * (p - q)).sum(1).mean(), np.square(wanted - got).mean() / wanted.var()
    assert loss_between("logits", (v, b), (w, b)) == pytest.approx(divergence + 0.5 * squares, rel=1e-3)
    assert loss_between("logits", (w, b + 1), (w, b)) == pytest.approx(0.5 / wanted.var(), rel=1e-3)


def test_an_embedding_counts_by_its_direction_and_less_by_its_length():
    (w, v), b = normal(1, 2, 12, 64), np.zeros(64, np.float32)
    longer, turned = (loss_between("embedding", (each, b), (w, b)) for each in (1.2 * w, w + 0.2 * v))
    assert longer == pytest.approx(0.5 * 0.2**2, rel=0.05)
    wanted, got = X @ w, X @ (w + 0.2 * v)
    a, b = (y / np.linalg.norm(y, axis=1, keepdims=True) for y in (wanted, got))
    distance = np.square(a - b).sum(1).mean() / a.var(axis=0).sum()
    assert turned == pytest.approx(distance + 0.5 * np.square(wanted - got).mean() / wanted.var(), rel=0.05)


def test_each_channel_of_other_values_counts_alike_whatever_its_size():
    sizes, b = np.array([1, 1e-3], np.float32), np.zeros(2, np.float32)
    w = normal(1, 12, 1) * sizes
    large, small = (loss_between("y", (w * (1 + 0.1 * each), b), (w, b)) for each in np.eye(2))
    assert large == pytest.approx(small, rel=1e-3) == pytest.approx(0.1**2 / 2, rel=0.2)
