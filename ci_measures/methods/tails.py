"""The far tail of ‖Σ qᵢ Tᵢ‖², for random signs or normal multipliers q, where draws do not reach.

The squared norm is Σ ‖Tᵢ‖² plus a quadratic form in q, which is close to a weighted sum of chi-square variables.
Its tail is the saddlepoint approximation of Lugannani and Rice, which keeps a small relative error however far out.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import numpy as np
import scipy.special

from ci_measures.core.arrays import fixed_generator

SMALLEST = 1e-16  # no smaller p-value is reported
APPROXIMATED = "the p-value is beyond the draws, and comes from a saddlepoint approximation of their tail"

_DIRECTIONS, _POWER_STEPS = 64, 2  # weaker directions are many and small, so their sum is as good as normal
_NEAREST_POLE, _LARGEST_TILT = 2e-3, 15.0  # the grid of tilts ends at either, far beyond SMALLEST
_TILTS = 1 - np.geomspace(1 - 0.01, _NEAREST_POLE, 240)


class Spectrum(NamedTuple):
    """The law of mean + Σ weightⱼ (χ²ⱼ − 1) + a normal variable."""

    mean: float
    weights: np.ndarray  # largest first
    normal_variance: float = 0.0
    concentration: float = 0.0  # Σ tᵢ⁴ / (Σ tᵢ²)² along the first direction, for signs

    @classmethod
    def of_normal(cls, covariance: np.ndarray) -> Self:
        return cls(float(np.trace(covariance)), np.linalg.eigvalsh(covariance)[::-1].clip(0))

    @classmethod
    def of_signs(cls, chunks: Callable[[], Iterable[np.ndarray]], width: int, drawn_variance: float) -> Self:
        """Return the law for the terms that `chunks()` yields. A sign's square is 1, so own squares are constant."""
        basis = np.eye(width) if width <= _DIRECTIONS else fixed_generator().normal(size=(width, _DIRECTIONS))
        for _ in range(_POWER_STEPS if width > _DIRECTIONS else 0):
            basis = np.linalg.qr(sum(terms.T @ (terms @ basis) for terms in chunks()))[0]
        values, vectors = np.linalg.eigh(sum((part := terms @ basis).T @ part for terms in chunks()))
        values, basis = values[::-1].clip(1e-12 * values[-1] + 1e-300), basis @ vectors[:, ::-1]
        mean = own_energy = fourth = 0.0
        overlap = np.zeros((len(values), len(values)))
        for terms in chunks():
            own, units = (terms**2).sum(axis=1), terms @ basis / np.sqrt(values)
            mean, own_energy = mean + own.sum(), own_energy + own @ own
            overlap, fourth = overlap + (units.T * own) @ units, fourth + (units[:, 0] ** 4).sum()
        weights = np.linalg.eigvalsh(np.diag(values) - overlap)[::-1].clip(0)
        variance = 2 * (values @ values - own_energy) if width <= _DIRECTIONS else drawn_variance
        return cls(mean, weights, max(variance - 2 * weights @ weights, 0), fourth)

    def minus_log_tail(self, values: np.ndarray) -> np.ndarray:
        """Return −log P(the norm ≥ each value). At the mean or below it, the probability is about a half."""
        deviation = np.sqrt(2 * self.weights @ self.weights + self.normal_variance)
        if deviation <= 1e-9 * self.mean or self.weights[0] <= 0:
            return np.zeros(len(values))
        weights, rest = self.weights / deviation, self.normal_variance / deviation**2
        tilts = _TILTS * min(0.5 / weights[0], _LARGEST_TILT)
        gains = 1 / (1 - 2 * np.outer(tilts, weights))
        cumulant = np.log(gains).sum(axis=1) / 2 - tilts * weights.sum() + rest * tilts**2 / 2
        places, curvature = (gains - 1) @ weights + rest * tilts, 2 * gains**2 @ weights**2 + rest
        root = np.sqrt(2 * (tilts * places - cumulant))
        minus_logs = -scipy.special.log_ndtr(-root - np.log(tilts * np.sqrt(curvature) / root) / root)
        # A sum of signs has a lighter tail than a normal variable: Edgeworth's term, less what the weights allow for.
        squared = gains[:, 0]
        minus_logs += self.concentration * (squared * (squared - 9) + 6).clip(0) / 12
        return np.interp((values - self.mean) / deviation, places, np.maximum.accumulate(minus_logs))
