"""Checks of a published test's regressions, which compare the residuals of rows that are neighbours in Y."""

import jax.numpy as jnp
import numpy as np

from ci_measures.core.arrays import Array, sample_indices, stop_gradient
from ci_measures.methods.validity import ValidityWarning
from ci_measures.regression.additive.covariates import Covariates, neighbour_score

_CHECKED_ROWS = 8192
_MISFIT = 2.0  # a z-score, which both sides exceed by chance once in 2,000 tests
_ALIKE = 0.3  # the mean cosine of neighbours' residuals is near 0 for noise, and near 1 for a smooth error
_ROUND_OFF = 1e-6  # of targets that are of about unit size
_INTERPOLATION_ERROR = 1e-3  # relative to the targets: the residual of an exact function in single precision
_RARE_CHANGES = 0.1  # a step function differs between neighbours this rarely, relative to any two rows


class Neighbours:
    """Pairs of test rows that are near each other in Y."""

    def __init__(self, covariates: Covariates) -> None:
        rows = sample_indices(len(covariates), _CHECKED_ROWS)
        first, second = covariates.take(rows).all_neighbours if covariates.columns else (rows[:0], rows[:0])
        self._pairs = rows[first], rows[second]

    def misfit(self, residuals: np.ndarray) -> float:
        """Return a z-score of the correlation between neighbours' residuals."""
        return neighbour_score(residuals, self._pairs)

    def look_noiseless(self, residuals: np.ndarray) -> bool:
        """Return whether the residuals might be those of a function of Y."""
        norms = np.linalg.norm(residuals, axis=1, keepdims=True)
        if not len(self._pairs[0]) or np.median(norms) < _ROUND_OFF:
            return bool(len(self._pairs[0]))
        first, second = ((residuals[rows] / (norms[rows] + 1e-300)) for rows in self._pairs)
        return bool((first * second).sum(axis=1).mean() > _ALIKE)


def looks_like_function(values: Array, residuals: Array, targets: Array, nearest: Array, is_tested: Array) -> Array:
    """Return whether each row and its `nearest` in Y have equal values or similar residuals. It can be traced."""
    differs = (values[:, None] != values[None]).any(axis=2)
    changes = (differs[np.arange(len(values)), nearest] & is_tested).astype(values.dtype)
    norms = jnp.linalg.norm(residuals, axis=1, keepdims=True)
    directions = residuals / (norms + jnp.finfo(values.dtype).tiny)
    directions -= directions.mean(axis=0, keepdims=True)  # skewed noise points mostly one way
    cosines = (directions * directions[nearest]).sum(axis=1)
    is_step = changes.sum() < _RARE_CHANGES * differs.mean(dtype=values.dtype) * is_tested.sum(dtype=values.dtype)
    spread = jnp.sqrt(stop_gradient(targets).var(axis=0).sum())
    is_exact = jnp.nanmedian(jnp.where(is_tested, norms[:, 0], jnp.nan)) < _INTERPOLATION_ERROR * spread
    return is_step | is_exact | ((changes * cosines).sum() > _ALIKE * changes.sum())


def poor_regressions(misfits: list[float]) -> tuple[ValidityWarning, ...]:
    return (ValidityWarning.POOR_REGRESSIONS,) if min(misfits) > _MISFIT else ()
