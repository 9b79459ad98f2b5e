"""Checks of one regression: structure that it missed, and targets that Y determines exactly."""

import numpy as np

from ci_measures.embeddings.additive import Fit
from ci_measures.embeddings.covariates import Covariates, neighbour_score


def _adjacent_pairs(fit: Fit) -> list[tuple[np.ndarray, np.ndarray]]:
    """Neighbours along each axis, and in all of Y."""
    covariates = fit.covariates
    orders = [covariates.order_along(fit.coordinates, axis) for axis in fit.axes[-32:]]
    pairs = [covariates.apart(order[:-1], order[1:]) for order in orders]
    # On one column the sorted rows are the neighbours, unless they are of the same unit.
    if covariates.columns > 1 or (covariates.columns and covariates.groups):
        pairs.append(covariates.all_neighbours)
    return pairs


def is_function_of_y(fit: Fit) -> np.ndarray:
    """Per target, whether what the fit leaves is round-off, or is tiny and more like a curve than noise."""
    size = np.median(np.abs(fit.residuals), axis=0)
    smooth = np.zeros(len(size), bool)
    for first, second in _adjacent_pairs(fit) if (size < 0.02).any() else []:
        if len(first) and (fit.covariates.values[first] != fit.covariates.values[second]).any(axis=1).mean() > 0.5:
            smooth |= np.median(np.abs(fit.residuals[first] - fit.residuals[second]), axis=0) < 0.6 * size
    interpolating = fit.smoother.degrees_of_freedom > 0.2 * len(fit.residuals)
    return (size < (1e-3 if interpolating else 3e-7)) | (smooth & (size < 0.02))


def is_step_function(column: np.ndarray, covariates: Covariates) -> bool:
    """Whether a discrete column changes only a few times along some column of Y."""
    levels, counts = np.unique(column, return_counts=True)
    if covariates.groups is not None or len(column) - counts.max() < 8 * len(levels):
        return False
    orders = (covariates.order_along(covariates.values, axis) for axis in range(min(covariates.columns, 32)))
    return any(np.count_nonzero(np.diff(column[order])) <= 2 * (len(levels) - 1) for order in orders)


def misfit(fit: Fit, location: int) -> float:
    """The largest normal score for likeness between neighbouring rows' residuals."""
    checked = fit.left_out[:, :location].clip(-5, 5), fit.residuals
    return max((neighbour_score(part, pairs) for pairs in _adjacent_pairs(fit) for part in checked), default=0.0)
