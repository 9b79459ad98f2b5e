"""Past values of a series, as columns to test or to condition on."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ci_measures.core import checks
from ci_measures.data.tables import columns as tables
from ci_measures.data.tables import frames
from ci_measures.data.units import units_of
from ci_measures.inference import query

_LEAST_FOUND = 0.5  # the share of rows that must find their lagged row, apart from those at the start of a series
_STEP_QUANTILE = 0.1  # this quantile of the gaps between times is one step, since the shortest gap may be an outlier
# Times are regular if this share of the gaps lie within `_SLACK` of a whole number of steps. Months differ by a tenth
# of a step, and 40% of random gaps would be as near.
_SLACK, _REGULAR_SHARE = 0.2, 0.75
_WEEK = 7


def _step_numbers(times: np.ndarray) -> np.ndarray:
    """Return each time as a count of steps from the first. Irregular times are counted one by one."""
    distinct, places = np.unique(times, return_inverse=True)
    if len(distinct) < 2:
        return places
    gaps = np.diff(distinct) / np.quantile(np.diff(distinct), _STEP_QUANTILE, method="lower")
    steps = np.rint(gaps).clip(1)
    if np.mean(np.abs(gaps - steps) < _SLACK) < _REGULAR_SHARE:
        return places
    numbers = np.append(0, steps.cumsum()).astype(int)
    weeks, days = np.divmod(numbers, _WEEK)
    if weeks[-1] >= 2:  # a day of the week that never has a row is skipped
        open_days, days = np.unique(days, return_inverse=True)
        numbers = weeks * len(open_days) + days
    return numbers[places]


def _earlier_rows(units: np.ndarray, numbers: np.ndarray, lags: list[int]) -> list[np.ndarray]:
    """Return, for each lag, the row of the same unit that many steps before, or -1."""
    keys = units * (numbers.max() + 1) + numbers
    order = np.argsort(keys)
    if repeats := np.count_nonzero(np.diff(keys[order]) == 0):
        raise ValueError(f"{repeats:,} rows repeat a time within their series; name each row's series with groups=")
    found = [order[np.searchsorted(keys[order], keys - lag)] for lag in lags]
    return [np.where((keys[r] == keys - lag) & (numbers >= lag), r, -1) for r, lag in zip(found, lags, strict=True)]


def lagged(
    values: Any, lags: int | Iterable[int] = 1, *, data: Any = None, time: Any = None, groups: Any = None
) -> Any:
    """Return a pandas frame of past values, with the rows in the order that they came.

    Lags count time, in steps of the usual gap between times. A value is missing where its series has no row at that
    time, as at its start or after an absent day: pass `drop_missing=True` to `ci_test`. A day of the week that no row
    has, such as a Sunday, is not counted. Where the times follow no regular step, one step back is the previous time.

    >>> lagged([5.0, 7.0, 6.0], 2, time=[2021, 2023, 2022])
       values_lag1  values_lag2
    0          NaN          NaN
    1          6.0          5.0
    2          5.0          NaN

    Args:
      values: an array, series or frame, or names of columns in `data`.
      lags: a count, for 1 up to that many steps back, or a list of steps such as `[1, 12]`.
      data: a pandas or Polars frame, or a mapping of columns.
      time: each row's time, as numbers or dates. By default, a pandas index of dates; without one, the rows of each
        series are in order, with none missing.
      groups: each row's series, in a panel.
    """
    import pandas as pd  # slow to import

    steps = list(lags) if isinstance(lags, Iterable) else [lags]
    for step in steps or [0]:
        checks.count("lags", step, least=1)
    steps = sorted(set(steps)) if isinstance(lags, Iterable) else list(range(1, lags + 1))
    checks.same_index(values=values, time=time, groups=groups, data=data)
    data = frames.in_memory(data)
    columns, units = query.resolve("values", values, data), query.resolve("groups", groups, data, labels=True)
    index = next((v.index for v in (data, values, time, groups) if isinstance(v, pd.Series | pd.DataFrame)), None)
    times = query.resolve_time(
        index if time is None and isinstance(index, pd.DatetimeIndex | pd.PeriodIndex) else time,
        data if time is not None else None,
    )
    if not columns:
        raise ValueError("values is empty")
    checks.same_length(**{column.name: column for column in columns + units + times})
    rows = len(columns[0])
    if max(steps) >= rows:
        raise ValueError(f"a lag of {max(steps):,} leaves none of the {rows:,} rows")
    if units or times:
        tables.complete_rows(units + times, False, "a filter of your own")
    series = units_of(units).codes if units else np.zeros(rows, int)
    places = times[0].values if times else pd.Series(series).groupby(series).cumcount().to_numpy()
    earlier = _earlier_rows(series, _step_numbers(places), steps)
    if (earlier[0] >= 0).sum() < _LEAST_FOUND * (np.bincount(series) - steps[0]).clip(0).sum():
        raise ValueError(
            f"most rows have none at a lag of {steps[0]:,}: times are absent, or the series do not share their times; "
            "round the times to a common period, or sort the rows by time and leave out time="
        )

    def past(column: tables.Column, source: np.ndarray) -> Any:
        found = np.append(column.values, np.nan)[source]
        if column.levels is None:
            return found.astype(np.float32) if column.is_single else found
        return pd.Categorical.from_codes(np.nan_to_num(found, nan=-1).astype(int), column.levels)

    pairs = list(zip(steps, earlier, strict=True))
    return pd.DataFrame({f"{c.name}_lag{step}": past(c, source) for c in columns for step, source in pairs}, index)
