"""The statistics of a layer's inputs that its correction needs, accumulated over batches and ranks."""

from collections.abc import Iterator

import numpy as np

from quantize.calibration.windows import Windows
from quantize.runtime.ranks import Ranks
from rewrites.values import Array

# The damping of a covariance's diagonal grows with the ratio of inputs to rows.
_DAMPING, DAMPING_PER_SHORTAGE = 0.003, 1.5
# A channel whose spread is further off than this factor is mostly noise, which no gain can mend.
_MOST_GAIN = 1.25


class Moments:
    """Sums over rows of a layer's inputs, and of the output error that the rounding of those inputs causes.

    Covariances are kept within `runs` of the inputs, which are equally long but for the last.
    """

    def __init__(
        self, weights: Array, runs: list[slice], refits: bool, rescales: bool, threads: int = 0
    ) -> None:
        self.weights, self.runs, self.count, self._threads = weights, runs, 0, threads
        groups, outputs, inputs = weights.shape
        self._inputs, self._exact_inputs = np.zeros((groups, inputs)), np.zeros((groups, inputs))
        lengths = [len(range(inputs)[run]) for run in runs]
        # Only the lower triangles count.
        self._all_products = np.zeros((groups, len(runs), *[max(lengths, default=0)] * 2), np.float32)
        self._products = [self._all_products[:, run, :size, :size] for run, size in enumerate(lengths)]
        self._cross = np.zeros((groups, inputs, outputs), np.float32) if refits else None
        # The sums of each output to the powers 0, 1 and 2, for the exact and the rounded inputs. A refit needs none.
        self._powers = np.zeros((3, 2, groups, outputs)) if runs and rescales and not refits else None
        self._origin: Array | None = None

    def add(self, exact: Windows, rounded: Windows, stride_for_gains: int = 1) -> None:
        """Accumulate the same rows of the float and the quantized model."""
        groups, outputs, inputs = self.weights.shape
        self.count += len(rounded)
        if self._origin is None:
            # Centring on the first batch's mean keeps the products precise when the mean is large.
            sums = rounded.moments_about(np.zeros((groups, inputs), np.float32), self._threads)
            self._origin = (sums / len(rounded)).astype(np.float32)
        shift = len(rounded) * self._origin.astype(np.float64)
        self._inputs += shift + rounded.moments_about(self._origin, self._threads, self._all_products)
        self._exact_inputs += shift + exact.moments_about(self._origin, self._threads)
        if self._cross is not None:
            rows = rounded.rows(groups)
            centred, errors = rows - self._origin[:, None], exact.rows(groups) - rows
            if centred.shape[1] * (2 * outputs - inputs) > inputs * outputs:
                self._cross += (centred.mT @ errors) @ self.weights.mT
            else:
                self._cross += centred.mT @ (errors @ self.weights.mT)
        if self._powers is not None:
            y = np.stack([x.every(stride_for_gains).outputs(self.weights) for x in (exact, rounded)])
            self._powers[0] += y.shape[2]
            self._powers[1] += y.sum(axis=2, dtype=np.float64)
            self._powers[2] += np.einsum("xgro,xgro->xgo", y, y, dtype=np.float64)

    def merge(self, ranks: Ranks) -> None:
        """Add the sums of the other ranks to these."""
        if ranks.size == 1:
            return
        own_count, own_inputs, own_errors = self.count, self._inputs, self._exact_inputs - self._inputs
        counts, inputs, exact_inputs = zip(
            *ranks.gather((self.count, self._inputs, self._exact_inputs)), strict=True
        )
        self.count, self._inputs, self._exact_inputs = sum(counts), np.sum(inputs, 0), np.sum(exact_inputs, 0)
        origin = (self._inputs / max(self.count, 1)).astype(np.float32)
        if self._origin is not None:
            # With c = x - own origin and d = own origin - origin: sum (c + d)(c + d)' = sum cc' + hd' + dh'.
            shift = self._origin - origin
            half = (own_inputs - own_count * (self._origin - shift.astype(np.float64) / 2)).astype(np.float32)
            for run, products in zip(self.runs, self._products, strict=True):
                pair = np.stack([half[:, run], shift[:, run]], axis=1)
                products += pair.mT @ pair[:, ::-1].copy()
            if self._cross is not None:
                self._cross += _outer(shift, times(self.weights, own_errors))
        self._origin = origin
        if self._powers is not None:
            self._powers = np.sum(ranks.gather(self._powers), 0)
        for sums in (self._all_products, self._cross):
            if sums is not None and sums.size:
                ranks.add_up(sums)

    @property
    def mean_input(self) -> Array:
        return self._inputs / self.count

    @property
    def mean_exact_output(self) -> Array:
        return times(self.weights, self._exact_inputs / self.count)

    def covariances(self, centred: bool, damping_per_shortage: float) -> Iterator[Array]:
        """Yield a damped covariance for each run. Unless `centred`, it includes the mean, which no bias absorbs."""
        mean, offset = self.mean_input, self.mean_input - self._origin
        for run, products in zip(self.runs, self._products, strict=True):
            products = np.where(np.tri(products.shape[1], dtype=bool), products, products.mT)
            covariance = products / self.count - _outer(offset[:, run], offset[:, run])
            if not centred:
                covariance += _outer(mean[:, run], mean[:, run])
            diagonal = np.einsum("gkk->gk", covariance)
            typical = diagonal.mean(axis=1, keepdims=True)
            share = _DAMPING + damping_per_shortage * diagonal.shape[1] / self.count
            diagonal += np.where(typical > 0, share * typical, 1)
            yield covariance

    def gains(self, centred: bool) -> Array:
        """Return the factors for the weights that give each output the spread it has in the float model.

        A corrected bias alone can do harm: a gate, as in squeeze-and-excitation, opens when its input fades, and
        once its mean is put back, nothing stops the signal from fading further with each block.
        """
        if self._powers is None:
            return np.ones((), np.float32)
        means, energies = self._powers[1:] / self._powers[0]
        wanted, got = energies - np.square(means) if centred else energies
        # Beside a much larger mean, a variance is lost in the rounding of float32.
        is_known = np.minimum(wanted, got) > 1e-4 * energies.max(axis=0)
        ratios = np.divide(wanted, got, out=np.ones_like(got), where=is_known)
        gains: Array = np.sqrt(ratios).clip(1 / _MOST_GAIN, _MOST_GAIN).astype(np.float32)[..., None]
        return gains

    def refitted(self, covariance: Array, centred: bool) -> Array:
        """Return the least-squares weights from the quantized inputs to the float outputs, if refitting is on."""
        if self._cross is None:
            return self.weights
        mean_error = self.mean_exact_output - times(self.weights, self.mean_input)
        cross = self._cross / self.count - _outer(self.mean_input - self._origin, mean_error)
        if not centred:
            cross += _outer(self.mean_input, mean_error)
        fitted: Array = self.weights + _solve(covariance, cross).mT
        return fitted


def _solve(matrices: Array, right: Array) -> Array:
    """NumPy solves in float64, which for the logits of a language model would take gigabytes."""
    if right.shape[2] > 8 * right.shape[1]:
        return np.asarray(np.linalg.inv(matrices).astype(np.float32) @ right.astype(np.float32, copy=False))
    return np.linalg.solve(matrices, right).astype(np.float32)


def _outer(left: Array, right: Array) -> Array:
    product: Array = left[:, :, None] * right[:, None, :]
    return product


def times(matrices: Array, vectors: Array) -> Array:
    product: Array = (matrices @ vectors.astype(np.float32)[..., None])[..., 0]
    return product
