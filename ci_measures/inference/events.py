"""The events whose rates are compared between groups: each level of a category, and a number above some thresholds."""

from collections.abc import Iterator, Sequence

import numpy as np

from ci_measures.data.tables.columns import Column
from ci_measures.inference.query import Query
from ci_measures.inference.rates import Event
from ci_measures.methods.report import RawResiduals
from ci_measures.regression.groups import Groups

_THRESHOLDS = (0.1, 0.25, 0.5, 0.75, 0.9)  # quantiles: the middle sees a shift best, and the ends a change of spread
_STRATUM_ROWS, _MOST_STRATA = 200, 50  # of rows with a like fitted value, among which a residual is ranked


def by_column(raw_residuals: np.ndarray | None, widths: Sequence[int]) -> Sequence[np.ndarray | None]:
    """Return the residuals in parts of these widths, or None for each part."""
    return [None] * len(widths) if raw_residuals is None else np.hsplit(raw_residuals, np.cumsum(widths)[:-1])


def _events(column: Column, raw_residuals: np.ndarray | None, rows: np.ndarray) -> Iterator[Event]:
    """Yield the events that one column of X gives in one class."""
    values = column.values[rows]
    if column.levels is None:
        values = values if raw_residuals is None else raw_residuals[rows, 0]
        thresholds = np.quantile(values, _THRESHOLDS, method="lower")
        for threshold, share in dict(zip(thresholds, _THRESHOLDS, strict=True)).items():
            place = f"{threshold:.3g}" if raw_residuals is None else f"its {100 * share:.0f}th percentile given Y"
            yield Event(f"{column.name} above {place}", values > threshold, values > threshold)
        return
    # Of two levels only one is compared, since the other's gap is its negative.
    codes = [column.levels.index(max(column.levels))] if len(column.levels) == 2 else np.unique(values).astype(int)
    for code in codes:
        residual = values == code if raw_residuals is None else raw_residuals[rows, code]
        yield Event(f"{column.name}={column.levels[code]}", values == code, residual)


def events_of(x: Sequence[Column], parts: Sequence[np.ndarray | None], rows: np.ndarray) -> list[Event]:
    """Return the events of all columns of X in one class, given the `parts` that `x_residuals` yields."""
    return [event for column, part in zip(x, parts, strict=True) for event in _events(column, part, rows)]


def _ranks_given_y(values: np.ndarray, residuals: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """Return each residual's rank, from 0 to 1, among the rows with a like fitted value.

    Thresholds on the residuals themselves would never be reached where amounts, and so their noise, are small.
    """
    ranks, count = np.empty_like(residuals), np.clip(len(fitted) // _STRATUM_ROWS, 1, _MOST_STRATA)
    # Equal fits stay together. Cut in the file's order, they could fall into one stratum for each group.
    strata = Groups.from_labels(np.digitize(fitted, np.quantile(fitted, np.arange(1, count) / count)))
    for rows in np.split(strata.order, strata.starts[1:]):
        ties = Groups.from_labels(values[rows])  # equal values, such as zeros, share a rank
        own = (ties.sum(residuals[rows]) / ties.sizes)[ties.codes]
        ranks[rows] = np.searchsorted(np.sort(own), own) / len(rows)
    return ranks


def x_residuals(query: Query, raw_residuals: RawResiduals | None) -> Iterator[np.ndarray | None]:
    """Yield the residuals of each column of X: a number's as ranks, and a two-valued number's for each level."""
    parts = by_column(raw_residuals and raw_residuals.x, [len(own.levels or ()) or 1 for own in query.x_types])
    for column, part, values in zip(query.x_columns, parts, query.x.values.values.T, strict=True):
        if raw_residuals and part is not None and column.levels is None:
            residuals = raw_residuals.by_number.get(column.name, part[:, 0])[: query.rows]
            part = _ranks_given_y(column.values, residuals, column.values - part[:, 0])[:, None]
        elif part is not None and part.shape[1] < len(column.levels or ()):
            part = part * [-1, 1] / np.ptp(values)
        yield part
