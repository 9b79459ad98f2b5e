"""A screen for effects that add on another scale, as a tariff's do on a log scale and a classifier's on a logit scale.

The mean is then a curve, the link, of one index, which is a sum of the fit's own terms. Interactions would need a
parameter for every cell to follow it.
"""

import numpy as np

from ci_measures.core import ridge
from ci_measures.core.arrays import joined_columns
from ci_measures.regression.additive import by_level
from ci_measures.regression.additive.fit import Fit
from ci_measures.regression.additive.projections import Curve
from ci_measures.regression.additive.screening import WIDTHS, leading
from ci_measures.regression.additive.terms import Index, Spec, Term, polynomial

_MOST_FEATURES = 1200  # room for a column with as many levels as can be fitted, and for a few others
_ROWS_PER_FEATURE = 2  # with fewer, the index would only memorise the rows
_LEAST_GAIN = 12  # in units of the noise, which gains as much once in a thousand times
_STEPS, _BUMPS, _BUMP_RIDGE = 10, 14, 1e-3  # of Gauss–Newton, and in the curve that it turns the index to suit
_LOOSENING = 10  # of the terms' weights. Shrinkage of the index would leave both sides the same error
_WIDTHS = WIDTHS[:4]  # the narrowest follows the corner of a cap


def _summands(fit: Fit) -> list[Term]:
    """Return the terms that the index sums, the smallest first."""

    def is_summed(spec: Spec) -> bool:
        """Projections move, and with a surface on several numbers the index could follow anything."""
        is_surface = spec.kind == "smooth" and len(set(spec.axes) & set(fit.covariates.numeric)) > 1
        return spec.kind not in ("constant", "link") and max(spec.axes) < len(fit.directions) and not is_surface

    terms = sorted((term for term in fit.terms if is_summed(term.spec)), key=lambda term: term.features.rank)
    ranks = np.cumsum([term.features.rank for term in terms])
    return terms[: np.searchsorted(ranks, min(_MOST_FEATURES, len(fit.targets) / _ROWS_PER_FEATURE), "right")]


def _do_levels_add(fit: Fit, targets: np.ndarray) -> bool:
    """Return whether the levels' effects are as large at every value of the fitted mean, by Tukey's test.

    Numbers alone get no link. It would take only the easy part of a rough function of them, and so flatten the learning
    curve that shows the rest.
    """
    fitted = targets - fit.smoother.residuals(targets)
    fitted /= fitted.std() + 1e-12
    levels = (by_level.cells_of(fit, (column,)) for column in by_level.label_columns(fit))
    effects = sum((cells.sum(fitted) / cells.sizes[:, None])[cells.codes] for cells in levels)
    products = np.hstack([effects * polynomial(fitted, degree) for degree in (1, 2)])
    gains = (fit.unit_residuals.T @ products) ** 2 / fit.unabsorbed(products) / fit.design_effect
    return bool(gains.max() < _LEAST_GAIN)


def _turned(features: np.ndarray, weights: np.ndarray, targets: np.ndarray, noise: float) -> np.ndarray:
    """Return the weights after a Gauss–Newton step on them and the curve. Their ridge suits a variance `noise`."""
    index = features @ weights
    root, residuals, slopes = Curve.fit(index, np.linspace(index.min(), index.max(), _BUMPS), _BUMP_RIDGE, targets)
    tangents = slopes * features
    tangents -= root @ (root.T @ tangents)
    shrinkage = residuals.var() / noise / _LOOSENING
    step = ridge.solve(tangents.T @ tangents, shrinkage, tangents.T @ residuals - shrinkage * weights)
    return (weights + step) * index.std() / (features @ (weights + step)).std()


def curves(fit: Fit) -> list[Spec]:
    """Propose curves of an index if the levels' effects do not add, or if the fit has gained terms since its link."""
    if fit.covariates.columns < 2 or not by_level.label_columns(fit) or not (terms := _summands(fit)):
        return []
    targets = leading(fit.targets - fit.targets.mean(axis=0), 1)
    earlier = next((term.spec.summed for term in fit.terms if term.spec.summed), None)
    if earlier.specs >= {term.spec for term in terms} if earlier else _do_levels_add(fit, targets):
        return []
    scales = np.repeat([term.weight**0.5 for term in terms], [term.features.rank for term in terms])
    features = joined_columns([term.values[np.arange(len(targets))] for term in terms]) * scales
    features -= features.mean(axis=0)
    weights = ridge.solve(features.T @ features, 1.0, features.T @ targets)
    noise = (targets - features @ weights).var()
    for _ in range(_STEPS):
        weights = _turned(features, weights, targets, noise)
    index = Index.of(terms, scales[:, None] * weights / (features @ weights).std())
    return [Spec("link", index.axes, width, summed=index) for width in _WIDTHS]
