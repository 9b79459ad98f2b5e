"""The conditioning columns, in the form that the kernel learner works on."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from scipy.spatial import KDTree

from ci_measures._arrays import spread
from ci_measures.embeddings.ridge import Groups, subset
from ci_measures.scales import standardize

_T = TypeVar("_T")
_LINEAR_RANGE = 3.5  # robust deviations; tails beyond are compressed
_SKEWED = 2.0  # ratio of the upper to the lower half of the central 90%
_NEIGHBOURS, _QUERIES = 4, 2048


def _unskewed(column: np.ndarray) -> np.ndarray:
    """A shifted logarithm that makes a skewed, standardised column symmetric."""
    low, high = np.quantile(column[spread(len(column), 8192)], [0.05, 0.95])
    if low >= 0 or high <= 0 or 1 / _SKEWED < high / -low < _SKEWED:
        return column
    if high < -low:
        return -_unskewed(-column)
    margin = -low / (high / -low - 1)
    return np.arcsinh((column - low + margin) / (0.5 * margin))


def warp(values: np.ndarray) -> np.ndarray:
    """Standardised columns without skew or far tails.

    The map is smooth. Ranks are not: their jitter would swamp a relation that has little noise.
    """
    warped = standardize(np.column_stack([_unskewed(column) for column in standardize(values).T]))
    inside = np.clip(warped, -_LINEAR_RANGE, _LINEAR_RANGE)
    return inside + np.minimum(np.maximum(np.arcsinh(warped - inside), -8), 8)


@dataclasses.dataclass(frozen=True)
class Covariates:
    """`values` holds the warped columns (codes, for categories), then the numeric ones just standardised."""

    values: np.ndarray
    categorical: tuple[bool, ...]
    groups: Groups | None
    # One store for each column of `values`, for work on that column alone. Queries may share them.
    memos: tuple[dict[Hashable, Any], ...]

    @classmethod
    def of(cls, y: np.ndarray, categorical: Sequence[bool], groups: Groups | None = None) -> Self:
        numeric = np.flatnonzero(np.logical_not(categorical))
        values = np.hstack([y, y[:, numeric]])
        if len(numeric):
            values[:, numeric] = warp(y[:, numeric])
            values[:, y.shape[1] :] = np.clip(standardize(y[:, numeric]), -1e4, 1e4)
        return cls(values, tuple(categorical), groups, tuple({} for _ in values.T))

    @classmethod
    def joined(cls, columns: Sequence["Covariates"]) -> Self:
        """One-column covariates side by side, keeping the work already done on each."""
        parts = [(c, 0) for c in columns] + [(c, 1) for c in columns if c.numeric]
        values = np.column_stack([c.values[:, i] for c, i in parts])
        memos = tuple(c.memos[i] for c, i in parts)
        return cls(values, tuple(c.categorical[0] for c in columns), columns[0].groups, memos)

    @functools.cached_property
    def _joint_memo(self) -> dict[Hashable, Any]:
        return {}

    def remember(self, key: Hashable, axes: Sequence[int], compute: Callable[[], _T]) -> _T:
        """`compute()`, at most once for these axes. Projections move, so work on them is not kept."""
        if max(axes, default=0) >= self.values.shape[1]:
            return compute()
        memo, key = (self.memos[axes[0]], key) if len(axes) == 1 else (self._joint_memo, (key, tuple(axes)))
        if key not in memo:
            memo[key] = compute()
        return memo[key]

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: np.ndarray) -> "Covariates":
        if len(rows) == len(self):
            return self
        return Covariates(self.values[rows], self.categorical, subset(self.groups, rows), tuple({} for _ in self.memos))

    @property
    def columns(self) -> int:
        return len(self.categorical)

    @functools.cached_property
    def numeric(self) -> list[int]:
        return [column for column, is_category in enumerate(self.categorical) if not is_category]

    @property
    def unwarped(self) -> list[int]:
        return list(range(self.columns, self.values.shape[1]))

    @property
    def unwarped_of(self) -> dict[int, int]:
        return dict(zip(self.numeric, self.unwarped, strict=True))

    def levels(self, column: int) -> int:
        return self.remember("levels", [column], lambda: len(np.unique(self.values[:, column])))

    def is_category(self, axis: int) -> bool:
        return axis < self.columns and self.categorical[axis]

    @functools.cached_property
    def _shuffle(self) -> np.ndarray:
        return np.random.default_rng(0).permutation(len(self))

    def order_along(self, coordinates: np.ndarray, axis: int) -> np.ndarray:
        """The rows by one axis. Ties are shuffled, lest the file's own order pass for structure."""
        return self.remember(
            "order", [axis], lambda: self._shuffle[np.argsort(coordinates[self._shuffle, axis], kind="stable")]
        )

    def apart(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The pairs of rows that belong to different units."""
        kept = first != second if self.groups is None else self.groups.codes[first] != self.groups.codes[second]
        return first[kept], second[kept]

    def neighbours(self, coordinates: np.ndarray, axes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of rows, of different units, that are near each other along `axes`."""
        return self.remember("neighbours", axes, lambda: self._neighbours(coordinates, axes))

    def _neighbours(self, coordinates: np.ndarray, axes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        rows = self._shuffle
        if self.groups is not None:
            rows = rows[np.sort(np.unique(self.groups.codes[rows], return_index=True)[1])]
        points = coordinates[rows][:, axes] * [10 if self.is_category(axis) else 1 for axis in axes]
        points = points + 1e-6 * np.random.default_rng(0).random(points.shape)  # breaks ties at random
        count = min(_NEIGHBOURS + 1, len(rows))
        nearest = KDTree(points).query(points[:_QUERIES], count)[1]
        return self.apart(np.repeat(rows[: len(nearest)], count), rows[nearest.ravel()])

    @property
    def all_neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        return self.neighbours(self.values, range(self.columns))


def neighbour_score(residuals: np.ndarray, pairs: tuple[np.ndarray, np.ndarray]) -> float:
    """How alike the residuals of paired rows are: about standard normal if they are pure noise."""
    products = np.einsum("ij,ij->i", residuals[pairs[0]], residuals[pairs[1]])
    return float(products.sum() / np.sqrt(1.5 * (products**2).sum() + 1e-300))  # some pairs come twice
