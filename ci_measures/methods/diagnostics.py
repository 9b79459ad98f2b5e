"""What a published test's residuals on its test rows say of its regressions."""

import numpy as np

from ci_measures.core.arrays import sample_indices
from ci_measures.methods.validity import ValidityWarning
from ci_measures.regression.additive.covariates import Covariates, neighbour_score

_CHECKED_ROWS = 8192
_MISFIT = 2.0  # a normal score; both sides pass it by chance once in 2,000 tests
_ALIKE = 0.3  # mean cosine of neighbours' residuals: near 0 for noise, and near 1 for the remains of a curve
_ROUND_OFF = 1e-6  # of targets that are of about unit size


class Neighbours:
    """Pairs of test rows that are near each other in Y."""

    def __init__(self, covariates: Covariates) -> None:
        rows = sample_indices(len(covariates), _CHECKED_ROWS)
        first, second = covariates.take(rows).all_neighbours if covariates.columns else (rows[:0], rows[:0])
        self._pairs = rows[first], rows[second]

    def misfit(self, residuals: np.ndarray) -> float:
        return neighbour_score(residuals, self._pairs)

    def see_no_noise(self, residuals: np.ndarray) -> bool:
        """Return whether the residuals might be those of a function of Y."""
        norms = np.linalg.norm(residuals, axis=1, keepdims=True)
        if not len(self._pairs[0]) or np.median(norms) < _ROUND_OFF:
            return bool(len(self._pairs[0]))
        first, second = ((residuals[rows] / (norms[rows] + 1e-300)) for rows in self._pairs)
        return bool((first * second).sum(axis=1).mean() > _ALIKE)


def poor_regressions(misfits: list[float]) -> tuple[ValidityWarning, ...]:
    return (ValidityWarning.POOR_REGRESSIONS,) if min(misfits) > _MISFIT else ()
