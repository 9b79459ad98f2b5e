"""The last regression of a side's features, on all rows and with less shrinkage than prediction would call for."""

import dataclasses

import numpy as np

from ci_measures.core import ridge
from ci_measures.core.arrays import Array
from ci_measures.features import weighted_sum
from ci_measures.regression import design
from ci_measures.regression.additive import learned
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.additive.fit import Fit, Moments, gram_of, term_weights
from ci_measures.regression.additive.terms import Basis, in_design_order
from ci_measures.regression.smoother import Smoother
from ci_measures.system import sharding

FACTORS = (10.0, 3.0, 1.0)  # on the terms' weights, tried in turn. Bias, unlike noise, does not average out
_MOST_SATURATION = 0.25  # degrees of freedom per row, beyond which undersmoothing would leave too little residual
_LEVERAGE_UNITS, _LEVERAGE_ENTRIES = 50_000, 60_000_000  # beyond, leverage is negligible and its array large
_LARGEST_FLOOR = 1e4  # of a term's weight, so that all rows can overrule what a sample suggested


def _moments(basis: Basis, rows: Array, targets: Array) -> Moments:
    return Moments.from_rows(basis.design(rows), targets)


def _less_fit(fit: tuple[Basis, Array], rows: Array, targets: Array) -> Array:
    return targets - weighted_sum(fit, rows)


def residuals(fit: Fit, covariates: Covariates, features: np.ndarray) -> tuple[np.ndarray, Smoother | None, float]:
    """Return all rows' residuals, the smoother and its degrees of freedom. Only the fit's own targets tune it."""
    n, whole, fitted = len(features), len(fit.covariates) == len(features), fit.targets.shape[1]
    units = n if covariates.groups is None else len(covariates.groups.sizes)
    terms = in_design_order(learned.with_reserve(fit, finer=1 if whole else 2))
    terms = [
        dataclasses.replace(term, floor=term.weight if whole else min(term.weight, _LARGEST_FLOOR)) for term in terms
    ]
    basis = Basis.from_terms(fit.directions, terms)
    ranks = [term.features.rank for term in terms]
    held = None
    if whole:
        held = design.side_by_side([term.values for term in terms])
        moments = Moments.with_gram(gram_of(terms, held, fit), held, features)
    elif units <= _LEVERAGE_UNITS and n * sum(ranks) <= _LEVERAGE_ENTRIES:
        held = basis.design(covariates.values)
        moments = Moments.from_rows(held, features)
    else:
        moments = sharding.sum_over_rows(_moments, basis, covariates.values, features)
    design_effect = 1 + (fit.design_effect - 1) * n / len(fit.covariates)  # groups are larger than in a sample
    own = moments._replace(cross=moments.cross[:, :fitted], energy=moments.energy[:fitted])
    weights = np.array([term.weight for term in terms]) if whole else term_weights(own, terms, design_effect)[0]
    chosen = {term.spec for term in fit.terms}
    is_levels = [term.spec in chosen and learned.is_by_level(term.spec, covariates) for term in terms]
    for factor in FACTORS:
        # Levels always get the largest factor: with two rows to a level, any shrinkage leaves a clear bias.
        looser = weights * np.where(is_levels, FACTORS[0], factor)
        ridges = ridge.with_floor(design_effect / np.repeat(looser, ranks), moments.gram.diagonal())
        root = design.inverse_root(moments.gram, ridges, design.level_count(terms[0].values))
        degrees = float(len(ridges) - ridges @ design.squared_row_norms(root))
        if degrees <= _MOST_SATURATION * n / design_effect:
            break
    if held is None:
        solution = basis, root @ (root.T @ moments.cross)
        return sharding.map_over_rows(_less_fit, solution, covariates.values, features), None, degrees
    smoother = Smoother(design.times_triangle(held, root), covariates.groups)
    return smoother.residuals(features), smoother, degrees
