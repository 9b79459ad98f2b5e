"""One side of the default test: features of X (or Z), less their mean given Y.

Nothing here sees the other side, so no choice can depend on the association that is being tested.

X is independent of Z given Y exactly when X − m(Y) is, for any function m. So a first regression removes the
location of X, and the features are taken of what is left: they then resolve X at the scale of its noise,
however small. A second regression removes the features' own conditional mean.
"""

import dataclasses

import numpy as np
import scipy.stats

from ci_measures import sharding
from ci_measures._arrays import Array, spread
from ci_measures.embeddings import learned
from ci_measures.embeddings.additive import Basis, Fit, Moments, balance, inverse_root
from ci_measures.embeddings.covariates import Covariates, neighbour_score
from ci_measures.embeddings.ridge import Smoother
from ci_measures.features import pivoted_cholesky
from ci_measures.inference.result import Regression
from ci_measures.kernels import Gaussian, Kernel
from ci_measures.scales import standardize
from ci_measures.tables.columns import Variable

_BOUND = 2.5  # features are squashed into this many robust deviations
_ATOM_SHARE = 0.1  # a column with a value this common has no location to remove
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
    misfit: float  # a normal score for structure along Y that the regression left
    saturation: float  # the degrees of freedom that the data called for, per independent row
    degenerate: bool
    interactions: bool
    approximations: tuple[str, ...]


def _apply(features_and_weights: tuple[Basis, Array], rows: Array) -> Array:
    features, weights = features_and_weights
    return features.times(rows, weights)


def _moments(basis: Basis, rows: Array, targets: Array) -> Moments:
    return Moments.of(basis(rows), targets)


def leading_features(kernel: Kernel, rows: np.ndarray, count: int, landmarks: int) -> np.ndarray:
    """The kernel's first centred principal components, each scaled by its standard deviation."""
    sample = rows[spread(len(rows), 4096)]
    features, values = pivoted_cholesky(kernel, sample, 1e-3, landmarks)
    mean = values.mean(axis=0)
    variances, vectors = np.linalg.eigh((values - mean).T @ (values - mean))
    vectors = vectors[:, variances > 1e-6 * variances[-1] + 1e-9][:, ::-1][:, :count]
    if len(sample) == len(rows):
        return (values - mean) @ vectors
    return sharding.map_over_rows(_apply, (features, vectors), rows) - mean @ vectors


def _has_atom(column: np.ndarray) -> bool:
    counts = np.unique(column[spread(len(column), 8192)], return_counts=True)[1]
    return bool(counts.max() > max(_ATOM_SHARE * counts.sum(), 3))


def _scores(column: np.ndarray) -> np.ndarray:
    """A discrete column, evened out by its mid-ranks."""
    scores = scipy.stats.norm.ppf(0.01 + 0.98 * (scipy.stats.rankdata(column) - 0.5) / len(column))
    return (scores - scores.mean()) / scores.std()


def _indicators(codes: np.ndarray) -> np.ndarray:
    indicators = codes[:, None] == np.arange(1, codes.max() + 1)
    if indicators.shape[1] > 1:  # keep every level, so that none is special
        indicators = np.column_stack([codes == 0, indicators])
    return (indicators - indicators.mean(axis=0)) / np.maximum(indicators.std(axis=0), 0.1)


def _whitening(residuals: np.ndarray, softness: float) -> np.ndarray:
    """Evens out the strong directions and leaves the weak ones weak; the strongest gets variance 1."""
    variances, vectors = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    top = max(variances[-1], 1e-12)
    soft = softness * max(variances.mean(), 1e-12)
    kept = variances > 1e-3 * soft
    return (vectors[:, kept] * np.sqrt((top + soft) / top / (variances[kept] + soft)))[:, ::-1]


def _whitened(residuals: np.ndarray, location: int) -> tuple[np.ndarray, int]:
    first = residuals[:, :location] / np.maximum(residuals[:, :location].std(axis=0), 0.1)
    first = first @ _whitening(first, 0.5)
    rest = residuals[:, location:]
    if rest.shape[1] and first.shape[1]:
        if first.shape[1] <= len(first) / 10:
            rest = rest - first @ np.linalg.solve(first.T @ first, first.T @ rest)
        if rest.var(axis=0).sum() > 1e-4:
            return np.hstack([first, rest @ _whitening(rest, 1.0)]), first.shape[1]
    return first, first.shape[1]


def _adjacent_pairs(fit: Fit) -> list[tuple[np.ndarray, np.ndarray]]:
    """Neighbours along each axis, and in all of Y."""
    covariates = fit.covariates
    orders = [covariates.order_along(fit.coordinates, axis) for axis in fit.axes[-32:]]
    pairs = [covariates.apart(order[:-1], order[1:]) for order in orders]
    return [*pairs, covariates.all_neighbours] if covariates.columns > 1 or covariates.groups else pairs


def _is_function_of_y(fit: Fit) -> np.ndarray:
    """Per target, whether what the fit leaves is round-off, or is tiny and more like a curve than noise."""
    size = np.median(np.abs(fit.residuals), axis=0)
    smooth = np.zeros(len(size), bool)
    for first, second in _adjacent_pairs(fit) if (size < 0.02).any() else []:
        if len(first) and (fit.covariates.values[first] != fit.covariates.values[second]).any(axis=1).mean() > 0.5:
            smooth |= np.median(np.abs(fit.residuals[first] - fit.residuals[second]), axis=0) < 0.6 * size
    interpolating = fit.smoother.degrees_of_freedom > 0.2 * len(fit.residuals)
    return (size < (1e-3 if interpolating else 3e-7)) | (smooth & (size < 0.02))


def _is_step_function(column: np.ndarray, covariates: Covariates) -> bool:
    """Whether a discrete column changes only a few times along some column of Y."""
    levels, counts = np.unique(column, return_counts=True)
    if covariates.groups is not None or len(column) - counts.max() < 8 * len(levels):
        return False
    orders = (covariates.order_along(covariates.values, axis) for axis in range(min(covariates.columns, 32)))
    return any(np.count_nonzero(np.diff(column[order])) <= 2 * (len(levels) - 1) for order in orders)


def _remove_location(
    values: np.ndarray, covariates: Covariates, selection: Covariates, rows: np.ndarray
) -> tuple[Fit, np.ndarray]:
    fit = learned.learn(selection, values[rows], robust=True)
    if len(rows) < len(values):
        return fit, values - sharding.map_over_rows(_apply, (fit.basis, fit.coefficients), covariates.values)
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
        fitted = sharding.map_over_rows(_apply, (basis, root @ (root.T @ moments.cross)), covariates.values)
        return features - fitted, None, degrees
    smoother = Smoother(design @ root, covariates.groups)
    return smoother.residuals(features), smoother, degrees


def residualize(variable: Variable, covariates: Covariates, y_names: tuple[str, ...]) -> Residuals:
    """`variable` must have no constant column."""
    n, values = len(covariates), variable.values
    rows = spread(n, int(np.clip(n // 32, *_SELECTION_ROWS)))
    numeric = np.flatnonzero(np.logical_not(variable.categorical))
    continuous = [index for index in numeric if not _has_atom(values[:, index])]
    numbers = [_scores(values[:, index])[:, None] for index in numeric if index not in continuous]
    labels = [_indicators(column) for column in values.T[list(variable.categorical)]]
    selection = covariates.take(rows)
    determined = [_is_step_function(values[rows, i], selection) for i in range(values.shape[1]) if i not in continuous]

    first, unexplained = None, np.zeros(0)
    if continuous:
        scaled = standardize(values[:, continuous])
        first, noise = _remove_location(scaled, covariates, selection, rows)
        exact = _is_function_of_y(first)
        determined += exact.tolist()
        unexplained = (first.left_out**2).mean(axis=0) / first.targets.var(axis=0)
        if not exact.all():
            noise = standardize(noise[:, ~exact])
            noise /= np.maximum(1, np.sqrt((np.clip(noise, -10, 10) ** 2).mean(axis=0)) / 1.5)
            numbers.insert(0, _BOUND * np.tanh(noise / _BOUND))
    location = np.hstack([np.zeros((n, 0)), *numbers, *labels])
    if not location.shape[1]:
        assert first is not None
        regression = Regression(
            variable.names, learned.describe(first, y_names), n, 1.0, first.smoother.degrees_of_freedom
        )
        return Residuals(location, 0, None, regression, 0.0, 0.0, True, False, ())

    features, width = location, location.shape[1]
    if numbers or len(labels) > 1:
        kernel = Gaussian(0.8 * np.sqrt(width))
        shape = leading_features(kernel, location, min(4 + 2 * width, 16), min(12 + 12 * width, 64))
        features = np.hstack([location, shape])
    fit = learned.learn(selection, features[rows], start=first)
    residuals, smoother, degrees = _undersmoothed(fit, covariates, features)

    discrete = slice(
        width - sum(part.shape[1] for part in numbers[bool(continuous) and not exact.all() :] + labels), width
    )
    unexplained = np.append(
        unexplained, (fit.left_out[:, discrete] ** 2).mean(axis=0) / location[rows, discrete].var(axis=0).clip(1e-12)
    )
    whitened, location_columns = _whitened(residuals, width)
    pairs = _adjacent_pairs(fit)
    checked = [fit.left_out[:, :width].clip(-2 * _BOUND, 2 * _BOUND), fit.residuals]
    misfit = max((neighbour_score(part, pair) for pair in pairs for part in checked), default=0.0)
    approximations = []
    if len(rows) < n:
        approximations.append(f"the kernel on Y was chosen on {len(rows):,} rows, then fitted on all {n:,}")
    if smoother is None:
        approximations.append("leverage is not corrected for: it is the degrees of freedom over the rows")
    return Residuals(
        whitened,
        location_columns,
        smoother,
        Regression(variable.names, learned.describe(fit, y_names), n, float(1 - unexplained.mean()), degrees),
        misfit,
        saturation=fit.smoother.degrees_of_freedom * fit.design_effect / len(rows),
        degenerate=all(determined) or bool((residuals[:, :width].var(axis=0) < 1e-10).all()),
        interactions=any(term.spec.kind == "smooth" and len(term.spec.axes) > 1 for term in fit.terms),
        approximations=tuple(approximations),
    )
