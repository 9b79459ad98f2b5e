"""Columns of numbers and class labels as one matrix of unit scale, and regressions on that matrix."""

from typing import Any, Self

import equinox as eqx
import numpy as np

from ci_measures.core.arrays import Array, namespace, sample_indices
from ci_measures.core.pytree import Module
from ci_measures.core.scales import normal_scores, robust_scale, trimmed_moments
from ci_measures.features import TOLERANCE, Landmarks, feature_map
from ci_measures.kernels import Gaussian, Kernel
from ci_measures.penalties.base import HeldOut
from ci_measures.regression import LeaveOneOut

_FARTHEST = 10.0  # standard deviations; a wilder value counts as this far out
_NEARLY_NORMAL = 0.9  # correlation with its normal scores, at which one bandwidth suits a whole column
_AS_NORMAL = 0.01  # a bend whose correlation is this near the best is as good
_KNEES = 10.0 ** np.array([4, 0.5, 0, -0.5, -1, -2, -3])  # in robust scales; the first leaves a column straight
_REGRESSION_WIDTHS = 2.0 ** np.arange(3, -5, -1)  # the widest are nearly linear, and so extrapolate
_REGRESSION_RANK = 256  # beyond one feature a column; it bounds the cost of a batch
_LANDMARK_ROWS = 8192


def _bend(column: np.ndarray) -> tuple[float, float]:
    """The origin and knee of the mildest asinh((value − origin) / knee) that makes `column` nearly normal."""
    median, scale = np.median(column), robust_scale(column[:, None])[0]
    bends = [(origin, knee * scale) for knee in _KNEES for origin in (median, column.min(), column.max())]
    if np.ptp(column) == 0:
        return bends[0]
    scores = normal_scores(column)
    fits = np.array([np.corrcoef(np.arcsinh((column - origin) / knee), scores)[0, 1] for origin, knee in bends])
    return bends[np.argmax(fits >= min(_NEARLY_NORMAL, fits.max() - _AS_NORMAL))]


class Standardizer(Module):
    """Columns less their centres, over their scales, and bounded."""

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
    """Numbers, with long tails drawn in and standardised, and then one indicator for each class."""

    origins: Array
    knees: Array
    bent: Standardizer
    straight: Standardizer
    levels: Array
    number_columns: tuple[int, ...] = eqx.field(static=True)
    level_columns: tuple[int, ...] = eqx.field(static=True)  # the column that each level belongs to

    @classmethod
    def fit(cls, rows: HeldOut) -> Self:
        labels, numbers = np.flatnonzero(rows.categorical), np.flatnonzero(np.logical_not(rows.categorical))
        values = rows.values[:, numbers]
        sample = values[sample_indices(len(values), _LANDMARK_ROWS)]
        origins, knees = np.reshape([_bend(column) for column in sample.T], (-1, 2)).T
        levels = [(int(column), level) for column in labels for level in np.unique(rows.values[:, column])]
        return cls(
            origins,
            knees,
            Standardizer.fit(np.arcsinh((values - origins) / knees)),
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

    def unbent(self, rows: Array) -> Array:
        """The numbers, standardised and no more."""
        return self.straight(rows[:, np.array(self.number_columns, int)])

    @property
    def cell_count(self) -> int:
        return max(len(self.level_columns), 1)

    def cells(self, rows: Array) -> Array:
        """The indicators of the classes, or a column of ones where there are none."""
        return self(rows)[:, self.numbers :] if self.level_columns else namespace(rows).ones_like(rows[:, :1])

    def __call__(self, rows: Array) -> Array:
        xp = namespace(rows)
        numbers = (rows[:, np.array(self.number_columns, int)] - self.origins[None]) / self.knees[None]
        indicators = rows[:, np.array(self.level_columns, int)] == self.levels[None]
        return xp.concatenate([self.bent(xp.arcsinh(numbers)), indicators.astype(rows.dtype)], axis=1)


def landmarks(kernel: Kernel, rows: np.ndarray, rank: int) -> Landmarks:
    """At most `rank` features of `kernel`, padded so that runs on other rows share a compilation."""
    return feature_map(kernel, rows, TOLERANCE, rank).padded()


def default_regressor(encoded: np.ndarray, columns: int) -> LeaveOneOut:
    """For rows that encode so many columns."""
    kernels = [Gaussian(width * columns**0.5) for width in _REGRESSION_WIDTHS]
    return LeaveOneOut(kernels, rank=_REGRESSION_RANK + encoded.shape[1])


def mean_given(regressor: Any, encoded: np.ndarray, targets: np.ndarray) -> Any:
    return HeldOut(encoded, [False] * encoded.shape[1]).regress(regressor, targets)


def share_explained(y: HeldOut, z: HeldOut) -> float:
    """The leave-one-out R² of Y on Z alone; for classes, of their indicators."""
    rows = sample_indices(len(y.values), _LANDMARK_ROWS)
    targets, inputs = (Encoding.fit(side)(side.values[rows]) for side in (y, z))
    variance = targets.var(axis=0).sum()
    if variance == 0:
        return 0.0
    return float(1 - mean_given(default_regressor(inputs, z.values.shape[1]), inputs, targets).loo_error / variance)
