"""Centres and scales of data that are robust to ties, outliers and the choice of units."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Float

from ci_measures.core.arrays import Array, as_rows, is_traced, namespace, sample_indices

_FARTHEST = 1e9  # standardised values are clipped here, so that sums of squares cannot overflow
_ROWS = 8192  # a sample of this size gives a precise enough median
_NORMAL_MEDIAN_DEVIATION = 0.6745
_TRIMMED = 0.005  # of each tail: enough for a stray value, and too little to move a normal column's moments
_SCORE_MARGIN = 0.01  # keeps normal scores within ±2.3, however many the rows


def robust_scale(values: Float[Array, "rows columns"]) -> Float[Array, " columns"]:
    """Return each column's median distance from the median among the rows that differ from it.

    It is scaled to be the standard deviation of a normal column, and is 1 for a constant column.
    """
    return centre_and_scale(values)[1]


def _median_beyond(ordered: Array, skipped: Array) -> Array:
    """Return the median of each sorted column, without its first `skipped` values."""
    last, columns = len(ordered) - 1, np.arange(ordered.shape[1])
    middle = skipped.clip(max=last) + last
    return (ordered[middle // 2, columns] + ordered[(middle + 1) // 2, columns]) / 2


def _typical_distance(rows: Array, centres: Array) -> Array:
    distances = namespace(rows).sort(abs(rows - centres[None]), axis=0)
    return _median_beyond(distances, (distances == 0).sum(axis=0)) / _NORMAL_MEDIAN_DEVIATION


def centre_and_scale(values: Array) -> tuple[Array, Array]:
    """Return each column's median and its `robust_scale`."""
    xp = namespace(values)
    rows = values if xp is jnp else values[sample_indices(len(values), _ROWS)]
    centres = _median_beyond(xp.sort(rows, axis=0), np.zeros(rows.shape[1], int))
    scales = _typical_distance(rows, centres)
    if len(rows) < len(values) and (missed := scales == 0).any():  # a rare value may lie outside the sample
        scales[missed] = _typical_distance(values[:, missed], centres[missed])
    return centres, xp.where(scales == 0, 1, scales)


def standardize(values: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    """Return each column minus its median, divided by its robust scale."""
    return rescaled(values, *centre_and_scale(values))


def rescaled(values: Float[Array, "rows columns"], centres: Array, scales: Array) -> Float[Array, "rows columns"]:
    with np.errstate(over="ignore"):
        return ((values - centres[None]) / scales[None]).clip(-_FARTHEST, _FARTHEST)


def trimmed_moments(values: np.ndarray) -> tuple[float, float]:
    """Return a mean and a standard deviation that one outlier cannot move."""
    trimmed = np.clip(values, *np.quantile(values, [_TRIMMED, 1 - _TRIMMED], method="nearest"))
    return float(trimmed.mean()), float(trimmed.std() or values.std() or 1.0)


def normal_scores(column: np.ndarray) -> np.ndarray:
    """Return the normal quantiles of the column's mid-ranks, standardised."""
    _, levels, counts = np.unique(column, return_inverse=True, return_counts=True)
    ranks = counts.cumsum() - counts / 2
    scores = scipy.special.ndtri(_SCORE_MARGIN + (1 - 2 * _SCORE_MARGIN) * ranks / len(column))[levels]
    return (scores - scores.mean()) / scores.std()


def default_bandwidth(values: Any) -> Float[Array, " columns"]:
    """Return one positive bandwidth per column: its robust scale times √columns.

    For normal data this is close to the median distance between standardised rows.

    >>> default_bandwidth([0, 0, 0, 0, 0, 0, 2.0]).round(2)
    array([2.97])

    Args:
      values: one row per observation. They may be traced.
    """
    if is_traced(values):
        rows = as_rows(values, jnp)
    else:
        rows = as_rows(values, np).astype(np.float64)
        if not rows.size or not np.isfinite(rows).all():
            raise ValueError("a default bandwidth needs at least one row, and finite values")
    return robust_scale(rows) * rows.shape[1] ** 0.5
