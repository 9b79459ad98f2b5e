"""Encodes columns of numbers and class labels as one standardised matrix, and fits regressions on that matrix."""

from typing import Any, Self

import equinox as eqx
import numpy as np

from ci_measures.core.arrays import Array, namespace, sample_indices
from ci_measures.core.pytree import Module
from ci_measures.core.scales import trimmed_moments
from ci_measures.core.warp import Warp
from ci_measures.kernels import Gaussian
from ci_measures.regression import LeaveOneOut
from ci_measures.regression.fit_rows import FitRows

_FARTHEST = 10.0  # standardised values are clipped here
_REGRESSION_WIDTHS = 2.0 ** np.arange(3, -5, -1)  # the widest are nearly linear, and so extrapolate
_REGRESSION_RANK = 256  # in addition to one feature for each column. It bounds the cost of a batch
_SAMPLE_ROWS = 8192  # enough to measure an R²


class Standardizer(Module):
    """Centres, scales and clips each column."""

    centre: Array
    scale: Array

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        medians = np.median(values, axis=0)  # taken off first, or a constant's round-off would be its scale
        centres, scales = np.reshape([trimmed_moments(column) for column in (values - medians).T], (-1, 2)).T
        return cls(medians + centres, scales)

    def __call__(self, values: Array) -> Array:
        return namespace(values).clip((values - self.centre[None]) / self.scale[None], -_FARTHEST, _FARTHEST)


class Encoding(Module):
    """Maps rows to standardised numbers, without long tails, and one indicator for each class."""

    warp: Warp
    bent: Standardizer  # of the warped numbers, so that a column of mostly one value has a variance of 1 too
    straight: Standardizer  # of the numbers as they are
    levels: Array  # the class labels of all columns
    number_columns: tuple[int, ...] = eqx.field(static=True)
    level_columns: tuple[int, ...] = eqx.field(static=True)  # the column that each level belongs to

    @classmethod
    def fit(cls, rows: FitRows) -> Self:
        labels, numbers = np.flatnonzero(rows.categorical), np.flatnonzero(np.logical_not(rows.categorical))
        values = rows.values[:, numbers]
        warp = Warp.fit(values, [False] * len(numbers))
        levels = [(int(column), level) for column in labels for level in np.unique(rows.values[:, column])]
        return cls(
            warp,
            Standardizer.fit(warp(values)[:, : len(numbers)]),
            Standardizer.fit(values),
            np.array([level for _, level in levels]),
            tuple(numbers.tolist()),
            tuple(column for column, _ in levels),
        )

    @property
    def numbers(self) -> int:
        return len(self.number_columns)

    @property
    def columns(self) -> int:
        return self.numbers + len(set(self.level_columns))

    def standardized(self, rows: Array) -> Array:
        """Return the numbers standardised, but not warped."""
        return self.straight(rows[:, np.array(self.number_columns, int)])

    @property
    def cell_count(self) -> int:
        return max(len(self.level_columns), 1)

    def cells(self, rows: Array) -> Array:
        """Return the indicators of the classes, or a column of ones if there are no classes."""
        return self(rows)[:, self.numbers :] if self.level_columns else namespace(rows).ones_like(rows[:, :1])

    def __call__(self, rows: Array) -> Array:
        numbers = self.warp(rows[:, np.array(self.number_columns, int)])[:, : self.numbers]
        indicators = rows[:, np.array(self.level_columns, int)] == self.levels[None]
        return namespace(rows).concatenate([self.bent(numbers), indicators.astype(rows.dtype)], axis=1)


def default_regressor(encoded: np.ndarray, columns: int) -> LeaveOneOut:
    """Return the default regressor for encoded rows that had this many `columns` before their encoding."""
    kernels = [Gaussian(width * columns**0.5) for width in _REGRESSION_WIDTHS]
    return LeaveOneOut(kernels, rank=_REGRESSION_RANK + encoded.shape[1])


def mean_given(regressor: Any, encoded: np.ndarray, targets: np.ndarray) -> Any:
    """Return the fitted regression of the targets on encoded rows."""
    return FitRows(encoded, [False] * encoded.shape[1]).regress(regressor, targets)


def share_explained(y: FitRows, z: FitRows) -> float:
    """Return the leave-one-out R² of Y on Z alone. Classes of Y count as their indicators."""
    rows = sample_indices(len(y.values), _SAMPLE_ROWS)
    targets, inputs = (Encoding.fit(side)(side.values[rows]) for side in (y, z))
    variance = targets.var(axis=0).sum()
    if variance == 0:
        return 0.0
    return float(1 - mean_given(default_regressor(inputs, z.values.shape[1]), inputs, targets).loo_error / variance)
