"""Merging values that differ by round-off alone."""

import dataclasses

import numpy as np

from ci_measures.core.arrays import sample_indices
from ci_measures.data.tables.columns import Column

# The relative tolerance, by `Column.is_single`: thousands of units in the last place in float64, and dozens in float32.
_ROUND_OFF = {False: 1e-12, True: 5e-6}
_ROUND_OFF_ROWS, _ROWS_PER_VALUE = 8192, 10


def _merged(values: np.ndarray, tolerance: float) -> np.ndarray:
    distinct, codes = np.unique(values, return_inverse=True)
    starts = np.append(True, np.diff(distinct) > tolerance * np.abs(distinct[1:]))
    runs = distinct[starts][starts.cumsum() - 1]
    is_few = starts.sum() < len(distinct) and starts.sum() <= len(values) / _ROWS_PER_VALUE
    return runs[codes] if is_few and (distinct - runs <= tolerance * np.abs(runs)).all() else values


def without_round_off(column: Column) -> Column:
    """Return the column with values merged that differ only in their last bits, if that leaves it few values.

    Such bits depend on whatever the column was computed from, and a test would find that.
    """
    sample, tolerance = column.values[sample_indices(len(column), _ROUND_OFF_ROWS)], _ROUND_OFF[column.is_single]
    if column.levels is not None or (sample == np.rint(sample)).all() or _merged(sample, tolerance) is sample:
        return column
    return dataclasses.replace(column, values=_merged(column.values, tolerance))
