"""A screen for effects that add on another scale, as a tariff's do on a log scale and a classifier's on a logit scale.

The mean is then a curve, the link, of one index: a weighted sum of the numbers and of the categories' indicators.
Interactions would need a parameter for every cell to follow it.
"""

import numpy as np

from ci_measures.core import ridge
from ci_measures.regression.additive import projections
from ci_measures.regression.additive.by_level import label_columns
from ci_measures.regression.additive.fit import Fit
from ci_measures.regression.additive.screening import WIDTHS, leading, steepest
from ci_measures.regression.additive.terms import Condition, Spec, indicated, polynomial

_MOST_WEIGHTS = 1200  # room for a column with as many levels as can be fitted, and for a few others
_ROWS_PER_WEIGHT = 2  # with fewer, the index would only memorise the rows
_LEAST_GAIN = 16  # of a square or a cube of the index, in units of the noise: four standard errors
_STEPS, _BUMPS = 6, 10  # of Gauss–Newton, and in the curve that it turns the index to suit
_RIDGE = 1e-3  # for each row, since a category's indicators sum to 1


def _inputs(fit: Fit) -> list[tuple[int, float | None]]:
    """Return the axes that the index weighs, and the level of each that is an indicator. Few levels come first."""
    covariates, numbers = fit.covariates, steepest(fit, fit.covariates.numeric)
    axes = [*(covariates.unwarped_of[number] for number in numbers), *(a for a in numbers if a in covariates.bent)]
    inputs: list[tuple[int, float | None]] = [(axis, None) for axis in axes]
    for label in sorted(sorted(label_columns(fit)), key=covariates.levels):
        if len(inputs) + covariates.levels(label) <= min(_MOST_WEIGHTS, len(covariates) / _ROWS_PER_WEIGHT):
            axis = covariates.unwarped_of.get(label, label)
            inputs += [(axis, level) for level in np.unique(covariates.values[:, axis]).tolist()]
    return inputs


def curves(fit: Fit) -> list[Spec]:
    """Propose curves of an index, if Tukey's test finds the residuals non-additive along the targets' linear trend."""
    inputs = _inputs(fit) if fit.covariates.columns > 1 else []
    if all(level is None for _, level in inputs):  # a projection follows an index of numbers alone
        return []
    axes, levels = zip(*inputs, strict=True)
    y = indicated(fit.coordinates[:, axes], levels)
    y, targets = y - y.mean(axis=0), leading(fit.targets - fit.targets.mean(axis=0), 1)
    weights = projections.unit(y, ridge.solve(y.T @ y, _RIDGE * len(y), y.T @ targets))
    powers = np.hstack([polynomial(y @ weights, degree) for degree in (2, 3)])
    gains = (leading(fit.unit_residuals, 1).T @ powers) ** 2 / fit.unabsorbed(powers) / fit.design_effect
    if gains.max() < _LEAST_GAIN:
        return []
    for _ in range(_STEPS):
        index = y @ weights
        _, weights = projections.turned(y, weights, targets, np.linspace(index.min(), index.max(), _BUMPS))
    condition = Condition(axes, 0.0, tuple(weights[:, 0].tolist()), levels)
    return [Spec("link", axes, width, score=condition) for width in WIDTHS[:2]]
