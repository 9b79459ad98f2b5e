"""A user's X and sensitive features as matrices of numbers and codes."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from ci_measures import integers, scales
from ci_measures.tables import columns
from ci_measures.tables.columns import Column


def is_frame(table: Any) -> bool:
    return hasattr(table, "columns")


def _column(table: Any, index: int, labels: bool) -> Column:
    if not is_frame(table):
        return columns.from_values(f"X[{index}]", table[:, index], labels)[0]
    name = list(getattr(table, "column_names", table.columns))[index]  # Arrow's `columns` are the values
    return columns.from_values(str(name), table.iloc[:, index] if hasattr(table, "iloc") else table[name], labels)[0]


def _value(level: str) -> str:
    """pandas turns True into 1, and 1 into 1.0, when a frame is merged or gains a missing value."""
    return {"True": "1", "False": "0"}.get(level, level.removesuffix(".0"))


def _codes(column: Column, levels: tuple[str, ...] | None) -> np.ndarray:
    is_present = ~np.isnan(column.values)
    if not is_present.any() or (levels is None and column.levels is None):
        return column.values
    if levels is None or column.levels is None:
        raise ValueError(f"{column.name} must hold {'numbers' if levels is None else 'categories'}, as it did in fit")
    known = {level: code for code, level in enumerate(levels)}
    by_value = {_value(level): code for level, code in known.items()}
    found = np.array([known.get(level, by_value.get(_value(level), np.nan)) for level in column.levels], float)
    codes = np.where(is_present, found[np.where(is_present, column.values, 0).astype(int)], np.nan)
    if (is_new := is_present & np.isnan(codes)).any():
        example = column.levels[int(column.values[is_new][0])]
        warnings.warn(
            f"{column.name} has levels that fit never saw, such as {example!r}, in {is_new.sum():,} rows: "
            "they count as missing",
            stacklevel=2,
        )
    return codes


class Schema(NamedTuple):
    """The levels of each column of X in training; None for a number."""

    levels: tuple[tuple[str, ...] | None, ...]

    @classmethod
    def of(cls, table: Any) -> Self:
        found = [_column(table, index, labels=False) for index in range(table.shape[1])]
        for column in found:
            columns.check_levels(column)
        return cls(tuple(column.levels for column in found))

    @property
    def categorical(self) -> list[bool]:
        return [levels is not None for levels in self.levels]

    def encode(self, table: Any) -> np.ndarray:
        """One column for each of the table's, with NaN where a value is missing."""
        typed = (_column(table, index, labels) for index, labels in enumerate(self.categorical))
        return np.column_stack([_codes(column, levels) for column, levels in zip(typed, self.levels, strict=True)])


def _protected(column: Column) -> tuple[np.ndarray, bool]:
    is_present = ~np.isnan(column.values)
    present, encoded = column.values[is_present], column.values.copy()
    if not len(present) or np.ptp(present) == 0:
        raise ValueError(f"{column.name} is constant or missing throughout, so there is nothing to be independent of")
    columns.check_levels(column.take(is_present))
    is_groups = column.levels is not None or integers.are_classes(present)
    if not is_groups and (question := integers.question(column.name, present)):
        warnings.warn(f"{question} If they are codes, make them text or a categorical.", stacklevel=2)
    codes = np.unique(present, return_inverse=True)[1]
    encoded[is_present] = codes if is_groups else scales.standardize(present[:, None])[:, 0]
    return encoded, is_groups


def sensitive(values: Any) -> tuple[np.ndarray, list[bool]]:
    """The sensitive features, in units that survive single precision, and which of them are groups.

    A missing value is NaN.
    """
    if isinstance(values, str | Mapping):
        raise ValueError("sensitive_features must be the values themselves, as a series, a frame or an array")
    found = columns.from_values("sensitive_features", values)
    if not found:
        raise ValueError("sensitive_features is empty")
    encoded, labels = zip(*map(_protected, found), strict=True)
    return np.column_stack(encoded), list(labels)
