"""One side of the default test: features of X (or Z), less their mean given Y.

Nothing here sees the other side, so no choice can depend on the association that is being tested.

X is independent of Z given Y exactly when X − m(Y) is, for any function m. So a first regression removes the
location of X, and the features are taken of what is left: they then resolve X at the scale of its noise,
however small. A second regression removes the features' own conditional mean.
"""

import dataclasses

import numpy as np

from ci_measures import sharding
from ci_measures._arrays import Array, spread
from ci_measures.embeddings import learned
from ci_measures.embeddings.additive import Basis, Fit, Moments, balance, inverse_root
from ci_measures.embeddings.covariates import Covariates
from ci_measures.embeddings.ridge import Smoother
from ci_measures.features import times
from ci_measures.inference import fit_checks, transforms
from ci_measures.inference.result import Regression
from ci_measures.scales import normal_scores, standardize
from ci_measures.tables.columns import Variable

_UNDERSMOOTHING = (10.0, 3.0, 1.0)  # bias, unlike noise, does not average out of the statistic
_SELECTION_ROWS = (8192, 32768)
_LEVERAGE_UNITS, _LEVERAGE_ENTRIES = 50_000, 60_000_000


@dataclasses.dataclass(frozen=True)
class Residuals:
    """Whitened residual features: `location` columns that are nearly linear, then columns for shape."""

    values: np.ndarray
    location: int
    smoother: Smoother | None  # None where there are so many rows that no row has leverage
    regression: Regression
    degenerate: bool
    misfit: float = 0.0  # a normal score for structure along Y that the regression left
    saturation: float = 0.0  # the degrees of freedom that the data called for, per independent row
    interactions: bool = False
    approximations: tuple[str, ...] = ()


def _moments(basis: Basis, rows: Array, targets: Array) -> Moments:
    return Moments.of(basis(rows), targets)


def _remove_location(
    values: np.ndarray, covariates: Covariates, selection: Covariates, rows: np.ndarray
) -> tuple[Fit, np.ndarray]:
    fit = learned.learn(selection, values[rows], robust=True)
    if len(rows) < len(values):
        return fit, values - sharding.map_over_rows(times, (fit.basis, fit.coefficients), covariates.values)
    return fit, fit.smoother.studentized(fit.residuals) + values - fit.targets


def _undersmoothed(fit: Fit, covariates: Covariates, features: np.ndarray) -> tuple[np.ndarray, Smoother | None, float]:
    """The residuals of all rows, the smoother and its degrees of freedom."""
    n, whole = len(features), len(fit.covariates) == len(features)
    units = n if covariates.groups is None else len(covariates.groups.sizes)
    terms = learned.with_reserve(fit, finer=1 if whole else 2)
    terms = [dataclasses.replace(term, floor=term.weight if whole else min(term.weight, 1e4)) for term in terms]
    basis = Basis.of(fit.directions, terms)
    ranks = [term.features.rank for term in terms]
    design = None
    if whole or (units <= _LEVERAGE_UNITS and n * sum(ranks) <= _LEVERAGE_ENTRIES):
        design = np.hstack([term.values for term in terms]) if whole else basis(covariates.values)
        moments = Moments.of(design, features)
    else:
        moments = sharding.sum_over_rows(_moments, basis, covariates.values, features)
    design_effect = 1 + (fit.design_effect - 1) * n / len(fit.covariates)
    weights = np.array([term.weight for term in terms]) if whole else balance(moments, terms, design_effect)[0]
    for factor in _UNDERSMOOTHING:
        root = inverse_root(moments.gram, np.repeat(weights, ranks) * factor / design_effect)
        degrees = float(np.vdot(root, moments.gram @ root))
        if degrees <= 0.25 * n / design_effect:
            break
    if design is None:
        fitted = sharding.map_over_rows(times, (basis, root @ (root.T @ moments.cross)), covariates.values)
        return features - fitted, None, degrees
    smoother = Smoother(design @ root, covariates.groups)
    return smoother.residuals(features), smoother, degrees


def _unexplained(fit: Fit, columns: slice = slice(None)) -> np.ndarray:
    return (fit.left_out[:, columns] ** 2).mean(axis=0) / fit.targets[:, columns].var(axis=0).clip(1e-12)


def residualize(variable: Variable, covariates: Covariates, y_names: tuple[str, ...]) -> Residuals:
    """`variable` must have no constant column."""
    n, values = len(covariates), variable.values
    rows = spread(n, int(np.clip(n // 32, *_SELECTION_ROWS)))
    selection = covariates.take(rows)
    is_label = np.array(variable.categorical)
    is_discrete = is_label | [transforms.has_atom(column) for column in values.T]
    determined = [fit_checks.is_step_function(column[rows], selection) for column in values.T[is_discrete]]

    first, noise, unexplained = None, np.zeros((n, 0)), np.zeros(0)
    if not is_discrete.all():
        first, noise = _remove_location(standardize(values[:, ~is_discrete]), covariates, selection, rows)
        exact, unexplained = fit_checks.is_function_of_y(first), _unexplained(first)
        determined += exact.tolist()
        if exact.all() and not is_discrete.any():
            kernel, degrees = learned.describe(first, y_names), first.smoother.degrees_of_freedom
            return Residuals(
                noise[:, :0], 0, None, Regression(variable.names, kernel, n, 1.0, degrees), degenerate=True
            )
        noise = transforms.squashed(noise[:, ~exact])
    scores = [normal_scores(column)[:, None] for column in values.T[is_discrete & ~is_label]]
    features = np.hstack([noise, *scores, *map(transforms.indicators, values.T[is_label])])
    location = features.shape[1]
    if variable.categorical != (True,):  # one category's indicators say all there is to say
        features = np.hstack([features, transforms.shape_features(features)])

    fit = learned.learn(selection, features[rows], start=first)
    residuals, smoother, degrees = _undersmoothed(fit, covariates, features)
    r_squared = 1 - np.append(unexplained, _unexplained(fit, slice(noise.shape[1], location))).mean()
    approximations = []
    if len(rows) < n:
        approximations.append(f"the kernel on Y was chosen on {len(rows):,} rows, then fitted on all {n:,}")
    if smoother is None:
        approximations.append("leverage is not corrected for: it is the degrees of freedom over the rows")
    return Residuals(
        *transforms.whitened(residuals, location),
        smoother,
        Regression(variable.names, learned.describe(fit, y_names), n, float(r_squared), degrees),
        degenerate=all(determined) or bool((residuals[:, :location].var(axis=0) < 1e-10).all()),
        misfit=fit_checks.misfit(fit, location),
        saturation=fit.smoother.degrees_of_freedom * fit.design_effect / len(rows),
        interactions=any(term.spec.kind == "smooth" and len(term.spec.axes) > 1 for term in fit.terms),
        approximations=tuple(approximations),
    )
