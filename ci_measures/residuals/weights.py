"""The functions of Y by which the default test weights its statistics."""

from typing import NamedTuple

import numpy as np

from ci_measures.core.scales import standardize
from ci_measures.kernels import Delta, Gaussian
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.smoother import principal_components
from ci_measures.residuals.features import BOUND, MOST_FEATURES, leading_features
from ci_measures.residuals.whitening import SMALLEST_SCALE

_FEWEST_WEIGHTS, _WEIGHT_LANDMARKS = 6, 48
_WEIGHT_WIDTH, _WEIGHT_WIDTH_POWER = 0.5, 0.75  # wider than √columns, or each feature would be a bump on one row
_WEIGHT_SOFTNESS = 0.2  # a feature with this share of the largest variance keeps half its weight
_FEWEST_SINGLED_OUT, _MOST_SINGLED_OUT = 3, 64  # columns of Y that each get a statistic
_COLUMN_LEVELS, _BEND_WEIGHT = 3, 0.7  # a trend along a column is commoner than a bend


class Weights(NamedTuple):
    """Centred functions of Y, along which a dependence may change its size or sign."""

    smooth: np.ndarray  # of all columns at once
    by_column: list[np.ndarray]  # of each alone, where there are so many that `smooth` would dilute it


def _column_weights(column: np.ndarray, is_category: bool) -> np.ndarray:
    if is_category:
        commonest = np.argsort(-np.bincount(column.astype(int)), kind="stable")[:_COLUMN_LEVELS]
        values = (column[:, None] == commonest).astype(float)
        return values - values.mean(axis=0)
    line = np.tanh(column / BOUND)
    line = (line - line.mean()) / (line.std() + 1e-12)
    bend = np.abs(line) - np.abs(line).mean()
    return np.column_stack([line, _BEND_WEIGHT * bend / max(bend.std(), SMALLEST_SCALE)])


def all_weights(covariates: Covariates) -> Weights:
    if covariates.columns < _FEWEST_SINGLED_OUT:
        return Weights(y_weights(covariates), [])
    values, categorical = covariates.values[:, : covariates.columns], covariates.categorical
    if covariates.columns > _MOST_SINGLED_OUT:  # as an embedding's are, they are taken by their main directions
        values = standardize(principal_components(values, MOST_FEATURES))
        categorical = (False,) * values.shape[1]
    return Weights(y_weights(covariates), list(map(_column_weights, values.T, categorical)))


def y_weights(covariates: Covariates) -> np.ndarray:
    """Return centred smooth functions of all of Y."""
    if not covariates.columns:
        return np.zeros((len(covariates), 0))
    numeric = covariates.numeric
    labels = [column for column in range(covariates.columns) if column not in numeric]
    parts = [Gaussian(_WEIGHT_WIDTH * len(numeric) ** _WEIGHT_WIDTH_POWER).on(numeric)] if numeric else []
    parts += [(1.0 + Delta().on(column)) * 0.5 for column in labels]
    kernel = np.prod(np.array(parts, object))
    features = leading_features(
        kernel, covariates.values, min(_FEWEST_WEIGHTS + 2 * covariates.columns, MOST_FEATURES), _WEIGHT_LANDMARKS
    )
    variances = np.array([column.var() for column in features.T])
    features /= np.sqrt(variances + _WEIGHT_SOFTNESS * variances.max(initial=0))
    return features
