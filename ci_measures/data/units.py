"""The columns that say which rows depend on each other: their groups and their time."""

import re

import numpy as np

from ci_measures.data.tables import columns
from ci_measures.data.tables.columns import Column
from ci_measures.regression.groups import Groups

MIN_GROUPS = 10  # a test with fewer has too few independent units
_QUARTER = re.compile(r"[- ]?Q([1-4])$")


def units_of(found: list[Column]) -> Groups:
    """Return one group for each combination of these columns' values."""
    labels = columns.as_variable(found, len(found[0])).values
    return Groups.from_labels(labels[:, 0] if len(found) == 1 else np.unique(labels, axis=0, return_inverse=True)[1])


def _whole_numbers(column: Column) -> np.ndarray:
    """Return each row's number or label as a whole number, or NaN where it is none."""
    if column.levels is None:
        return np.where(column.values % 1 == 0, column.values, np.nan)
    levels = [level.removesuffix(".0") for level in column.levels]
    return column.looked_up([*(float(level) if level.isdecimal() else np.nan for level in levels), np.nan])


def as_unit(column: Column, groups: list[Column]) -> Column:
    """Return the column as a category if its numbers are the labels of the groups, and otherwise as it is."""
    if column.levels is None and any(np.array_equal(_whole_numbers(labels), column.values) for labels in groups):
        return columns.from_values(column.name, column.values.astype(int), labels=True)[0]
    return column


def _as_numbers(column: Column) -> Column:
    """Return labels that are numbers or ISO dates, such as "2024-03" or "2024Q1", as numbers in the same order."""
    if not column.levels:
        return column
    if all(map(str.isdecimal, column.levels)):
        return columns.number(column.name, _whole_numbers(column))
    dates = [_QUARTER.sub(lambda match: f"-{3 * int(match[1]):02}", level) for level in column.levels]
    try:
        times = np.array(dates, "datetime64[us]").astype(float)
    except ValueError:
        raise ValueError(
            f"time must hold numbers or dates such as 2024-03-31, but {column.name} holds labels such as "
            f"{column.levels[0]!r}"
        ) from None
    return columns.number(column.name, column.looked_up([*times, np.nan]))


def as_time(found: list[Column]) -> list[Column]:
    """Return the time column as numbers in a list, which is empty if there is no such column."""
    if len(found) > 1:
        raise ValueError(f"time must be one column, got {len(found)}")
    return list(map(_as_numbers, found))
