"""Whitening by principal axes, which the regressions, the tests and the constraint share."""

from typing import NamedTuple, Self

import numpy as np


class Whitening(NamedTuple):
    """The principal axes of some features, the strongest first."""

    axes: np.ndarray
    variances: np.ndarray

    @classmethod
    def fit(cls, moments: np.ndarray, weakest: float, count: int | None = None, floor: float = 1e-12) -> Self:
        """Keep at most `count` axes, whose variance is above `floor` and above `weakest` times the largest."""
        variances, axes = np.linalg.eigh(moments)
        kept = np.flatnonzero(variances > max(weakest * variances[-1], floor))[::-1][:count]
        return cls(axes[:, kept], variances[kept])

    @property
    def matrix(self) -> np.ndarray:
        """The map to uncorrelated components of variance 1."""
        return self.axes / np.sqrt(self.variances)

    def strengths(self, half: float) -> np.ndarray:
        """Return variances that even out the strong axes and leave the weak ones weak.

        The strongest gets 1, and one with the share `half` of its variance gets about a half.
        """
        shares = self.variances / self.variances[:1]
        return (1 + half) * shares / (shares + half)

    def softened(self, half: float) -> np.ndarray:
        """Return the map to uncorrelated components, whose variances are those `strengths`."""
        return self.matrix * np.sqrt(self.strengths(half))
