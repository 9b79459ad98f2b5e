"""The conditioning columns, in the form that the kernel learner works on."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from scipy.spatial import KDTree

from ci_measures.core.arrays import fixed_generator, joined_columns
from ci_measures.core.warp import Warp
from ci_measures.features import row_blocks
from ci_measures.regression.groups import Groups, subset

_T = TypeVar("_T")
_NEIGHBOURS, _QUERIES = 4, 2048  # enough pairs for a score that is good to 0.02 in correlation
_CLASS_DISTANCE = 10  # between two classes, so that a neighbour is of the same class if any row is
_TIE_BREAK = 1e-6
_BENT = 0.02  # the mean change of a column, in deviations; the warp of a normal one is far smaller
_THREADED_WORK = 40_000  # rows · columns², below which threads only wait on each other for the interpreter
_LEAF_ROWS, _SLACK = 24, 0.5  # a search that may miss by half the distance is twice as quick, and seldom misses
_TREE_AXES = 12  # with more, a tree visits every row, and a matrix product does that faster
_PAIRS_COUNTED_TWICE = 1.5  # about half of all pairs of neighbours are mutual


def _nearest(queries: np.ndarray, points: np.ndarray, count: int) -> np.ndarray:
    distances = (-2 * queries) @ points.T
    distances += (points**2).sum(axis=1)
    nearest = np.empty((len(queries), count), int)
    for column in nearest.T:  # for so few, quicker than a partition
        column[:] = distances.argmin(axis=1)
        distances[np.arange(len(queries)), column] = np.inf
    return nearest


@dataclasses.dataclass(frozen=True)
class Covariates:
    """`values` holds the warped columns (codes, for categories), then the numeric ones just standardised."""

    values: np.ndarray
    categorical: tuple[bool, ...]
    groups: Groups | None
    # One store for each column of `values`, for work on that column alone. Queries may share them.
    memos: tuple[dict[Hashable, Any], ...]

    @classmethod
    def from_columns(cls, y: np.ndarray, categorical: Sequence[bool], groups: Groups | None = None) -> Self:
        return cls.from_warped(Warp.fit(y, categorical)(y), categorical, groups)

    @classmethod
    def from_warped(cls, values: np.ndarray, categorical: Sequence[bool], groups: Groups | None) -> Self:
        return cls(np.asfortranarray(values), tuple(categorical), groups, tuple({} for _ in values.T))

    @classmethod
    def joined(cls, columns: Sequence["Covariates"]) -> Self:
        """Join one-column covariates, and keep what has been cached for each."""
        parts = [(c, 0) for c in columns] + [(c, 1) for c in columns if c.numeric]
        values = joined_columns([c.values[:, i, None] for c, i in parts])
        memos = tuple(c.memos[i] for c, i in parts)
        return cls(values, tuple(c.categorical[0] for c in columns), columns[0].groups, memos)

    @functools.cached_property
    def _joint_memo(self) -> dict[Hashable, Any]:
        return {}

    def remember(self, key: Hashable, axes: Sequence[int], compute: Callable[[], _T]) -> _T:
        """Return `compute()`, cached for these axes. Projections change, so nothing is cached for them."""
        if max(axes, default=0) >= self.values.shape[1]:
            return compute()
        memo, key = (self.memos[axes[0]], key) if len(axes) == 1 else (self._joint_memo, (key, tuple(axes)))
        with memo.setdefault(("lock", key), threading.Lock()):  # the regressions of X and Z run side by side
            if key not in memo:
                memo[key] = compute()
        return memo[key]

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: np.ndarray) -> "Covariates":
        if len(rows) == len(self):
            return self
        return Covariates.from_warped(self.values[rows], self.categorical, subset(self.groups, rows))

    @property
    def columns(self) -> int:
        return len(self.categorical)

    @property
    def is_worth_threading(self) -> bool:
        return len(self) * self.columns**2 >= _THREADED_WORK

    @functools.cached_property
    def numeric(self) -> list[int]:
        return [column for column, is_category in enumerate(self.categorical) if not is_category]

    @property
    def unwarped(self) -> list[int]:
        return list(range(self.columns, self.values.shape[1]))

    @property
    def unwarped_of(self) -> dict[int, int]:
        return dict(zip(self.numeric, self.unwarped, strict=True))

    @functools.cached_property
    def bent(self) -> list[int]:
        """The numeric columns that the warp changed by enough to matter."""
        changes = np.abs(self.values[:, self.numeric] - self.values[:, self.unwarped]).mean(axis=0)
        return [column for column, change in zip(self.numeric, changes, strict=True) if change > _BENT]

    def levels(self, column: int) -> int:
        return self.remember("levels", [column], lambda: len(np.unique(self.values[:, column])))

    def is_category(self, axis: int) -> bool:
        return axis < self.columns and self.categorical[axis]

    @functools.cached_property
    def _shuffle(self) -> np.ndarray:
        return fixed_generator().permutation(len(self))

    def order_by(self, values: np.ndarray) -> np.ndarray:
        """Return the order of the values, with ties shuffled so that the file's order cannot look like structure."""
        shuffled = values[self._shuffle]
        order = np.argsort(shuffled)  # the quicker sort, whose order of ties depends on the machine
        return self._shuffle[order if np.diff(shuffled[order]).all() else np.argsort(shuffled, kind="stable")]

    def order_along(self, column: int) -> np.ndarray:
        return self.remember("order", [column], lambda: self.order_by(self.values[:, column]))

    def apart(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs of rows that belong to different units."""
        groups = self.groups
        kept = first != second if groups is None else abs(groups.codes[first] - groups.codes[second]) > groups.reach
        return first[kept], second[kept]

    def neighbours(self, coordinates: np.ndarray, axes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return pairs of rows, of different units, that are near each other along `axes`."""
        rows = self._shuffle
        if self.groups is not None:
            rows = rows[np.sort(np.unique(self.groups.codes[rows], return_index=True)[1])]
        points = coordinates[rows][:, axes] * [_CLASS_DISTANCE if self.is_category(axis) else 1 for axis in axes]
        points = points + _TIE_BREAK * fixed_generator().random(points.shape)
        count = min(_NEIGHBOURS + 1, len(rows))
        if len(axes) <= _TREE_AXES:
            tree = KDTree(points, _LEAF_ROWS, balanced_tree=False)
            asked = tree.indices[tree.indices < _QUERIES]  # in the tree's own order, which is the quickest
            nearest = tree.query(points[asked], count, eps=_SLACK)[1][np.argsort(asked)]
        else:
            nearest = np.vstack(
                [_nearest(points[block], points, count) for block in row_blocks(min(len(rows), _QUERIES), len(rows))]
            )
        return self.apart(np.repeat(rows[: len(nearest)], count), rows[nearest.ravel()])

    @property
    def all_neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        axes = range(self.columns)
        return self.remember("neighbours", axes, lambda: self.neighbours(self.values, axes))


def neighbour_score(residuals: np.ndarray, pairs: tuple[np.ndarray, np.ndarray]) -> float:
    """Return how alike the residuals of paired rows are: about standard normal if they are pure noise."""
    products = np.einsum("ji,ji->i", *(residuals.T.take(rows, axis=1) for rows in pairs))
    return float(products.sum() / np.sqrt(_PAIRS_COUNTED_TWICE * (products**2).sum() + 1e-300))
