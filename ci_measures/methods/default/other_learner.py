"""The covariance that the two regressions' shared error can fake, as a small network finds it.

A learning curve shows only what its own kernels can learn. So a network predicts each side, and u is what that
prediction adds to the side's regression. Row i's u does not depend on row i's noise. So real dependence cannot make
X's u covary with Z's residual, or Z's with X's: only a function of Y that both regressions missed can.
"""

from collections.abc import Sequence

import numpy as np

from ci_measures.core.arrays import fixed_generator
from ci_measures.regression import design, network
from ci_measures.regression.groups import Groups
from ci_measures.residuals.residualize import FeatureFit
from ci_measures.system.threads import concurrently

# The shared error is one to four times what the network finds of it. The geometric middle is charged.
_USUAL_RATIO, _LARGEST_RATIO = 2.0, 4.0
_ALLOWANCE = 2.0  # standard errors that are not charged, so that a good regression does not pay for noise
_FOLDS = 5  # on a few hundred rows, three find a tenth to a third less
_MOST_LEVELS, _MOST_INPUTS = 16, 64  # the time grows with the inputs, and rarer levels have too few rows to interact


def _inputs(fit: FeatureFit) -> np.ndarray:
    """Return Y's numbers and the indicators of its commonest levels. Of many, those that follow the fit are kept."""
    columns = zip(fit.y.values.T[:, :, None], fit.y.categorical, strict=True)
    inputs = np.hstack([c == design.commonest(c, _MOST_LEVELS).T if is_label else c for c, is_label in columns])
    inputs = inputs - inputs.mean(axis=0)
    fitted = (fit.targets - fit.smoother.residuals(fit.targets))[:, 0]
    return inputs[:, np.argsort(-np.abs(fitted @ inputs), kind="stable")[:_MOST_INPUTS]]


def _missed(fit: FeatureFit, rows: int) -> np.ndarray:
    """Return u at the tested `rows`. It is 0 at any that the fit's sample left out."""
    units = np.arange(len(fit.rows)) if fit.smoother.groups is None else fit.smoother.groups.codes
    folds = fixed_generator().permutation(units.max() + 1)[units] % _FOLDS
    found = fit.smoother.residuals(network.cross_fitted(_inputs(fit), fit.targets[:, 0], folds)[:, None])[:, 0]
    missed, is_tested = np.zeros(rows), fit.rows < rows
    missed[fit.rows[is_tested]] = found[is_tested] * rows / is_tested.sum()
    return missed


def excess(fits: Sequence[FeatureFit], r: np.ndarray, s: np.ndarray, groups: Groups | None) -> tuple[float, float]:
    """Return the usual and the largest excess in the correlation of `r` and `s`, whose regressions are `fits`."""
    of_x, of_z = concurrently(lambda fit: _missed(fit, len(r)), fits)
    products = (of_x * s + r * of_z) / (2 * len(r) * r.std() * s.std())
    by_unit = products if groups is None else groups.sum(products)
    found = float(by_unit.sum() - _ALLOWANCE * np.linalg.norm(by_unit - by_unit.mean()))
    return _USUAL_RATIO * found, _LARGEST_RATIO * found
