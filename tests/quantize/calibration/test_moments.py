import numpy as np
import pytest

from quantize import QuantizeError
from quantize.calibration import windows
from quantize.calibration.moments import Moments
from quantize.calibration.windows import Windows
from tests.support import normal


@pytest.fixture
def fresh_kernel(instruction_set):
    windows._moments_program.cache_clear()
    yield
    windows._moments_program.cache_clear()


def plain_rows(pixels, places, groups):
    padded = np.concatenate([pixels, np.zeros_like(pixels[:1])]).astype(np.float64)
    return padded[places].transpose(0, 2, 1).reshape(len(places), groups, -1).swapaxes(0, 1)


@pytest.mark.every_instruction_set
@pytest.mark.parametrize(
    ("channels", "taps", "groups", "length", "count"),
    [
        (1, 1, 1, 1, 17),
        (130, 1, 1, 130, 600),
        (3, 49, 1, 74, 130),
        (20, 9, 2, 31, 513),
        (83, 9, 83, 9, 70),
        (3, 25, 3, 25, 33),
        (16, 9, 16, 5, 40),
        (1200, 1, 600, 2, 300),
    ],
)
def test_means_and_covariances_are_numpys(channels, taps, groups, length, count, fresh_kernel):
    width = channels // groups * taps
    runs = [slice(start, start + length) for start in range(0, width, length)]
    exact, rounded = 3 + normal(0, 50, channels), 3 + normal(1, 50, channels)
    places = np.random.default_rng(2).integers(-1, 50, (count, taps))
    moments = Moments(normal(3, groups, 2, width), runs, refits=False, rescales=False, threads=2)
    for part in (slice(5), slice(5, None)):
        moments.add(Windows(exact, places[part]), Windows(rounded, places[part]))

    rows = plain_rows(rounded, places, groups)
    np.testing.assert_allclose(moments.mean_input, rows.mean(axis=1), atol=1e-5)
    outputs = plain_rows(exact, places, groups) @ moments.weights.mT
    np.testing.assert_allclose(moments.mean_exact_output, outputs.mean(axis=1), atol=1e-4)
    centred = rows - rows.mean(axis=1, keepdims=True)
    for run, got in zip(runs, moments.covariances(True, 0), strict=True):
        wanted = centred[..., run].mT @ centred[..., run] / count
        damping = 0.003 * np.einsum("gkk->g", wanted) / wanted.shape[1]
        np.testing.assert_allclose(got, wanted + damping[:, None, None] * np.eye(wanted.shape[1]), atol=3e-5)


def test_a_large_mean_costs_no_precision():
    x = np.float32(1e4) + normal(0, 4000, 8)
    moments, rows = (
        Moments(normal(1, 1, 2, 8), [slice(0, 8)], False, False),
        Windows(x, np.arange(4000)[:, None]),
    )
    moments.add(rows, rows)
    (got,) = next(moments.covariances(True, 0))
    np.testing.assert_allclose(got, np.cov(x.T.astype(np.float64)), atol=0.005)


def test_a_tap_that_reads_only_padding_has_no_variance():
    x, places = np.float32(60) + normal(0, 100, 16, scale=0.01), np.full((100, 9), -1)
    places[:, 4] = np.arange(100)
    moments = Moments(normal(1, 16, 1, 9), [slice(0, 9)], False, False)
    moments.add(Windows(x, places), Windows(x, places))
    covariances = next(moments.covariances(True, 0))
    np.testing.assert_array_equal(covariances[:, 0, 1:4], 0)
    assert (np.linalg.eigvalsh(covariances) > 0).all()


def test_joined_batches_keep_their_rows_and_their_padding():
    parts = [Windows(normal(seed, 4 + seed, 2), np.array([[0, -1], [3, 1]])) for seed in range(3)]
    wanted = np.concatenate([plain_rows(each.pixels, each.places, 1) for each in parts], axis=1)
    np.testing.assert_array_equal(Windows.joined(parts).rows(1), wanted)


@pytest.mark.parametrize(
    ("last_place", "products", "complaint"),
    [(4, (1, 1, 6, 6), "beyond"), (0, (1, 1, 5, 5), "do not cover"), (0, (2, 1, 3, 3), "groups")],
)
def test_the_kernel_refuses_what_would_overrun_its_arrays(last_place, products, complaint):
    rows = Windows(normal(0, 4, 3), np.array([[0, last_place]]))
    with pytest.raises(QuantizeError, match=complaint):
        rows.moments_about(np.zeros((1, 6), "f"), 1, np.zeros(products, "f"))
