"""Finds the columns that hold dates, and gives Y's a calendar, which no regression could learn from their seconds.

The calendar is a function of Y, so giving it to a regression does not change the hypothesis.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ci_measures.core.variables import Variable
from ci_measures.data.tables.columns import Column, as_variable

_SECONDS_PER_DAY, _LAST_DAY = 86_400, 31
_WEEKDAYS = ("Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday")  # from 1 January 1970
# Numbers in these ranges may be dates. Taking others for dates adds idle columns, but leaves the test valid.
_DIGITS_OF_DATES, _UNIX_TIMES = (1900_01_01, 2100_12_31), (1e9, 2.2e9)
_ROWS_PER_DAY = 3  # of the month; with fewer, their effects would take up most of the degrees of freedom
_MOST_DATES = 5  # each adds up to nine columns to search
_FARTHEST = 9e9  # seconds from 1970 that pandas can hold; 9999-12-31 often marks an open end
# Times are often stored in UTC, while people follow a clock with summer time. Nearly all follow one of these rules.
_SUMMER_TIMES = ("America/New_York", "Europe/Berlin", "Australia/Sydney")


def _lies_in(values: np.ndarray, limits: tuple[float, float]) -> bool:
    return bool(len(values) and limits[0] <= values.min() and values.max() <= limits[1])


def _local_seconds(column: Column) -> np.ndarray | None:
    """Return the seconds since 1970 on the local clock, or None if the column holds no dates."""
    if column.measures == "dates":
        return column.values + (0 if column.utc_offsets is None else column.utc_offsets)
    if column.levels is not None:
        return None
    values = column.values
    usual = values[(values.min() < values) & (values < values.max())]  # 0 or 99991231 may stand for an unknown date
    if _lies_in(usual, _UNIX_TIMES):
        return values.clip(-_FARTHEST, _FARTHEST)
    if not _lies_in(usual, _DIGITS_OF_DATES) or (usual // 100 % 100).max() > 12 or (usual % 100).max() > _LAST_DAY:
        return None
    values = values.clip(*_DIGITS_OF_DATES)
    year, month, day = values // 10_000, values // 100 % 100, values % 100
    first_days = (12 * (year - 1970) + month - 1).astype(int).astype("datetime64[M]").astype("datetime64[D]")
    return (first_days.astype(float) + day - 1) * _SECONDS_PER_DAY


def _local_times(name: str, seconds: np.ndarray) -> Iterator[Column]:
    import pandas as pd  # slow to import

    for zone in _SUMMER_TIMES:
        local = pd.to_datetime(seconds.clip(-_FARTHEST, _FARTHEST).round(), unit="s", utc=True).tz_convert(zone)
        yield Column(
            f"time in {zone} of {name}", np.asarray(3600 * local.hour + 60 * local.minute, float), measures="durations"
        )


def _parts(column: Column, seconds: np.ndarray) -> Iterator[Column]:
    name = column.name
    count, time_of_day = np.divmod(seconds, _SECONDS_PER_DAY)
    days = count.astype(int).astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    day_of_month = np.where(days + 1 == months + 1, _LAST_DAY, (days - months).astype(int) + 1)
    yield Column(f"time of day of {name}", time_of_day, measures="durations")
    yield Column(f"weekday of {name}", count % 7, _WEEKDAYS)
    if len(days) >= _ROWS_PER_DAY * _LAST_DAY:
        yield Column(f"day of the month of {name}", day_of_month, tuple(map(str, range(_LAST_DAY + 1))))
    yield Column(f"day of the year of {name}", (days - days.astype("datetime64[Y]")).astype(float))
    if np.ptp(time_of_day) and not np.any(column.utc_offsets):
        yield from _local_times(name, seconds)


def _dates(columns: Sequence[Column]) -> list[tuple[Column, np.ndarray]]:
    return [(column, seconds) for column in columns if (seconds := _local_seconds(column)) is not None][:_MOST_DATES]


def local_seconds(columns: Sequence[Column]) -> Variable | None:
    """Return the columns that hold dates, in seconds on the local clock, or None if there is none."""
    dates = [Column(column.name, seconds) for column, seconds in _dates(columns)]
    return as_variable(dates, len(columns[0])) if dates else None


def calendar(given: Sequence[Column]) -> list[Column]:
    """Return the parts of each date, and the time between each two, such as an age."""
    dates = _dates(given)
    parts = [part for date in dates for part in _parts(*date)]
    for (first, start), (second, end) in itertools.combinations(dates, 2):
        parts.append(Column(f"time from {first.name} to {second.name}", end - start, measures="durations"))
    return parts
