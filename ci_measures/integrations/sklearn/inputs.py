"""Converts a user's X and sensitive features to matrices of numbers and codes."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from ci_measures.core import integers, scales
from ci_measures.data import schema
from ci_measures.data.tables import columns
from ci_measures.data.tables.columns import Column


def is_frame(table: Any) -> bool:
    return hasattr(table, "columns")


def _column(table: Any, index: int, labels: bool) -> Column:
    marks = frozenset({""}) if labels else columns.MISSING_TEXT  # the schema knows whether NA was a level
    if not is_frame(table):
        return columns.from_values(f"X[{index}]", table[:, index], labels, marks)[0]
    name = list(getattr(table, "column_names", table.columns))[index]  # Arrow's `columns` are the values
    values = table.iloc[:, index] if hasattr(table, "iloc") else table[name]
    return columns.from_values(str(name), values, labels, marks)[0]


def _codes(column: Column, levels: Sequence[str] | None) -> np.ndarray:
    if levels is None:
        return column.values
    known, labels = {level: code for code, level in enumerate(levels)}, column.labels()
    if new := [label for label in labels if label and label not in known]:
        warnings.warn(
            f"{column.name} has levels that fit never saw, such as {new[0]!r}, in {len(new):,} rows: "
            "they count as missing",
            stacklevel=2,
        )
    return np.array([known.get(label, np.nan) for label in labels], float)


class Schema(schema.Schema):
    """The library's schema, for an X whose columns are known by their position."""

    @classmethod
    def of(cls, table: Any) -> Self:
        found = [_column(table, index, labels=False) for index in range(table.shape[1])]
        for column in found:
            columns.check_levels(column)
        return cls.infer(found)

    def encode(self, table: Any) -> np.ndarray:
        """Return one column for each of the table's, with NaN where a value is missing."""
        found = self.apply(_column(table, index, labels) for index, labels in enumerate(self.categorical))
        return np.column_stack(list(map(_codes, found, self.levels)))


def _protected(column: Column) -> tuple[np.ndarray, bool]:
    """Return a sensitive column as group codes or as standardised numbers, and whether it holds groups."""
    is_present = ~np.isnan(column.values)
    present, encoded = column.values[is_present], column.values.copy()
    if not len(present) or np.ptp(present) == 0:
        raise ValueError(f"{column.name} is constant or missing throughout, so there is nothing to be independent of")
    columns.check_levels(column.take(is_present))
    is_groups = column.levels is not None or integers.are_classes(present)
    if not is_groups and (question := integers.ambiguity(column.name, present)):
        warnings.warn(f"{question} If they are codes, make them text or a categorical.", stacklevel=2)
    codes = np.unique(present, return_inverse=True)[1]
    # Large numbers are standardised here, before single precision can merge them.
    encoded[is_present] = codes if is_groups else scales.standardize(present[:, None])[:, 0]
    return encoded, is_groups


def sensitive(values: Any) -> tuple[np.ndarray, list[bool]]:
    """Return the encoded sensitive features, with NaN where one is missing, and which of them are groups."""
    if isinstance(values, str | Mapping):
        raise ValueError("sensitive_features must be the values themselves, as a series, a frame or an array")
    found = columns.from_values("sensitive_features", values)
    if not found:
        raise ValueError("sensitive_features is empty")
    encoded, labels = zip(*map(_protected, found), strict=True)
    return np.column_stack(encoded), list(labels)
