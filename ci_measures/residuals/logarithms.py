"""The logarithm of a skewed column, on which effects that multiply can be fitted as a sum.

Least squares on amounts or counts follows the few largest rows, and leaves an error in all the others. A logarithm is
one-to-one, so it does not change the hypothesis. Its origin is chosen by likelihood (Box and Cox, 1964), so that the
column's units and sign do not matter.
"""

from typing import NamedTuple, Self

import numpy as np

from ci_measures.core.scales import centre_and_scale, normal_scores, rescaled
from ci_measures.regression.additive import learned
from ci_measures.residuals.selection import Selection

_CENTRAL_RANGE, _SKEWED = (0.05, 0.95), 1.4  # a smaller ratio of that range's two halves spares a column the search
_ORIGINS, _FARTHEST_ORIGIN = 40, 10.0  # robust deviations, from where a logarithm is almost a line
_LEAST_GAIN = 0.1  # in a row's log-likelihood. Where the scale does not matter, it changes by up to half as much


def _loss(residuals: np.ndarray) -> np.ndarray:
    """Return each column's negative log-likelihood for a row of Laplace noise, but for a constant."""
    return np.log(np.abs(residuals).mean(axis=0) + 1e-300)


class Logarithm(NamedTuple):
    """The map from a standardised column to log(sign · (x − origin)), standardised again."""

    sign: float
    origin: float
    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, column: np.ndarray, left_out: np.ndarray, selection: Selection) -> Self | None:
        """Return the map if a fit with no search then beats the column's own, whose residuals are `left_out`."""
        low, high = np.quantile(column[selection.rows], _CENTRAL_RANGE)
        if not selection.covariates.columns or max(high, -low) <= _SKEWED * min(high, -low):
            return None
        sign = np.sign(low + high)
        least, rising = (sign * column).min(), sign * column[selection.rows]
        # An origin that is nearer than the next value would make outliers of the smallest ones.
        origins = least - np.geomspace((rising[rising > least] - least).min(), _FARTHEST_ORIGIN, _ORIGINS)
        smoother = learned.first_fit(selection.selected, normal_scores(rising)[:, None]).smoother
        logs = np.log(rising[:, None] - origins)
        means = logs.mean(axis=0)  # which are also the Jacobian's terms
        losses = _loss(smoother.left_out(smoother.residuals(logs - means))) + means
        if losses[best := losses.argmin()] > _loss(left_out) - _LEAST_GAIN:
            return None
        return cls(sign, sign * origins[best], *centre_and_scale(logs[:, [best]]))

    def __call__(self, column: np.ndarray) -> np.ndarray:
        return rescaled(np.log(self.sign * (column[:, None] - self.origin)), self.centre, self.scale)[:, 0]

    def inverse(self, logs: np.ndarray) -> np.ndarray:
        return self.origin + self.sign * np.exp(self.centre + self.scale * logs)
