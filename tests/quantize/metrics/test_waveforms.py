import numpy as np
import pytest

from quantize.data import Batch
from quantize.graph.roles import Head, Roles
from quantize.metrics.fidelity import TOLERANCES, Fidelity
from quantize.metrics.waveforms import is_waveform
from tests.support import normal

TIME = np.arange(8192)
BATCH = Batch({}, None, 1, ((0, 0),))


def voice(pitch=0.05):
    """Harmonics that swell and fade, over a faint breath."""
    tone = sum(np.sin(n * pitch * TIME) / n**2 for n in range(1, 9)) * np.sin(TIME / 1300).clip(0) ** 2
    return (0.3 * tone + normal(0, len(TIME), scale=1e-4)).reshape(1, 1, -1)


def measured(wanted, got):
    fidelity = Fidelity(Roles(None, [Head("y", "y", "y")]))
    fidelity.add(BATCH, {"y": wanted}, {"y": got})
    return fidelity


def test_a_drift_of_phase_is_close_and_a_hiss_is_far():
    drifted, hissing = voice(0.0502), voice() + normal(1, len(TIME), scale=0.003)
    assert np.square(drifted - voice()).sum() > 100 * np.square(hissing - voice()).sum()
    errors = [measured(voice(), got).result()["y"] for got in (drifted, hissing)]
    assert (errors[0].kind, errors[0].is_close, errors[1].is_far) == ("waveform", True, True)


def test_the_direction_predicts_the_error_of_a_small_change():
    change, rng = normal(2, 1, 1, len(TIME), scale=1e-6), np.random.default_rng(0)
    fidelity = measured(voice(), voice() + change)
    effects = [np.sum(fidelity.direction(BATCH, "y", voice(), rng) * change) ** 2 for _ in range(200)]
    assert np.mean(effects) * TOLERANCES["waveform"] == pytest.approx(fidelity.result()["y"].error, rel=0.25)


@pytest.mark.parametrize(
    "output", [normal(0, 2, 8192), voice()[0] + 1, voice()[..., :1000], np.tile(voice(), (1, 8, 1))]
)
def test_logits_levels_and_short_or_many_channels_are_no_waveform(output):
    assert not is_waveform(output)
