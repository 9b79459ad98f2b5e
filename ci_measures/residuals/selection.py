"""The rows of a long table on which the default test chooses its kernel on Y."""

from typing import NamedTuple, Self

import numpy as np

from ci_measures.core.arrays import sample_indices
from ci_measures.features import weighted_sum
from ci_measures.regression.additive.by_level import MOST_LEVELS
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.additive.fit import Fit
from ci_measures.regression.groups import Groups
from ci_measures.system import sharding

_SELECTION_ROWS, _SELECTION_SHARE = (8192, 32768), 32  # one row in 32: the search costs some 30 fits
_LARGEST_SAMPLE = 2 / 3  # of the rows: a larger one saves less than computing the features again costs
_ROWS_OF_A_LEVEL = 4  # enough to tell its effect from an outlier


def _rows(covariates: Covariates) -> np.ndarray:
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


class Selection(NamedTuple):
    covariates: Covariates  # of all rows
    rows: np.ndarray
    selected: Covariates

    @classmethod
    def of(cls, covariates: Covariates) -> Self:
        rows = _rows(covariates)
        return cls(covariates, rows, covariates.take(rows))

    @property
    def is_whole(self) -> bool:
        return len(self.rows) == len(self.covariates)

    def predictions(self, fit: Fit, outputs: slice = slice(None)) -> np.ndarray:
        """Return, at all rows, the predictions of a fit on the selected ones."""
        if self.is_whole:
            return (fit.targets - fit.residuals)[:, outputs]
        return sharding.map_over_rows(weighted_sum, (fit.basis, fit.coefficients[:, outputs]), self.covariates.values)
