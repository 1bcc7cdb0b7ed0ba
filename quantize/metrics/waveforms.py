"""The error of a sound, by its spectrogram in decibels.

Sample by sample, a slight drift of phase that nobody hears is a huge error, and a hiss in the pauses is none.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from quantize.graph.roles import OutputKind
from quantize.metrics.measures import capped
from rewrites.values import Array

_FRAME, _HOP, _BAND_COUNT = 1024, 256, 64
_WINDOW = np.hanning(_FRAME)
# Energies count down to 80 dB below a sound's greatest.
_FLOOR = 1e-8
_SHORTEST, _MOST_CHANNELS = 4 * _FRAME, 2


def _bands() -> Array:
    """Which bins each band adds up. Bands widen with the frequency, as on the mel scale."""
    edges = 32 * np.geomspace(1, 1 + (_FRAME // 2 - 1) / 32, _BAND_COUNT + 1) - 31
    bins = np.arange(_FRAME // 2 + 1)
    return np.asarray((bins >= np.rint(edges[:-1, None])) & (bins < np.rint(edges[1:, None])), np.float64)


_BANDS = _bands()


def is_waveform(output: Array) -> bool:
    """Whether each sample is a long signal of one or two channels that swings smoothly around 0."""
    if output.ndim < 1 or output.shape[-1] < _SHORTEST or np.prod(output.shape[1:-1]) > _MOST_CHANNELS:
        return False
    signal = output.astype(np.float64)
    energy = np.mean(np.square(signal))
    return bool(signal.mean() ** 2 < 0.05 * energy < 0.1 * np.mean(signal[..., 1:] * signal[..., :-1]))


def _spectra(signals: Array) -> Array:
    """From [samples, channels, time] to [samples, channels, frames, bins]."""
    padded = np.pad(signals, [(0, 0), (0, 0), (0, max(_FRAME - signals.shape[2], 0))])
    return np.fft.rfft(sliding_window_view(padded, _FRAME, axis=2)[:, :, ::_HOP] * _WINDOW)


def _energies(spectra: Array) -> Array:
    return np.asarray(np.square(np.abs(spectra)) @ _BANDS.T)


def _floor_of(energies: Array) -> Array:
    return np.asarray(_FLOOR * energies.max(axis=(1, 2, 3), keepdims=True) + 1e-30)


class WaveformMeasure:
    """The squared difference of the two log spectrograms, over the variance of the float one."""

    kind: OutputKind = "waveform"

    def __init__(self) -> None:
        self._squares: list[Array] = []
        self._variances: list[Array] = []

    def add(self, wanted: Array, got: Array, weights: Array) -> None:
        exact, rounded = _energies(_spectra(wanted)), _energies(_spectra(got))
        floor = _floor_of(exact)
        logs = np.log(exact + floor)
        self._squares.append(np.square(logs - np.log(rounded + floor)).mean(axis=(1, 2, 3)))
        self._variances.append(logs.var(axis=(1, 2, 3)))

    def _variance(self) -> float:
        return float(np.concatenate(self._variances).mean()) or 1.0

    def errors(self) -> Array:
        return capped(np.concatenate(self._squares) / self._variance())

    def direction(self, wanted: Array, weights: Array, signs: Array) -> Array:
        spectra = _spectra(wanted)
        energies = _energies(spectra)
        picked = np.resize(signs, energies.shape) / np.sqrt(energies[0].size * self._variance())
        # A bin's energy |S|^2 has the gradient 2 Re(S e^(i theta)) in its frame, which irfft sums over the bins.
        by_bin = (picked / (energies + _floor_of(energies))) @ _BANDS
        frames = np.fft.irfft(by_bin * spectra) * _FRAME * _WINDOW
        total = np.zeros((*wanted.shape[:2], max(wanted.shape[2], _FRAME)))
        for index in range(frames.shape[2]):
            total[..., index * _HOP : index * _HOP + _FRAME] += frames[:, :, index]
        return total[..., : wanted.shape[2]]
