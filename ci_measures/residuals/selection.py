"""The rows of a long table on which the default test chooses its kernel on Y."""

import numpy as np
import scipy.ndimage

from ci_measures.core.arrays import sample_indices
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.additive.patterns import MOST_LEVELS
from ci_measures.regression.groups import Groups

_SELECTION_ROWS, _SELECTION_SHARE = (8192, 32768), 32  # one row in 32: the search costs some 30 fits
_LARGEST_SAMPLE = 2 / 3  # of the rows: a larger one saves less than computing the features again costs
_ROWS_OF_A_LEVEL = 4  # enough to tell its effect from an outlier

_ROWS_PER_BIN, _DOUBLINGS = 8, 6  # on average; a wider stretch has enough rows in the sample
_FEWEST_ROWS = 16  # of a stretch, so that a few rare events cannot pass for one
_NEARBY_BINS = 17  # give the noise of a stretch that happens to hold no rare event
_MARGIN = 1.0  # above the largest score of noise, which then passes about once in a thousand tests
_MOST_ADDED = 4096  # rows


def first_rows(covariates: Covariates) -> np.ndarray:
    """Return a sample with a few rows of every level, since a level that it lacked would never be fitted."""
    n = len(covariates)
    wanted = int(np.clip(n // _SELECTION_SHARE, *_SELECTION_ROWS))
    rows = sample_indices(n, wanted if wanted < _LARGEST_SAMPLE * n else n)
    for column in covariates.values.T[: covariates.columns] if len(rows) < n else ():
        if len(np.unique(column[rows])) <= MOST_LEVELS:
            levels = Groups(np.unique(column, return_inverse=True)[1])
            if len(levels.sizes) <= MOST_LEVELS:
                rare = np.bincount(levels.codes[rows], minlength=len(levels.sizes)) < _ROWS_OF_A_LEVEL
                places = np.minimum(np.arange(_ROWS_OF_A_LEVEL), levels.sizes[rare, None] - 1)
                rows = np.union1d(rows, levels.order[levels.starts[rare, None] + places])
    return rows


def _bins_that_are_off(counts: np.ndarray, sums: np.ndarray, squares: np.ndarray, bar: float) -> np.ndarray:
    """Marks each run of 1, 2, 4, ... bins whose mean residual is `bar` standard errors from 0, and its neighbours."""
    marked, variance = np.zeros(len(counts), bool), squares.sum() / counts.sum()
    for doubling in range(_DOUBLINGS):
        off = (counts >= _FEWEST_ROWS) & (sums**2 > bar**2 * variance * counts)
        if off.any():
            nearby = [scipy.ndimage.uniform_filter1d(values, _NEARBY_BINS) for values in (squares, counts)]
            noise = np.maximum(squares - sums**2 / counts.clip(1), counts * nearby[0] / nearby[1].clip(1e-9))
            marked |= np.repeat(scipy.ndimage.binary_dilation(off & (sums**2 > bar**2 * noise)), 2**doubling)
        counts, sums, squares = (values[::2] + values[1::2] for values in (counts, sums, squares))
    return marked


def missed_rows(residuals: np.ndarray, covariates: Covariates) -> np.ndarray:
    """Return the rows in and beside narrow ranges of a column where the mean residual is not zero."""
    bins = max(len(residuals) // _ROWS_PER_BIN >> _DOUBLINGS, 1) << _DOUBLINGS
    bar = _MARGIN + np.sqrt(2 * np.log(bins * residuals.shape[1] * len(covariates.numeric) + 1))
    bar *= np.sqrt(1.0 if covariates.groups is None else covariates.groups.design_effect(residuals))
    missed = np.zeros(len(residuals), bool)
    for column in (covariates.values[:, axis] for axis in covariates.numeric):
        codes = ((column - column.min()) * ((bins - 1) / np.ptp(column))).astype(int)
        counts = np.bincount(codes, minlength=bins).astype(float)
        for values in residuals.T:
            off = _bins_that_are_off(counts, np.bincount(codes, values, bins), np.bincount(codes, values**2, bins), bar)
            missed |= off.any() and off[codes]
    rows = np.flatnonzero(missed)
    return rows[sample_indices(len(rows), _MOST_ADDED)]
