"""Scales of data that survive ties, outliers and any units."""

from typing import Any

import numpy as np
import scipy.special

from ci_measures._arrays import as_rows, spread

_FARTHEST = 1e9  # so that sums of squares cannot overflow
_ROWS = 8192  # a median is settled long before this
_NORMAL_MEDIAN_DEVIATION = 0.6745


def robust_scale(values: np.ndarray) -> np.ndarray:
    """Per column, the median distance from the median among the rows that differ from it.

    It is scaled to be the standard deviation of a normal column, and is 1 for a constant column.
    """
    return _centre_and_scale(values)[1]


def _median(values: np.ndarray) -> float:
    ordered = np.sort(values)  # for a few thousand values this is quicker than np.median
    return (ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2


def _centre_and_scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = values[spread(len(values), _ROWS)]
    centres, scales = np.array([_median(column) for column in rows.T]), np.ones(values.shape[1])
    for column, centre in enumerate(centres):
        distances = np.abs(rows[:, column] - centre)
        if not distances.any():
            distances = np.abs(values[:, column] - centre)
        if distances.any():
            scales[column] = _median(distances[distances > 0]) / _NORMAL_MEDIAN_DEVIATION
    return centres, scales


def standardize(values: np.ndarray) -> np.ndarray:
    """Each column less its median, over its robust scale."""
    centres, scales = _centre_and_scale(values)
    with np.errstate(over="ignore"):
        return np.clip((values - centres) / scales, -_FARTHEST, _FARTHEST)


def trimmed_moments(values: np.ndarray) -> tuple[float, float]:
    """A mean and a standard deviation that one wild value cannot move."""
    trimmed = np.clip(values, *np.quantile(values, [0.005, 0.995], method="nearest"))
    return float(trimmed.mean()), float(trimmed.std() or values.std() or 1.0)


def normal_scores(column: np.ndarray) -> np.ndarray:
    """A column, evened out by its mid-ranks to be about standard normal."""
    _, levels, counts = np.unique(column, return_inverse=True, return_counts=True)
    scores = scipy.special.ndtri(0.01 + 0.98 * (counts.cumsum() - counts / 2) / len(column))[levels]
    return (scores - scores.mean()) / scores.std()


def default_bandwidth(values: Any) -> np.ndarray:
    """One positive bandwidth per column: its robust scale times √columns.

    For normal data this is close to the median distance between standardised rows.

    >>> default_bandwidth([0, 0, 0, 0, 0, 0, 2.0]).round(2)
    array([2.97])
    """
    rows = as_rows(values, np).astype(np.float64)
    if not rows.size or not np.isfinite(rows).all():
        raise ValueError("a default bandwidth needs at least one row, and finite values")
    return robust_scale(rows) * np.sqrt(rows.shape[1])
