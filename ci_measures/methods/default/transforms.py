"""The features that the default test takes of a variable, and their scaling."""

from typing import NamedTuple

import numpy as np

from ci_measures.core import ridge
from ci_measures.core.arrays import fixed_generator, matmul, sample_indices
from ci_measures.core.scales import standardize
from ci_measures.features import pivoted_cholesky, weighted_sum
from ci_measures.kernels import Delta, Gaussian, Kernel
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.smoother import principal_components
from ci_measures.system import sharding

LARGE_ENTRIES = 40_000_000  # of an array of features, of which a test holds about ten at once
_FEWEST_INDICATORS = 64
_BOUND = 2.5  # features are squashed into this many robust deviations
_TAIL, _HEAVIEST = 10, 1.5  # a robust scale is widened where the deviation within ±_TAIL exceeds it by more than this
_ATOM_SHARE, _ATOM_ROWS = 0.1, 3  # a column with a value this common has no location to remove
_RAREST = 0.1  # deviation below which an indicator or a residual is not magnified further
_SAMPLE_ROWS, _LANDMARK_ROWS = 8192, 4096

# More features would see finer dependence, but each one dilutes the plain kinds. They grow with the columns.
_MOST_FEATURES, _FEWEST_SHAPES, _FEWEST_WEIGHTS = 16, 4, 6
_LANDMARKS_PER_COLUMN, _SHAPE_LANDMARKS, _WEIGHT_LANDMARKS, _TOLERANCE = 12, 64, 48, 1e-3
_SHAPE_WIDTH = 0.8  # times √columns: it tells spread from location
_WEIGHT_WIDTH, _WEIGHT_WIDTH_POWER = 0.5, 0.75  # wider than √columns, or each feature would be a bump on one row
_FEWEST_SINGLED_OUT, _MOST_SINGLED_OUT = 3, 64  # columns of Y that each get a statistic
_COLUMN_LEVELS, _BEND_WEIGHT = 3, 0.7  # a trend along a column is commoner than a bend

# Whitening is soft: a direction with this share of the mean (for weights, the largest) variance keeps half its weight.
_LOCATION_SOFTNESS, _SHAPE_SOFTNESS, _WEIGHT_SOFTNESS = 0.5, 1.0, 0.2
_WEAKEST, _NO_VARIANCE, _NO_SHAPE = 1e-3, 1e-6, 1e-4  # what is left below these is round-off or the fit's own error
_ROWS_PER_LOCATION = 10  # with fewer, removing the locations from the shapes would remove the shapes too


def squashed(noise: np.ndarray) -> np.ndarray:
    """Standardised residuals, bounded smoothly so that no single row can carry the statistic."""
    noise = standardize(noise)
    noise /= np.maximum(1, np.sqrt((np.clip(noise, -_TAIL, _TAIL) ** 2).mean(axis=0)) / _HEAVIEST)
    return _BOUND * np.tanh(noise / _BOUND)


def shape_features(location: np.ndarray) -> np.ndarray:
    """Non-linear functions of the location features, which see spread, skew and the like."""
    width = location.shape[1]
    count, landmarks = min(_FEWEST_SHAPES + 2 * width, _MOST_FEATURES), _LANDMARKS_PER_COLUMN * (1 + width)
    return leading_features(Gaussian(_SHAPE_WIDTH * np.sqrt(width)), location, count, min(landmarks, _SHAPE_LANDMARKS))


def leading_features(kernel: Kernel, rows: np.ndarray, count: int, landmarks: int) -> np.ndarray:
    """The kernel's first centred principal components, each scaled by its standard deviation."""
    sample = rows[sample_indices(len(rows), _LANDMARK_ROWS)]
    features, values = pivoted_cholesky(kernel, sample, _TOLERANCE, landmarks)
    mean = values.mean(axis=0)
    values = values - mean
    variances, vectors = np.linalg.eigh(values.T @ values)
    vectors = vectors[:, variances > _NO_VARIANCE * variances[-1] + 1e-9][:, ::-1][:, :count]
    if len(sample) == len(rows):
        return matmul(values, vectors)
    mapped = sharding.map_over_rows(weighted_sum, (features, vectors), rows)
    mapped -= mean @ vectors
    return mapped


def has_atom(column: np.ndarray) -> bool:
    counts = np.unique(column[sample_indices(len(column), _SAMPLE_ROWS)], return_counts=True)[1]
    return bool(counts.max() > max(_ATOM_SHARE * counts.sum(), _ATOM_ROWS))


def indicator_count(codes: np.ndarray) -> int:
    """One for each level, or as many as memory allows."""
    levels = int(codes.max()) + 1
    return 1 if levels == 2 else min(levels, max(LARGE_ENTRIES // len(codes), _FEWEST_INDICATORS))


def indicators(codes: np.ndarray) -> np.ndarray:
    """Where levels must share an indicator, each has a random sign in it, so that their effects do not cancel."""
    count, codes = indicator_count(codes), codes.astype(int)
    if count == 1:
        indicators = codes[:, None]
    elif count > codes.max():
        indicators = codes[:, None] == np.arange(count)
    else:
        signs = fixed_generator().choice(np.array([-1, 1], np.int8), codes.max() + 1)
        indicators = (codes[:, None] % count == np.arange(count)) * signs[codes, None]
    return (indicators - indicators.mean(axis=0)) / np.maximum(indicators.std(axis=0), _RAREST)


def _soft_whitening(moments: np.ndarray, softness: float) -> np.ndarray:
    """Evens out the strong directions and leaves the weak ones weak; the strongest gets variance 1."""
    variances, vectors = np.linalg.eigh(moments)
    top = max(variances[-1], 1e-12)
    soft = softness * max(variances.mean(), 1e-12)
    kept = variances > _WEAKEST * soft
    return (vectors[:, kept] * np.sqrt((top + soft) / top / (variances[kept] + soft)))[:, ::-1]


def whitening(residuals: np.ndarray, location: int) -> tuple[np.ndarray, int]:
    """Return the map to the whitened locations and to what they leave of the shapes, and the number of locations."""
    moments, means = residuals.T @ residuals / len(residuals), residuals.mean(axis=0)
    covariance, identity = moments - np.outer(means, means), np.eye(len(means))
    first = identity[:, :location] / np.sqrt(covariance.diagonal()[:location].clip(_RAREST**2))
    first = transform = first @ _soft_whitening(first.T @ moments @ first, _LOCATION_SOFTNESS)
    rest = identity[:, location:]
    if rest.shape[1] and first.shape[1]:
        if first.shape[1] <= len(residuals) / _ROWS_PER_LOCATION:
            rest = rest - first @ ridge.solve(first.T @ moments @ first, 0.0, first.T @ moments @ rest)
        if np.vdot(rest, covariance @ rest) > _NO_SHAPE:
            transform = np.hstack([first, rest @ _soft_whitening(rest.T @ moments @ rest, _SHAPE_SOFTNESS)])
    return transform, first.shape[1]


class Weights(NamedTuple):
    """Centred functions of Y, along which a dependence may change its size or sign."""

    smooth: np.ndarray  # of all columns at once
    by_column: list[np.ndarray]  # of each alone, where there are so many that `smooth` would dilute it


def _column_weights(column: np.ndarray, is_category: bool) -> np.ndarray:
    if is_category:
        commonest = np.argsort(-np.bincount(column.astype(int)), kind="stable")[:_COLUMN_LEVELS]
        values = (column[:, None] == commonest).astype(float)
        return values - values.mean(axis=0)
    line = np.tanh(column / _BOUND)
    line = (line - line.mean()) / (line.std() + 1e-12)
    bend = np.abs(line) - np.abs(line).mean()
    return np.column_stack([line, _BEND_WEIGHT * bend / max(bend.std(), _RAREST)])


def all_weights(covariates: Covariates) -> Weights:
    if covariates.columns < _FEWEST_SINGLED_OUT:
        return Weights(y_weights(covariates), [])
    values, categorical = covariates.values[:, : covariates.columns], covariates.categorical
    if covariates.columns > _MOST_SINGLED_OUT:  # as an embedding's are, they are taken by their main directions
        values = standardize(principal_components(values, _MOST_FEATURES))
        categorical = (False,) * values.shape[1]
    return Weights(y_weights(covariates), list(map(_column_weights, values.T, categorical)))


def y_weights(covariates: Covariates) -> np.ndarray:
    """Centred smooth functions of all of Y."""
    if not covariates.columns:
        return np.zeros((len(covariates), 0))
    numeric = covariates.numeric
    labels = [column for column in range(covariates.columns) if column not in numeric]
    parts = [Gaussian(_WEIGHT_WIDTH * len(numeric) ** _WEIGHT_WIDTH_POWER).on(numeric)] if numeric else []
    parts += [(1.0 + Delta().on(column)) * 0.5 for column in labels]
    kernel = np.prod(np.array(parts, object))
    features = leading_features(
        kernel, covariates.values, min(_FEWEST_WEIGHTS + 2 * covariates.columns, _MOST_FEATURES), _WEIGHT_LANDMARKS
    )
    variances = np.array([column.var() for column in features.T])
    features /= np.sqrt(variances + _WEIGHT_SOFTNESS * variances.max(initial=0))
    return features
