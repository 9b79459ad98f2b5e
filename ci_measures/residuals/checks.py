"""Checks of whether Y determines a regression's targets exactly."""

import numpy as np

from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.additive.fit import Fit

# Sizes are in the target's robust deviations.
_TINY, _ROUND_OFF = 0.02, 3e-7  # the most that a fit leaves of a kink; and of anything, for data saved in float32
_LARGEST_ROUND_OFF = 10 * _ROUND_OFF
_SMOOTH = 0.6  # neighbours' difference over their size, which is 1.4 for noise
_INTERPOLATING, _INTERPOLATION_ERROR = 0.2, 1e-3  # degrees of freedom per row, and what is then too little to be noise
_FEWEST_STRAYS = 8  # fewer large residuals may all lie at the edges of Y
_ROWS_PER_STEP = 8  # with fewer, a rare label changes as seldom as a step function does
_MOST_AXES = 32  # each is a sort of the rows


def _adjacent_pairs(fit: Fit) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return pairs of neighbours along each axis, and in all of Y."""
    covariates = fit.covariates
    orders = [fit.order_along(axis) for axis in fit.axes[-_MOST_AXES:]]
    pairs = [covariates.apart(order[:-1], order[1:]) for order in orders]
    # On one column the sorted rows are the neighbours, unless they are of the same unit.
    if covariates.columns > 1 or (covariates.columns and covariates.groups):
        pairs.append(covariates.all_neighbours)
    return pairs


def is_round_off(residuals: np.ndarray) -> np.ndarray:
    """Return, for each target, whether every residual is only round-off."""
    return np.abs(residuals).max(axis=0) < _LARGEST_ROUND_OFF


def is_function_of_y(fit: Fit, targets: np.ndarray) -> np.ndarray:
    """Return, for each target, whether the residuals are round-off, or are tiny and more like a curve than noise.

    `targets` are as they were before outliers were drawn in: a surcharge on a few rows is no function of Y.
    """
    size, left = np.median(np.abs(fit.residuals), axis=0), fit.residuals + targets - fit.targets
    smooth, scattered = np.zeros(len(size), bool), np.ones(len(size), bool)
    for first, second in _adjacent_pairs(fit) if (size < _TINY).any() else []:
        if len(first) and (fit.covariates.values[first] != fit.covariates.values[second]).any(axis=1).mean() > 0.5:
            smooth |= np.median(np.abs(fit.residuals[first] - fit.residuals[second]), axis=0) < _SMOOTH * size
        stray = np.abs(left) > _TINY
        alone = np.abs(left[first] - left[second]) > _SMOOTH * np.maximum(abs(left[first]), abs(left[second]))
        touched = stray[first] | stray[second]
        scattered &= (alone & touched).sum(axis=0) > _SMOOTH * touched.sum(axis=0)
    scattered &= (np.abs(left) > _TINY).sum(axis=0) >= _FEWEST_STRAYS
    interpolating = fit.smoother.degrees_of_freedom > _INTERPOLATING * len(fit.residuals)
    exact = size < (_INTERPOLATION_ERROR if interpolating else _ROUND_OFF)
    return (exact | (smooth & (size < _TINY))) & ~scattered


def is_step_function(column: np.ndarray, covariates: Covariates) -> bool:
    """Return whether a discrete column changes only a few times along some column of Y."""
    levels, counts = np.unique(column, return_counts=True)
    if covariates.groups is not None or len(column) - counts.max() < _ROWS_PER_STEP * len(levels):
        return False
    orders = (covariates.order_along(axis) for axis in range(min(covariates.columns, _MOST_AXES)))
    return any(np.count_nonzero(np.diff(column[order])) <= 2 * (len(levels) - 1) for order in orders)
