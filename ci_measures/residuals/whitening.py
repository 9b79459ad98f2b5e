"""Bounding and whitening residual features, so that no row or direction outweighs the others."""

from collections.abc import Callable

import numpy as np

from ci_measures.core import ridge
from ci_measures.core.arrays import Array, namespace

SMALLEST_SCALE = 0.1  # an indicator or a residual with a smaller deviation is not magnified further
_NO_SHAPE = 1e-4  # a smaller variance is round-off or the fit's own error
_ROWS_PER_LOCATION = 10  # with fewer, removing the locations from the shapes would remove the shapes too

Whiten = Callable[[np.ndarray], np.ndarray]  # from some features' second moments to the map that whitens them


def squashed(values: Array, bound: float) -> Array:
    """Return the values, bounded smoothly so that no single row can carry a sum."""
    return bound * namespace(values).tanh(values / bound)


def locations_then_shapes(
    residuals: np.ndarray, location: int, of_locations: Whiten, of_shapes: Whiten, least_scale: float = SMALLEST_SCALE
) -> tuple[np.ndarray, int]:
    """Return the map to the whitened locations and to what they leave of the shapes, and the number of locations.

    The first `location` columns are the linear features, and the others are the non-linear ones.
    """
    moments, means = residuals.T @ residuals / len(residuals), residuals.mean(axis=0)
    covariance, identity = moments - np.outer(means, means), np.eye(len(means))
    first = identity[:, :location] / np.sqrt(covariance.diagonal()[:location].clip(least_scale**2))
    first = transform = first @ of_locations(first.T @ moments @ first)
    rest = identity[:, location:]
    if rest.shape[1] and first.shape[1]:
        if first.shape[1] <= len(residuals) / _ROWS_PER_LOCATION:
            rest = rest - first @ ridge.solve(first.T @ moments @ first, 0.0, first.T @ moments @ rest)
        if np.vdot(rest, covariance @ rest) > _NO_SHAPE:
            transform = np.hstack([first, rest @ of_shapes(rest.T @ moments @ rest)])
    return transform, first.shape[1]
