"""Small blocks of rows that a column of Y marks, such as pairs, families or races.

The rows of a block are seldom independent: one of them is treated, or one wins, or their mean has been fitted. Blocks
are independent whatever happens within them, so they can take the place of rows in the bootstrap.
"""

import numpy as np

from ci_measures.methods.row_order import HARMLESS
from ci_measures.methods.sorting import FEWEST_UNITS
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.groups import Groups

_MOST_ROWS = 5  # in the average block. A constraint on a larger one hardly ties its rows together
_MOST_COLUMNS = 32  # each is a sort of the rows


def _variance_factor(blocks: Groups, r: np.ndarray, s: np.ndarray) -> float:
    """Return how much each side's own correlation within the blocks raises the variance of Σ r s."""
    others = blocks.sizes @ blocks.sizes / len(r) - 1  # in the average row's block
    of_x, of_z = ((blocks.sum(side) ** 2).sum() / ((side**2).sum() + 1e-300) - 1 for side in (r, s))
    return 1 + of_x * of_z / others if others > 0 else 1.0


def find(covariates: Covariates, r: np.ndarray, s: np.ndarray) -> Groups | None:
    """Return the blocks that matter most to the covariance of the residuals `r` and `s`, or None if none matter."""
    fewest = max(FEWEST_UNITS, len(r) / _MOST_ROWS)
    columns = (c for c in range(min(covariates.columns, _MOST_COLUMNS)) if fewest <= covariates.levels(c) < len(r))
    found = [Groups.from_labels(covariates.values[:, covariates.unwarped_of.get(c, c)]) for c in columns]
    factors = [_variance_factor(blocks, r, s) for blocks in found]
    return found[np.argmax(factors)] if max(factors, default=1.0) > HARMLESS else None
