"""Bounding and whitening residual features, so that no row or direction outweighs the others."""

import numpy as np

from ci_measures.core import ridge
from ci_measures.core.arrays import Array, namespace
from ci_measures.core.whitening import Whitening

SMALLEST_SCALE = 0.1  # an indicator or a residual with a smaller deviation is not magnified further
# A direction with this share of the mean variance keeps about half its weight.
_LOCATION_SOFTNESS, _SHAPE_SOFTNESS = 0.5, 1.0
_WEAKEST, _NO_SHAPE = 1e-3, 1e-4  # what is left below these is round-off or the fit's own error
_ROWS_PER_LOCATION = 10  # with fewer, removing the locations from the shapes would remove the shapes too


def squashed(values: Array, bound: float) -> Array:
    """Return the values, bounded smoothly so that no single row can carry a sum."""
    return bound * namespace(values).tanh(values / bound)


def _soft_whitening(moments: np.ndarray, softness: float) -> np.ndarray:
    half = softness * np.trace(moments) / len(moments)
    whitening = Whitening.fit(moments, 0.0, floor=_WEAKEST * max(half, 1e-12))
    return whitening.matrix * np.sqrt(whitening.strengths(half / whitening.variances.max(initial=1e-12)))


def locations_then_shapes(residuals: np.ndarray, location: int) -> tuple[np.ndarray, int]:
    """Return the map to the whitened locations and to what they leave of the shapes, and the number of locations."""
    moments, means = residuals.T @ residuals / len(residuals), residuals.mean(axis=0)
    covariance, identity = moments - np.outer(means, means), np.eye(len(means))
    first = identity[:, :location] / np.sqrt(covariance.diagonal()[:location].clip(SMALLEST_SCALE**2))
    first = transform = first @ _soft_whitening(first.T @ moments @ first, _LOCATION_SOFTNESS)
    rest = identity[:, location:]
    if rest.shape[1] and first.shape[1]:
        if first.shape[1] <= len(residuals) / _ROWS_PER_LOCATION:
            rest = rest - first @ ridge.solve(first.T @ moments @ first, 0.0, first.T @ moments @ rest)
        if np.vdot(rest, covariance @ rest) > _NO_SHAPE:
            transform = np.hstack([first, rest @ _soft_whitening(rest.T @ moments @ rest, _SHAPE_SOFTNESS)])
    return transform, first.shape[1]
